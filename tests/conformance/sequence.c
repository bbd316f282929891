/*
 * A seeded sequence of non-blocking ops, against the model. Every worker draws the same sequence;
 * only the kinds of memory differ. Sync keys are shared, and async keys are each worker's own.
 */
#include "support.h"

enum { KEYS = 8, OPS_IN_FLIGHT = 16, RECLAIMED = 0x3c };

struct sequence {
	struct process *process;
	const struct sequence_plan *plan;
	uint64_t common, own; /* random states */
	int failure;
	struct model keys[KEYS];
};

struct flight {
	const struct model *model;
	bool is_submitted;
	kvl_request request;
	struct buffer src, dst;
	char *expected; /* in dst, if the op has one */
};

static uint64_t draw(struct sequence *sequence, uint64_t limit)
{
	return next_random(&sequence->common) % limit;
}

static bool succeeds(struct sequence *sequence, int status)
{
	if (status && !sequence->plan->failed)
		FAIL("a call returned %d", status);
	if (status && !sequence->failure) {
		sequence->failure = status;
		sequence->plan->failed(sequence->process, status);
	}
	return !status;
}

static void declare_keys(struct sequence *sequence)
{
	for (int i = 0; i < KEYS && !sequence->failure; i++) {
		struct kvl_key_spec spec = *KVL_KEY(.mode = i % 2 ? KVL_MODE_ASYNC : KVL_MODE_SYNC);

		spec.name = formatted("%d of %d", i, i % 2 ? sequence->process->rank : -1);
		spec.dtype = KVL_F32 + draw(sequence, 8);
		spec.reduce = KVL_REDUCE_SUM + draw(sequence, 2);
		spec.update = KVL_UPDATE_ASSIGN + draw(sequence, 2);
		spec.count = 1 + draw(sequence, 20000);
		if (i < KEYS / 2)
			spec.count += STRIPED_BYTES / dtype_size(spec.dtype);
		succeeds(sequence,
			 model_declare(&sequence->keys[i], sequence->process->node, &spec));
	}
}

/* Short ranges are as likely as long ones, and half of them lie over the middle of the value. */
static struct pushes draw_range(struct sequence *sequence, const struct model *model)
{
	size_t size = dtype_size(model->spec.dtype), total = model->spec.count;
	size_t count =
		1 + draw(sequence, min_u64(total, (UINT64_C(8) << draw(sequence, 17)) / size));
	size_t first = draw(sequence, 2) ? (total - count) / 2 : draw(sequence, total - count + 1);

	return (struct pushes){draw(sequence, UINT32_MAX), 0, first * size, count * size};
}

/* Fills in an op's kind and root, and says in `pushes` who gives a value. */
static struct kvl_op draw_op(struct sequence *sequence, const struct model *model,
			     struct pushes *pushes)
{
	int workers = kvl_num_workers(model->node);
	struct kvl_op op = KVL_OP(.key = model->key, .offset = pushes->offset,
				  .bytes = pushes->bytes, .kind = KVL_OP_PUSH + draw(sequence, 4));

	op.priority = (int32_t)(next_random(&sequence->own) % 3);
	if (model->spec.mode == KVL_MODE_ASYNC) {
		op.root = sequence->process->rank;
		pushes->ranks = UINT64_C(1) << op.root;
	} else if (op.kind == KVL_OP_SET) { /* it would race with the others' ops */
		op.kind = KVL_OP_BROADCAST;
		op.root = (int32_t)draw(sequence, workers);
		pushes->ranks = UINT64_C(1) << op.root;
	} else {
		pushes->ranks = (UINT64_C(1) << workers) - 1;
		if (!draw(sequence, 3))
			pushes->ranks &= draw(sequence, UINT32_MAX);
	}
	return op;
}

static void launch(struct sequence *sequence, struct flight *flight)
{
	struct model *model = &sequence->keys[draw(sequence, KEYS)];
	struct pushes pushes = draw_range(sequence, model);
	struct kvl_op op = draw_op(sequence, model, &pushes);
	uint64_t choice = next_random(&sequence->own);
	int rank = sequence->process->rank;

	*flight = (struct flight){
		.model = model,
		.src = buffer_open(model->node, choice % MEMORY_KINDS, op.bytes),
		.dst = buffer_open(model->node, (choice >> 8) % MEMORY_KINDS, op.bytes),
	};
	op.dst = flight->dst.data;
	if (op.kind != KVL_OP_PULL && pushes.ranks >> rank & 1) {
		void *src = choice >> 16 & 1 ? flight->src.data : flight->dst.data;

		model_input(model, &pushes, rank, src);
		op.src = src;
	}
	flight->is_submitted =
		succeeds(sequence, kvl_submit(model->node, &op, 1, &flight->request));

	if (op.kind == KVL_OP_SET || op.kind == KVL_OP_BROADCAST)
		model_input(model, &pushes, op.root, model->value + op.offset);
	else if (op.kind != KVL_OP_PULL)
		model_apply(model, &pushes);
	if (op.kind != KVL_OP_PUSH && op.kind != KVL_OP_SET) {
		flight->expected = malloc(op.bytes);
		CHECK(flight->expected);
		memcpy(flight->expected, model->value + op.offset, op.bytes);
	}
}

/* A failed op's destination is the caller's again. */
static void check_fence(const struct sequence *sequence, const struct flight *flight)
{
	unsigned char *bytes = flight->dst.data;

	memset(bytes, RECLAIMED, flight->dst.bytes);
	if (sequence->plan->await_late_writes)
		sequence->plan->await_late_writes();
	for (size_t i = 0; i < flight->dst.bytes; i++)
		if (bytes[i] != RECLAIMED)
			FAIL("byte %zu of a destination was written after its op had failed", i);
}

static void land(struct sequence *sequence, struct flight *flight)
{
	if (!flight->model)
		return;
	if (!flight->is_submitted ||
	    !succeeds(sequence, kvl_wait(flight->model->node, flight->request, -1)))
		check_fence(sequence, flight);
	else if (flight->expected)
		check_bytes(__FILE__, __LINE__, flight->model->name, flight->dst.data,
			    flight->expected, flight->dst.bytes);
	free(flight->expected);
	buffer_close(&flight->src);
	buffer_close(&flight->dst);
	flight->model = NULL;
}

static void check_and_close(struct sequence *sequence, struct model *model)
{
	if (!sequence->failure) {
		struct buffer dst = buffer_open(model->node, ALLOCATED, model->bytes);

		if (succeeds(sequence, kvl_pull(model->key, dst.data, model->bytes, NULL)))
			CHECK_VALUE(model, 0, dst.data, model->bytes);
		buffer_close(&dst);
	}
	if (!sequence->failure)
		succeeds(sequence, kvl_undeclare(model->key));
	free(model->value);
}

int run_sequence_of_ops(struct process *self, const struct sequence_plan *plan)
{
	struct sequence sequence = {self, plan, .common = plan->seed,
				    .own = plan->seed * 1000 + (uint64_t)self->rank};
	struct flight flights[OPS_IN_FLIGHT] = {0};

	declare_keys(&sequence);
	for (int i = 0; i < plan->ops + OPS_IN_FLIGHT; i++) {
		land(&sequence, &flights[i % OPS_IN_FLIGHT]);
		if (i < plan->ops && !sequence.failure)
			launch(&sequence, &flights[i % OPS_IN_FLIGHT]);
	}
	for (int i = 0; i < KEYS; i++)
		check_and_close(&sequence, &sequence.keys[i]);
	return sequence.failure;
}
