#include "collective_workload.h"

#include "pattern.h"
#include "stats.h"

enum { PAGE = 4096, ROOT = 0 };

struct work {
	struct team *team;
	kvl_group *group;
	struct collective_spec spec;
	int blocks;
	size_t block, count; /* a block's bytes and elements */
	size_t stride;       /* from one call's buffer to the next's */
	char *inputs, *outputs;

	/*
	 * One of each for each call; of an all-to-all's parts and rooms, one for each member too.
	 */
	struct kvl_op *ops;
	kvl_request *requests;
	struct kvl_part *sends;
	struct kvl_room *receives;

	struct round_log log;
	uint32_t epoch;
};

int collective_blocks(enum collective op, int members)
{
	return op == ALLREDUCE || op == BROADCAST ? 1 : members;
}

/* ---- Buffers -------------------------------------------------------------------------------- */

static size_t buffer_bytes(const struct work *work)
{
	return work->stride * work->spec.calls;
}

static char *input_of(const struct work *work, int call, int block)
{
	bool one_buffer = work->spec.in_place || work->spec.op == BROADCAST;

	return (one_buffer ? work->outputs : work->inputs) + call * work->stride +
	       block * work->block;
}

static char *output_of(const struct work *work, int call, int block)
{
	return work->outputs + call * work->stride + block * work->block;
}

static int acquire(const struct work *work, char **buffer)
{
	void *memory = NULL;
	int status = 0;

	if (work->spec.kvl_alloc)
		status = kvl_alloc(work->team->node, buffer_bytes(work), &memory);
	else if (posix_memalign(&memory, PAGE, buffer_bytes(work)))
		status = kvi_fail_memory("the benchmark's buffers");
	*buffer = memory;
	return status;
}

static void describe_call(struct work *work, int call)
{
	static const enum kvl_op_kind kinds[] = {
		[ALLREDUCE] = KVL_OP_ALLREDUCE, [REDUCE_SCATTER] = KVL_OP_REDUCE_SCATTER,
		[ALLGATHER] = KVL_OP_ALLGATHER, [BROADCAST] = KVL_OP_GROUP_BROADCAST,
		[ALLTOALL] = KVL_OP_ALLTOALL,
	};
	const enum collective op = work->spec.op;
	const int rank = work->team->rank;

	if (op != ALLTOALL) {
		const char *src = input_of(work, call, op == ALLGATHER ? rank : 0);

		work->ops[call] =
			KVL_OP(.kind = kinds[op], .group = work->group,
			       .src = op == BROADCAST ? NULL : src,
			       .dst = output_of(work, call, op == REDUCE_SCATTER ? rank : 0),
			       .bytes = work->block, .dtype = work->spec.dtype, .root = ROOT);
		return;
	}

	struct kvl_part *sends = work->sends + (size_t)call * work->blocks;
	struct kvl_room *receives = work->receives + (size_t)call * work->blocks;
	for (int block = 0; block < work->blocks; block++) {
		sends[block] = (struct kvl_part){input_of(work, call, block), work->block};
		receives[block] = (struct kvl_room){output_of(work, call, block), work->block};
	}
	work->ops[call] =
		KVL_OP(.kind = kinds[op], .group = work->group, .src = sends, .dst = receives);
}

static int set_up(struct work *work)
{
	size_t calls = work->spec.calls;

	work->ops = calloc(calls, sizeof(*work->ops));
	work->requests = calloc(calls, sizeof(*work->requests));
	work->sends = calloc(calls * work->blocks, sizeof(*work->sends));
	work->receives = calloc(calls * work->blocks, sizeof(*work->receives));
	if (!work->ops || !work->requests || !work->sends || !work->receives)
		return kvi_fail_memory("the benchmark's calls");

	int status = acquire(work, &work->inputs);
	if (!status)
		status = acquire(work, &work->outputs);
	for (int call = 0; call < work->spec.calls && !status; call++)
		describe_call(work, call);
	return status;
}

/* After an error, kvl_close frees what is the library's. */
static int tear_down(struct work *work, int status)
{
	if (!work->spec.kvl_alloc) {
		free(work->inputs);
		free(work->outputs);
	} else if (!status) {
		status = kvl_free(work->team->node, work->inputs);
		if (!status)
			status = kvl_free(work->team->node, work->outputs);
	}
	free(work->ops);
	free(work->requests);
	free(work->sends);
	free(work->receives);
	return status;
}

/* ---- A round -------------------------------------------------------------------------------- */

static int make_call(const struct work *work, const struct kvl_op *op, kvl_request *request)
{
	switch (work->spec.op) {
	case ALLREDUCE:
		return kvl_allreduce(op->group, op->src, op->dst, work->count, op->dtype,
				     KVL_REDUCE_SUM, request);
	case REDUCE_SCATTER:
		return kvl_reduce_scatter(op->group, op->src, op->dst, work->count, op->dtype,
					  KVL_REDUCE_SUM, request);
	case ALLGATHER:
		return kvl_allgather(op->group, op->src, op->dst, work->count, op->dtype, request);
	case BROADCAST:
		return kvl_group_broadcast(op->group, op->dst, work->count, op->dtype, op->root,
					   request);
	default:
		return kvl_alltoall(op->group, op->src, op->dst, request);
	}
}

