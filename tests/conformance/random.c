/*
 * A seeded sequence of non-blocking ops, against the model. Every worker draws the same sequence;
 * only the kinds of memory differ. Sync keys are shared, and async keys are each worker's own.
 */
#include "support.h"

enum { KEYS = 8, OPS_IN_FLIGHT = 16 };

struct sequence {
	struct process *process;
	uint64_t common, own; /* random states */
	struct model keys[KEYS];
};

struct flight {
	const struct model *model;
	kvl_request request;
	struct buffer src, dst;
	char *expected; /* in dst, if the op has one */
};

static uint64_t draw(struct sequence *sequence, uint64_t limit)
{
	return next_random(&sequence->common) % limit;
}

static void declare_keys(struct sequence *sequence)
{
	for (int i = 0; i < KEYS; i++) {
		struct kvl_key_spec spec = *KVL_KEY(.mode = i % 2 ? KVL_MODE_ASYNC : KVL_MODE_SYNC);

		spec.name = formatted("%d of %d", i, i % 2 ? sequence->process->rank : -1);
		spec.dtype = KVL_F32 + draw(sequence, 8);
		spec.reduce = KVL_REDUCE_SUM + draw(sequence, 2);
		spec.update = KVL_UPDATE_ASSIGN + draw(sequence, 2);
		spec.count = 1 + draw(sequence, 20000);
		if (i < KEYS / 2)
			spec.count += STRIPED_BYTES / dtype_size(spec.dtype);
		sequence->keys[i] = model_open(sequence->process->node, &spec);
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
	CHECK_OK(kvl_submit(model->node, &op, 1, &flight->request));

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

static void land(struct flight *flight)
{
	CHECK_OK(kvl_wait(flight->model->node, flight->request, -1));
	if (flight->expected)
		check_bytes(__FILE__, __LINE__, flight->model->name, flight->dst.data,
			    flight->expected, flight->dst.bytes);
	free(flight->expected);
	buffer_close(&flight->src);
	buffer_close(&flight->dst);
}

static void follow_sequence(struct process *self)
{
	uint64_t seed = *(const uint64_t *)self->argument;
	struct sequence sequence = {self, seed, seed * 1000 + (uint64_t)self->rank, {{0}}};
	struct flight flights[OPS_IN_FLIGHT];
	int ops = test_is_on(ON_RDMA) ? 200 : 1000;

	declare_keys(&sequence);
	for (int i = 0; i < ops + OPS_IN_FLIGHT; i++) {
		if (i >= OPS_IN_FLIGHT)
			land(&flights[i % OPS_IN_FLIGHT]);
		if (i < ops)
			launch(&sequence, &flights[i % OPS_IN_FLIGHT]);
	}
	for (int i = 0; i < KEYS; i++) {
		model_pull(&sequence.keys[i], ALLOCATED);
		model_close(&sequence.keys[i]);
	}
}

TEST(random_ops_match_the_model)
{
	run_job(JOB(.workers = 3, .servers = 2, .body = follow_sequence,
		    .argument = &(uint64_t){1}));
}

TEST(random_ops_match_the_model_with_small_rings_and_the_smallest_pool)
{
	run_job(JOB(.workers = 3, .servers = 1, .options = "lanes=2 ring_bytes=16K pool_bytes=1M",
		    .body = follow_sequence, .argument = &(uint64_t){2}));
}

TEST(random_ops_match_the_model_in_a_joint_job)
{
	run_job(JOB(.workers = 2, .options = "lanes=2", .body = follow_sequence,
		    .argument = &(uint64_t){3}));
}
