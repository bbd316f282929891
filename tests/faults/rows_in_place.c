/* Large ops on a table, whose rows the lanes on this host reach in the caller's own array. */
#include "node.h"
#include "support.h"
#include "worker/modules.h"

enum { ROWS = 8192, WIDTH = 256, ROW_BYTES = WIDTH * sizeof(uint32_t), BYTES = ROWS * ROW_BYTES };

static kvl_key *declare_table(struct process *self, uint32_t mode, uint32_t dtype)
{
	kvl_key *table;

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "table", .flags = KVL_KEY_TABLE, .count = WIDTH,
				     .dtype = dtype, .mode = mode, .update = KVL_UPDATE_ADD),
			     &table));
	return table;
}

/* Each id is in the list twice, and its row has the id's number plus the column, times `factor`. */
static void fill_rows(uint64_t *ids, char *rows, int32_t factor, bool checks)
{
	for (size_t row = 0; row < ROWS; row++) {
		int32_t number = (int32_t)(row * 7 % (ROWS / 2)), expected[WIDTH];

		ids[row] = (uint64_t)number << 40;
		for (int32_t column = 0; column < WIDTH; column++)
			expected[column] = (number + column) * factor;
		if (checks)
			CHECK(!memcmp(rows + row * ROW_BYTES, expected, ROW_BYTES));
		else
			memcpy(rows + row * ROW_BYTES, expected, ROW_BYTES);
	}
}

/* The rows of workers 1 and 2 are in ordinary memory and not aligned, and may have to be staged. */
static void mix_kinds_of_memory(struct process *self)
{
	static uint64_t ids[ROWS];
	kvl_key *table = declare_table(self, KVL_MODE_SYNC, KVL_I32);
	char *plain = malloc(BYTES), *shared = (char *)alloc_words(self, BYTES + 1, 0);
	char *rows = self->rank == 1 ? plain : shared + (self->rank == 2);

	CHECK(plain);
	fill_rows(ids, rows, 1, false);
	CHECK_OK(kvl_submit(
		self->node,
		&KVL_OP(.kind = KVL_OP_SET, .key = table, .ids = ids, .src = rows, .bytes = BYTES),
		!self->rank, NULL));
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_push_rows(table, ids, ROWS, rows, BYTES, NULL));
	fill_rows(ids, rows, 1, true);
	CHECK_OK(kvl_pushpull_rows(table, ids, ROWS, rows, rows, BYTES, NULL));
	fill_rows(ids, rows, 13, true);
	memset(rows, 0, BYTES);
	CHECK_OK(kvl_pull_rows(table, ids, ROWS, rows, BYTES, NULL));
	fill_rows(ids, rows, 13, true);

	/* With a destination of its own, the source stays. */
	CHECK_OK(kvl_pushpull_rows(table, ids, ROWS, rows, self->rank == 1 ? shared : plain, BYTES,
				   NULL));
	fill_rows(ids, rows, 13, true);
	fill_rows(ids, self->rank == 1 ? shared : plain, 7 * 13, true);
	free(plain);
}

TEST_ON(ON_SHM, rows_in_place_and_staged_rows_share_a_round)
{
	run_job(JOB(.workers = 3, .servers = 1, .options = "lanes=1", .body = mix_kinds_of_memory));
	run_job(JOB(.workers = 3, .servers = 2, .options = "lanes=2", .body = mix_kinds_of_memory));
	run_job(JOB(.workers = 3, .body = mix_kinds_of_memory));
}

/* One lane has all of the push, so the other comes to the pull long before it. */
static void pull_into_the_pushed_array(struct process *self)
{
	static const uint64_t one_id[ROWS];
	kvl_key *table = declare_table(self, KVL_MODE_ASYNC, KVL_I32);
	uint32_t *rows = alloc_words(self, BYTES, 0), sum[WIDTH];

	for (uint32_t pushes = 1; pushes <= 4; pushes++) {
		const struct kvl_op ops[] = {
			KVL_OP(.key = table, .ids = one_id, .src = rows, .bytes = BYTES),
			KVL_OP(.kind = KVL_OP_PULL, .key = table, .offset = 1, .dst = rows,
			       .bytes = BYTES),
		};

		for (size_t i = 0; i < BYTES / sizeof(*rows); i++)
			rows[i] = 1;
		CHECK_OK(kvl_submit(self->node, ops, ARRAY_SIZE(ops), NULL));
		check_words(rows, BYTES, 0);
		CHECK_OK(kvl_pull_rows(table, one_id, 1, sum, sizeof(sum), NULL));
		for (size_t column = 0; column < WIDTH; column++)
			CHECK_EQ(sum[column], pushes * ROWS);
	}
}