static int run_nonblocking(struct work *work)
{
	struct failure failure = {0};
	int issued = 0;

	for (; issued < work->spec.calls; issued++) {
		int status = make_call(work, &work->ops[issued], &work->requests[issued]);

		if (status) {
			keep_failure(&failure, status);
			kvl_group_abort(work->group, failure.message);
			break;
		}
	}
	/* Even after a failure, since the buffers are the library's until then. */
	for (int call = 0; call < issued; call++)
		keep_failure(&failure, kvl_wait(work->team->node, work->requests[call], -1));
	return kvi_failure_raise(&failure);
}

static int run_round(void *context)
{
	struct work *work = context;
	int status = 0;

	work->log.all_rounds++;
	if (work->spec.issue == ISSUE_BATCH)
		return kvl_submit(work->team->node, work->ops, work->spec.calls, NULL);
	if (work->spec.issue == ISSUE_NONBLOCKING)
		return run_nonblocking(work);
	for (int call = 0; call < work->spec.calls && !status; call++)
		status = make_call(work, &work->ops[call], NULL);
	return status;
}

static int barrier(void *context)
{
	const struct work *work = context;

	return kvl_group_barrier(work->group, NULL);
}

/* ---- Checks --------------------------------------------------------------------------------- */

static bool sums(const struct work *work)
{
	return work->spec.op == ALLREDUCE || work->spec.op == REDUCE_SCATTER;
}

/*
 * The data in one block of a member's input. A block that is summed has one pattern for all the
 * members. One that is only moved has a pattern of its own, which one worker fills.
 */
static struct pattern pattern_of(const struct work *work, int call, int member, int block)
{
	uint64_t members = work->team->workers;
	uint64_t key = (call * members + (sums(work) ? 0 : member)) * members + block;

	return (struct pattern){work->spec.dtype, sums(work) ? (int)members : 1,
				(int)(key % INT_MAX), work->epoch};
}

static void fill(const struct work *work, int call, int block)
{
	int rank = work->team->rank;
	struct pattern pattern = pattern_of(work, call, rank, block);

	pattern_fill(&pattern, sums(work) ? rank : 0, input_of(work, call, block), work->block);
}

/* After this, nothing that an earlier round left anywhere can pass a check. */
static int renew_buffers(void *context)
{
	struct work *work = context;
	int rank = work->team->rank;

	work->epoch++;
	pattern_poison(work->outputs, buffer_bytes(work));
	for (int call = 0; call < work->spec.calls; call++)
		for (int block = 0; block < work->blocks; block++)
			if (work->spec.op == ALLGATHER ? block == rank
						       : work->spec.op != BROADCAST || rank == ROOT)
				fill(work, call, block);
	return 0;
}

static void check_block(struct work *work, int call, int block)
{
	int from = work->spec.op == BROADCAST ? ROOT : block;
	struct pattern pattern =
		pattern_of(work, call, from, work->spec.op == ALLTOALL ? work->team->rank : block);
	size_t element;

	if (pattern_check(&pattern, pattern.workers, output_of(work, call, block), work->block,
			  &element))
		return;
	work->log.wrong = true;
	fprintf(stderr, "kvlane-bench: wrong data at %s: call %d, element %zu\n",
		format_size(work->spec.size).text, call, block * work->count + element);
}

static int check_outputs(void *context)
{
	struct work *work = context;

	for (int call = 0; call < work->spec.calls; call++)
		for (int block = 0; block < work->blocks && !work->log.wrong; block++)
			if (work->spec.op != REDUCE_SCATTER || block == work->team->rank)
				check_block(work, call, block);
	return 0;
}

static int checked_round(void *work)
{
	renew_buffers(work);
	int status = run_round(work);
	return status ? status : check_outputs(work);
}

/*
 * Sums in place soon reach infinity, which SIMD units add at full speed, but which proves nothing.
 */
static int measure(struct work *work, uint64_t count, uint64_t budget, struct measurement *result)
{
	bool repeats = !(sums(work) && work->spec.in_place);
	const struct rounds rounds = {
		.team = work->team,
		.log = &work->log,
		.context = work,
		.run = run_round,
		.barrier = barrier,
		.run_checked = checked_round,
		.begin = repeats ? renew_buffers : NULL,
		.end = repeats ? check_outputs : NULL,
	};

	return rounds_measure(&rounds, count, budget, result);
}

int collective_measure(struct team *team, kvl_group *group, const struct collective_spec *spec,
		       uint64_t rounds, uint64_t budget, struct measurement *result)
{
	int blocks = collective_blocks(spec->op, team->workers);
	struct work work = {
		.team = team,
		.group = group,
		.spec = *spec,
		.blocks = blocks,
		.block = spec->size / blocks,
		.count = spec->size / blocks / dtype_size(spec->dtype),
		.stride = round_up(spec->size, CACHE_LINE),
	};
	int status = set_up(&work);

	return tear_down(&work, status ? status : measure(&work, rounds, budget, result));
}
