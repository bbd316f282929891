#include "workload.h"

#include "pattern.h"
#include "stats.h"

struct workload {
	struct team *team;
	struct workload_spec spec;
	struct kvl_op *ops; /* one for each key */
	size_t stride;      /* from one key's buffer to the next's */
	char *inputs, *outputs;
	struct round_log log;
	uint32_t epoch;
};

static size_t buffer_bytes(const struct workload *work)
{
	return work->stride * work->spec.keys;
}

static int acquire(const struct workload *work, char **buffer)
{
	return memory_acquire(work->team->node, work->spec.memory, buffer_bytes(work), buffer);
}

static int set_up(struct workload *work)
{
	const struct workload_spec *spec = &work->spec;
	/* An async key that assigned would give the server nothing to sum. */
	uint32_t update = spec->mode == KVL_MODE_ASYNC ? KVL_UPDATE_ADD : KVL_UPDATE_ASSIGN;
	int status = acquire(work, &work->inputs);

	if (!status)
		status = acquire(work, &work->outputs);
	for (int key = 0; key < spec->keys && !status; key++) {
		const struct phrase name = phrase_of("bench/%" PRIu64 "/%d", spec->size, key);

		work->ops[key] = KVL_OP(.bytes = spec->size);
		status = kvl_declare(
			work->team->node,
			KVL_KEY(.name = name.text, .dtype = spec->dtype, .mode = spec->mode,
				.count = spec->size / dtype_size(spec->dtype), .update = update),
			&work->ops[key].key);
	}
	return status;
}

static int give_back(const struct workload *work, char *buffer)
{
	return memory_give_back(work->team->node, work->spec.memory, buffer);
}

static int tear_down(const struct workload *work)
{
	int status = give_back(work, work->inputs);

	if (!status)
		status = give_back(work, work->outputs);
	for (int key = 0; key < work->spec.keys && !status; key++)
		status = kvl_undeclare(work->ops[key].key);
	return status;
}

static void aim(struct workload *work, enum kvl_op_kind kind)
{
	bool receives = kind == KVL_OP_PULL || kind == KVL_OP_PUSHPULL;

	for (int key = 0; key < work->spec.keys; key++) {
		struct kvl_op *op = &work->ops[key];

		op->kind = kind;
		op->src = kind != KVL_OP_PULL ? work->inputs + key * work->stride : NULL;
		op->dst = receives ? work->outputs + key * work->stride : NULL;
	}
}

static int submit(struct workload *work)
{
	work->log.all_rounds++;
	return kvl_submit(work->team->node, work->ops, work->spec.keys, NULL);
}

/* Leaves the ops aimed for the timed rounds. */
static int run_once(struct workload *work, enum kvl_op_kind kind)
{
	aim(work, kind);
	int status = submit(work);
	aim(work, work->spec.op);
	return status;
}

/* ---- Checks --------------------------------------------------------------------------------- */

static struct pattern pattern_of(const struct workload *work, int key)
{
	return (struct pattern){work->spec.dtype, work->team->workers, key, work->epoch};
}

/* After this, nothing that an earlier round left anywhere can pass a check. */
static void renew_buffers(struct workload *work)
{
	work->epoch++;
	for (int key = 0; key < work->spec.keys; key++) {
		struct pattern pattern = pattern_of(work, key);

		pattern_fill(&pattern, work->team->rank, work->inputs + key * work->stride,
			     work->spec.size);
	}
	pattern_poison(work->outputs, buffer_bytes(work));
}

static void check_outputs(struct workload *work, int ranks)
{
	for (int key = 0; key < work->spec.keys && !work->log.wrong; key++) {
		struct pattern pattern = pattern_of(work, key);
		size_t element;

		if (pattern_check(&pattern, ranks, work->outputs + key * work->stride,
				  work->spec.size, &element))
			continue;
		work->log.wrong = true;
		fprintf(stderr, "kvlane-bench: wrong data at %s: key %d, element %zu\n",
			format_size(work->spec.size).text, key, element);
	}
}