/* Likewise, where the push's one row lies beyond as many bytes as it pushes. */
static void pull_over_a_far_place(struct process *self)
{
	static const uint64_t one_id[ROWS];
	static uint32_t places[ROWS];
	kvl_key *table = declare_table(self, KVL_MODE_ASYNC, KVL_I32);
	uint32_t *rows = alloc_words(self, 2 * (size_t)BYTES, 0), sum[WIDTH];
	uint32_t *far = rows + BYTES / sizeof(*rows);
	const struct kvl_op ops[] = {
		KVL_OP(.key = table, .ids = one_id, .src = rows, .bytes = BYTES, .places = places,
		       .src_rows = ROWS + 64),
		KVL_OP(.kind = KVL_OP_PULL, .key = table, .offset = 1, .dst = far,
		       .bytes = 64 * (size_t)ROW_BYTES),
	};

	for (size_t i = 0; i < ROWS; i++)
		places[i] = ROWS + i % 64;
	for (uint32_t pushes = 1; pushes <= 4; pushes++) {
		for (size_t i = 0; i < 64 * (size_t)WIDTH; i++)
			far[i] = 1;
		CHECK_OK(kvl_submit(self->node, ops, ARRAY_SIZE(ops), NULL));
		CHECK_OK(kvl_pull_rows(table, one_id, 1, sum, sizeof(sum), NULL));
		CHECK_EQ(sum[WIDTH - 1], pushes * ROWS);
	}
}

TEST_ON(ON_SHM, a_pull_leaves_an_array_alone_until_an_earlier_push_has_read_it)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=2",
		    .body = pull_into_the_pushed_array));
	run_job(JOB(.workers = 1, .servers = 1, .options = "lanes=2",
		    .body = pull_over_a_far_place));
}

/* Slow until the loss is known, so that most slices of the push come after it. */
static void add_slowly(void *context, const struct kvl_update_call *call)
{
	struct process *server = context;

	for (size_t column = 0; column < WIDTH; column++)
		((float *)call->value)[column] += ((const float *)call->sum)[column];
	if (!job_count(server->job, "begun"))
		job_post(server->job, "begun");
	if (!job_count(server->job, "lost"))
		usleep(50);
}

static void register_adding_slowly(struct process *self)
{
	CHECK_OK(kvl_register_updater(self->node, "slowly", 0, add_slowly, self));
}

static void push_or_survive(struct process *self)
{
	kvl_key *table = declare_table(self, KVL_MODE_ASYNC, KVL_F32);
	float *rows = (float *)alloc_words(self, BYTES, 0);

	if (self->rank) {
		for (size_t i = 0; i < BYTES / sizeof(*rows); i++)
			rows[i] = 3;
		CHECK_OK(kvl_set_updater(
			table, KVL_UPDATER(.kind = KVL_UPDATE_CUSTOM, .name = "slowly"), NULL));
		CHECK_OK(kvl_submit(self->node, &KVL_OP(.key = table, .src = rows, .bytes = BYTES),
				    1, NULL));
		job_await(self->job, "never", 1);
	}
	CHECK_OK(kvl_barrier(self->node));
	job_post(self->job, "lost");
	CHECK_OK(kvl_pull_row_range(table, 0, ROWS, rows, BYTES, NULL));
	for (size_t i = 0; i < BYTES / sizeof(*rows); i++)
		CHECK(rows[i] == 3);
}

TEST_ON(ON_SHM, a_push_in_place_outlives_its_worker)
{
	struct job *job =
		job_create(JOB(.workers = 2, .servers = 1, .options = "lanes=1 max_workers=2",
			       .body = push_or_survive));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .body = register_adding_slowly));
	job_spawn(job, PROCESS(.rank = 0));

	struct process *victim = job_spawn(job, PROCESS(.rank = 1));

	job_await(job, "begun", 1);
	process_kill(victim);
	job_finish(job);
}

static const struct misplacement {
	const char *complaint;
	size_t row;
	uint32_t place;
	unsigned shift; /* of the array */
} misplacements[] = {
	{"memory that it hasn't shared", ROWS / 2, ROWS, 0},
	{"memory that it hasn't shared", ROWS - 1, UINT32_MAX, 0},
	{"its rows are not aligned", 0, 0, 1},
};

/* The pull waits at its worker for the round before it, and is changed meanwhile. */
static void misplace_rows(struct process *self)
{
	const struct misplacement *fault = self->argument;
	kvl_key *table = declare_table(self, KVL_MODE_SYNC, KVL_I32);
	kvl_request round, pull;

	job_await(self->job, "changed", self->rank);
	CHECK_OK(kvl_push_rows(table, NULL, 0, NULL, 0, &round));
	if (self->rank) {
		CHECK_EQ(kvl_barrier(self->node), -ECONNRESET);
		return;
	}
	CHECK_OK(kvl_pull_row_range(table, 0, ROWS, alloc_words(self, BYTES, 0), BYTES, &pull));
	worker_lock(self->node->worker);

	struct piece *piece = list_first(&table->waiting, struct op, node)->pieces;

	CHECK_EQ(piece->sizes.dst, 0);
	((uint32_t *)(piece->src.start + ROWS * sizeof(uint64_t)))[fault->row] = fault->place;
	piece->dst.start += fault->shift;
	worker_unlock(self->node->worker);
	job_post(self->job, "changed");
	CHECK_FAILS(kvl_wait(self->node, pull, -1), -ECONNRESET, fault->complaint);
}

TEST_ON(ON_SHM, a_lane_touches_no_row_outside_of_what_was_shared)
{
	struct job *jobs[ARRAY_SIZE(misplacements)];

	/* Together, since each waits for the scheduler's verdict. */
	for (size_t i = 0; i < ARRAY_SIZE(misplacements); i++)
		jobs[i] = job_start(JOB(.workers = 2, .servers = 1, .options = "lanes=1",
					.body = misplace_rows, .argument = &misplacements[i],
					.end_status = ANY_ERROR));
	for (size_t i = 0; i < ARRAY_SIZE(misplacements); i++)
		job_finish(jobs[i]);
}
