/*
 * Every push of a row adds the same small whole numbers, which depend on its id. So a row's value
 * follows from how often it was pushed, and each worker counts that by drawing the others' ids too.
 */
#include "rows_workload.h"

#include "pattern.h"
#include "stats.h"

enum {
	WARM_UP_ROUNDS = 2,
	MAX_ADDEND = 16,
	/* Up to here, a row's sums are exact in f32. */
	MAX_PUSHES_OF_A_ROW = (1 << 24) / MAX_ADDEND,
};

struct rows_workload {
	struct team *team;
	struct rows_spec spec;
	kvl_key *table;
	uint32_t *pushes;  /* of each row */
	uint64_t *samples; /* the time of each round */
	uint64_t draws;    /* made so far by all the workers */
	bool wrong;

	/* This worker's rows in the current round. */
	size_t round_rows;
	uint32_t *chosen;
	uint64_t *ids;
	float *values;
};

static uint32_t addend(uint64_t id, int column)
{
	return 1 + ((id >> column % 61) + column / 61) % MAX_ADDEND;
}

static void write_addends(struct rows_workload *work, size_t count)
{
	float *value = work->values;

	for (size_t i = 0; i < count; i++)
		for (int column = 0; column < work->spec.width; column++)
			*value++ = (float)addend(work->ids[i], column);
}

static int submit(const struct rows_workload *work, enum rows_op op, size_t count)
{
	const struct rows_spec *spec = &work->spec;
	struct kvl_op ops[OPS_PER_ROUND];
	size_t op_count = 0;

	for (size_t first = 0; first < count; first += spec->batch) {
		float *values = work->values + first * spec->width;
		size_t rows = min_u64(spec->batch, count - first);

		ops[op_count++] = KVL_OP(.kind = op == ROWS_PUSH ? KVL_OP_PUSH : KVL_OP_PULL,
					 .key = work->table, .ids = work->ids + first,
					 .src = op == ROWS_PUSH ? values : NULL,
					 .dst = op == ROWS_PULL ? values : NULL,
					 .bytes = rows * spec->width * sizeof(float));
	}
	return kvl_submit(work->team->node, ops, op_count, NULL);
}

static int fill(struct rows_workload *work)
{
	size_t rows = work->spec.rows, stride = work->team->workers * work->round_rows;
	int status = 0;

	for (size_t row = 0; row < rows; row++)
		work->pushes[row] = 1;
	for (size_t first = work->team->rank * work->round_rows; first < rows && !status;
	     first += stride) {
		size_t count = min_u64(work->round_rows, rows - first);

		for (size_t i = 0; i < count; i++)
			work->ids[i] = scatter(first + i);
		write_addends(work, count);
		status = submit(work, ROWS_PUSH, count);
	}
	return status;
}

static int prepare_round(struct rows_workload *work, enum rows_op op)
{
	for (int rank = 0; rank < work->team->workers; rank++) {
		for (size_t i = 0; i < work->round_rows; i++) {
			uint32_t row = scatter(work->draws++) % work->spec.rows;

			if (op == ROWS_PUSH && ++work->pushes[row] > MAX_PUSHES_OF_A_ROW)
				return kvi_fail(-ERANGE,
						"a row would be pushed too often to be checked; "
						"give more --rows or fewer --rounds");
			if (rank == work->team->rank) {
				work->chosen[i] = row;
				work->ids[i] = scatter(row);
			}
		}
	}
	if (op == ROWS_PUSH)
		write_addends(work, work->round_rows);
	else
		memset(work->values, 0, work->round_rows * work->spec.width * sizeof(float));
	return 0;
}

static void check_pulled(struct rows_workload *work)
{
	const float *value = work->values;

	for (size_t i = 0; i < work->round_rows && !work->wrong; i++) {
		uint32_t pushes = work->pushes[work->chosen[i]];

		for (int column = 0; column < work->spec.width; column++)
			work->wrong |= *value++ != (float)(pushes * addend(work->ids[i], column));
		if (work->wrong)
			fprintf(stderr, "kvlane-bench: wrong data at %d rows: id %#" PRIx64 "\n",
				work->spec.rows, work->ids[i]);
	}
}

/* From barrier to barrier, so that nobody prepares or checks while another is being timed. */
static int time_round(struct rows_workload *work, enum rows_op op, uint64_t *elapsed)
{
	int status = kvl_barrier(work->team->node);
	uint64_t start = clock_now();

	if (!status)
		status = submit(work, op, work->round_rows);
	if (!status)
		status = kvl_barrier(work->team->node);

	uint64_t slowest[TEAM_VALUES] = {clock_now() - start};

	if (!status)
		status = team_max(work->team, slowest);
	*elapsed = slowest[0];
	return status;
}

static int time_rounds(struct rows_workload *work, enum rows_op op, struct rows_measurement *result)
{
	int rounds = WARM_UP_ROUNDS + work->spec.rounds;
	int status = ports_mark(work->team);

	for (int round = 0; round < rounds && !status; round++) {
		status = prepare_round(work, op);
		if (!status)
			status = time_round(work, op, &work->samples[round]);
		if (!status && op == ROWS_PULL)
			check_pulled(work);
	}
	if (status)
		return status;
	result->median[op] =
		percentiles_of(work->samples + WARM_UP_ROUNDS, work->spec.rounds).median;
	return ports_find_busiest(work->team, rounds * result->median[op], &result->port[op]);
}

/* After an error, kvl_close frees what is the library's. */
static int measure(struct rows_workload *work, struct rows_measurement *result)
{
	kvl_node *node = work->team->node;
	void *values = NULL;
	const struct phrase name = phrase_of("bench/rows/%d", work->spec.rows);
	int status = kvl_declare(node,
				 KVL_KEY(.name = name.text, .flags = KVL_KEY_TABLE,
					 .count = work->spec.width, .mode = KVL_MODE_ASYNC,
					 .update = KVL_UPDATE_ADD),
				 &work->table);
	if (!status)
		status = kvl_alloc(node, work->round_rows * work->spec.width * sizeof(float),
				   &values);
	work->values = values;
	if (!status)
		status = fill(work);
	for (enum rows_op op = 0; op < ROWS_OP_COUNT && !status; op++)
		status = time_rounds(work, op, result);
	result->verified = !work->wrong;
	if (!status)
		status = team_all(work->team, &result->verified);
	if (!status)
		status = kvl_free(node, values);
	return status ? status : kvl_undeclare(work->table);
}

int rows_measure(struct team *team, const struct rows_spec *spec, struct rows_measurement *result)
{
	size_t round_rows = (size_t)OPS_PER_ROUND * spec->batch;
	struct rows_workload work = {
		.team = team,
		.spec = *spec,
		.pushes = calloc(spec->rows, sizeof(*work.pushes)),
		.samples = calloc(WARM_UP_ROUNDS + spec->rounds, sizeof(*work.samples)),
		.round_rows = round_rows,
		.chosen = calloc(round_rows, sizeof(*work.chosen)),
		.ids = calloc(round_rows, sizeof(*work.ids)),
	};
	int status = work.pushes && work.samples && work.chosen && work.ids
			     ? measure(&work, result)
			     : kvi_fail_memory("the benchmark's ids");

	free(work.pushes);
	free(work.samples);
	free(work.chosen);
	free(work.ids);
	return status;
}