static int pull_and_check(struct workload *work)
{
	pattern_poison(work->outputs, buffer_bytes(work));
	int status = run_once(work, KVL_OP_PULL);
	if (!status)
		check_outputs(work, work->team->workers);
	return status;
}

/* Rounds of a sync key between begin_sync and end_sync all have one known result. */
static int begin_sync(void *context)
{
	struct workload *work = context;

	renew_buffers(work);
	return work->spec.op == KVL_OP_PULL ? run_once(work, KVL_OP_PUSH) : 0;
}

static int end_sync(void *context)
{
	struct workload *work = context;

	if (work->spec.op == KVL_OP_PUSH)
		return pull_and_check(work);
	check_outputs(work, work->team->workers);
	return 0;
}

static int checked_sync_round(void *context)
{
	struct workload *work = context;
	int status = begin_sync(work);

	if (!status)
		status = run_once(work, work->spec.op);
	return status ? status : end_sync(work);
}

static int take_turn(struct workload *work)
{
	int status = 0;

	if (work->team->rank == 0) {
		memset(work->inputs, 0, buffer_bytes(work));
		status = run_once(work, KVL_OP_SET);
	}
	renew_buffers(work);
	if (!status)
		status = run_once(work, work->spec.op == KVL_OP_PULL ? KVL_OP_PUSH : work->spec.op);
	if (!status && work->spec.op == KVL_OP_PUSHPULL)
		check_outputs(work, work->team->rank + 1);
	return status;
}

/* An async result depends on who came before, so here the workers go in rank order, from zero. */
static int checked_async_round(void *context)
{
	struct workload *work = context;
	const struct team *team = work->team;
	int status = kvl_barrier(team->node);

	for (int turn = 0; turn < team->workers && !status; turn++) {
		if (turn == team->rank)
			status = take_turn(work);
		if (!status)
			status = kvl_barrier(team->node);
	}
	if (!status)
		status = pull_and_check(work);
	return status ? status : kvl_barrier(team->node);
}

/* ---- Timing --------------------------------------------------------------------------------- */

/* Busy, as a worker that still computes would be. A sleep would also overshoot. */
static void straggle(const struct workload *work)
{
	uint64_t start = clock_now();

	while (clock_now() - start < work->spec.straggle_us * MICROSECOND)
		continue;
}

static int timed_round(void *context)
{
	struct workload *work = context;

	if (work->spec.straggle_us && work->team->rank == work->team->workers - 1)
		straggle(work);
	return submit(work);
}

static int barrier(void *context)
{
	const struct workload *work = context;

	return kvl_barrier(work->team->node);
}

static int measure(struct workload *work, uint64_t count, uint64_t budget,
		   struct measurement *result)
{
	bool sync = work->spec.mode == KVL_MODE_SYNC;
	const struct rounds rounds = {
		.team = work->team,
		.log = &work->log,
		.context = work,
		.run = timed_round,
		.barrier = barrier,
		.run_checked = sync ? checked_sync_round : checked_async_round,
		.begin = sync ? begin_sync : NULL,
		.end = sync ? end_sync : NULL,
	};

	return rounds_measure(&rounds, count, budget, result);
}

int workload_measure(struct team *team, const struct workload_spec *spec, uint64_t rounds,
		     uint64_t budget, struct measurement *result)
{
	struct workload work = {
		.team = team,
		.spec = *spec,
		.ops = calloc(spec->keys, sizeof(struct kvl_op)),
		.stride = round_up(spec->size, CACHE_LINE),
	};
	int status = work.ops ? set_up(&work) : kvi_fail_memory("the benchmark's keys");

	if (!status)
		status = measure(&work, rounds, budget, result);
	/* After an error, kvl_close frees what is the library's. */
	if (!status)
		status = tear_down(&work);
	memory_free(spec->memory, work.inputs);
	memory_free(spec->memory, work.outputs);
	free(work.ops);
	return status;
}
