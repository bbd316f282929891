/* What doesn't fit one server is refused on all of them, and for all members. The job lives. */
#include "support.h"

enum { WIDTH = 1024, ROW_BYTES = WIDTH * sizeof(float), BATCH = 32 };
/* Beyond what any of these jobs can hold. */
enum { TOO_MANY_ROWS = 8192 };

static void in_12_mib(struct process *self)
{
	(void)self;
	pretend_cgroup_limit(formatted("%zu", 12 * MIB));
}

/* Only the last server has a limit. */
static struct job *start_with_a_small_server(const struct job_plan *plan)
{
	struct job *job = job_create(plan);

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	for (int rank = 0; rank < plan->servers; rank++)
		job_spawn(job,
			  PROCESS(.role = KVL_ROLE_SERVER, .rank = rank,
				  .options = "lanes=2 pool_bytes=1M",
				  .before_open = rank == plan->servers - 1 ? in_12_mib : NULL));
	for (int rank = 0; rank < plan->workers; rank++)
		job_spawn(job, PROCESS(.rank = rank));
	return job;
}

static void run_in_both_modes(process_function *body, int workers)
{
	NEED_CGROUP_FILES();
	for (uint32_t mode = KVL_MODE_SYNC; mode <= KVL_MODE_ASYNC; mode++)
		job_finish(start_with_a_small_server(
			JOB(.workers = workers, .servers = 2, .body = body, .argument = &mode)));
}

static uint32_t mode_of(const struct process *self)
{
	return *(const uint32_t *)self->argument;
}

/* What the small server has promised, which a refusal tells. */
static double held_bytes(struct process *self)
{
	static const char before[] = "its data has ";
	kvl_key *key;
	char *unit;

	CHECK_FAILS(kvl_declare(self->node,
				KVL_KEY(.name = formatted("probe %d", self->rank),
					.count = 64 * MIB, .mode = KVL_MODE_ASYNC),
				&key),
		    -ENOMEM, before);

	double number = strtod(strstr(kvl_error(), before) + strlen(before), &unit);

	return number * (double)(unit[1] == 'M' ? MIB : unit[1] == 'K' ? KIB : 1);
}

static bool holds_nothing(void *self)
{
	return held_bytes(self) == 0;
}

static kvl_key *declare_table(struct process *self, const char *name, uint32_t expire_after)
{
	kvl_key *table;

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = name, .flags = KVL_KEY_TABLE, .count = WIDTH,
				     .mode = mode_of(self), .update = KVL_UPDATE_ADD,
				     .expire_after = expire_after),
			     &table));
	return table;
}

static void end_with_nothing_held(struct process *self, kvl_key *key)
{
	CHECK_OK(kvl_undeclare(key));
	CHECK_OK(kvl_barrier(self->node));
	job_await_condition(self->job, holds_nothing, self, "the server's memory to be free");
}

/* Rows of ones, under consecutive ids. */
static int write_ones(struct process *self, kvl_key *table, uint32_t kind, uint64_t first,
		      size_t count)
{
	float *ones = malloc(count * ROW_BYTES + 1);

	CHECK(ones);
	for (size_t i = 0; i < count * WIDTH; i++)
		ones[i] = 1;

	int status = kvl_submit(self->node,
				&KVL_OP(.kind = kind, .key = table, .src = ones, .offset = first,
					.bytes = count * ROW_BYTES),
				1, NULL);

	free(ones);
	return status;
}

static void check_rows(kvl_key *table, uint64_t first, size_t count, float value)
{
	float *rows = malloc(count * ROW_BYTES);

	CHECK(rows);
	CHECK_OK(kvl_pull_row_range(table, first, count, rows, count * ROW_BYTES, NULL));
	for (size_t i = 0; i < count * WIDTH; i++)
		if (rows[i] != value)
			FAIL("row %zu has %g, not %g", (size_t)first + i / WIDTH, rows[i], value);
	free(rows);
}

static uint64_t count_of(kvl_key *table)
{
	uint64_t rows;

	CHECK_OK(kvl_count_rows(table, &rows));
	return rows;
}

static uint64_t step_of(kvl_key *table)
{
	uint64_t step;

	CHECK_OK(kvl_get_table_step(table, &step));
	return step;
}

/* Each worker has ids of its own. */
static uint64_t own_id(const struct process *self, uint64_t number)
{
	return ((uint64_t)self->rank << 32) + number;
}

/* Pushes new rows, from this worker's `first` on, until that is refused. Gives the first left. */
static uint64_t fill(struct process *self, kvl_key *table, uint64_t first)
{
	int status;

	for (uint64_t limit = first + TOO_MANY_ROWS;
	     !(status = write_ones(self, table, KVL_OP_PUSH, own_id(self, first), BATCH));)
		CHECK((first += BATCH) < limit);
	CHECK_FAILS(status, -ENOMEM, "server 1");
	return first;
}

/* Also a barrier. */
static uint64_t sum_over_workers(struct process *self, uint64_t number)
{
	_Atomic uint64_t *numbers = self->job->shared;
	uint64_t sum = 0;

	numbers[self->rank] = number;
	CHECK_OK(kvl_barrier(self->node));
	for (int rank = 0; rank < self->job->plan.workers; rank++)
		sum += numbers[rank];
	CHECK_OK(kvl_barrier(self->node));
	return sum;
}

static void delete_own(struct process *self, kvl_key *table, size_t count)
{
	uint64_t ids[TOO_MANY_ROWS];

	for (size_t i = 0; i < count; i++)
		ids[i] = own_id(self, i);
	CHECK_OK(kvl_delete_rows(table, ids, count, NULL));
}

static void overfill(struct process *self)
{
	const struct kvl_updater *momentum = KVL_UPDATER(.learning_rate = 1, .momentum = 0.5);
	bool is_sync = mode_of(self) == KVL_MODE_SYNC;
	kvl_key *table = declare_table(self, "rows", 0);

	/* So that both workers of an async table have rows, whichever runs first. */
	CHECK_OK(write_ones(self, table, KVL_OP_PUSH, own_id(self, 0), 8 * BATCH));
	CHECK_OK(kvl_barrier(self->node));

	uint64_t own = fill(self, table, 8 * BATCH), all = sum_over_workers(self, own);
	uint64_t step = step_of(table), edge = own_id(self, own - BATCH);

	CHECK(!is_sync || all == 2 * own);
	CHECK(held_bytes(self) > 6 * MIB);
	CHECK_EQ(step, (is_sync ? own : all) / BATCH - (is_sync ? 7 : 14));

	/* These have rows that exist, and new ones for every lane. In a round one member has none.
	 */
	CHECK_FAILS(write_ones(self, table, KVL_OP_PUSH, edge,
			       is_sync && self->rank == 0 ? BATCH : 40 * BATCH),
		    -ENOMEM, "\"rows\"");
	CHECK_FAILS(write_ones(self, table, KVL_OP_SET, edge, 40 * BATCH), -ENOMEM, "server 1");
	CHECK_FAILS(kvl_set_updater(table, momentum, NULL), -ENOMEM, "server 1");
	CHECK_EQ(count_of(table), all);
	CHECK_EQ(step_of(table), step);
	check_rows(table, edge, BATCH, 1);
	check_rows(table, edge + BATCH, 2 * BATCH, 0);
	CHECK_OK(kvl_barrier(self->node));

	CHECK_OK(write_ones(self, table, KVL_OP_PUSH, own_id(self, 0), 2 * BATCH));
	check_rows(table, own_id(self, 0), 2 * BATCH, 2);
	delete_own(self, table, own - BATCH);
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(write_ones(self, table, KVL_OP_PUSH, edge, 4 * BATCH));
	check_rows(table, edge, BATCH, 2);
	check_rows(table, edge + BATCH, 3 * BATCH, 1);
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_set_updater(table, momentum, NULL));
	end_with_nothing_held(self, table);
}

TEST(a_full_table_refuses_writes_whole_and_trains_the_rows_that_it_has)
{
	run_in_both_modes(overfill, 2);
}

static void refuse_one_in_flight(struct process *self)
{
	enum { OPS = 9, LARGE = 6000 };
	kvl_key *table = declare_table(self, "rows", 0);
	float *ones = malloc((size_t)LARGE * ROW_BYTES);
	kvl_request requests[OPS];

	CHECK(ones);
	for (size_t i = 0; i < (size_t)LARGE * WIDTH; i++)
		ones[i] = 1;
	for (size_t op = 0; op < OPS; op++)
		CHECK_OK(kvl_submit(
			self->node,
			&KVL_OP(.key = table, .src = ones,
				.bytes = (size_t)(op % 3 == 1 ? LARGE : BATCH) * ROW_BYTES),
			1, &requests[op]));
	for (size_t op = 0; op < OPS; op++)
		CHECK_EQ(kvl_wait(self->node, requests[op], -1), op % 3 == 1 ? -ENOMEM : 0);
	free(ones);
	CHECK_OK(kvl_barrier(self->node));
	CHECK_EQ(count_of(table), BATCH);
	check_rows(table, 0, BATCH, 2 * OPS * 2 / 3.0f);
	end_with_nothing_held(self, table);
}

TEST_ON(ON_SHM | ON_TCP, a_refusal_leaves_the_ops_around_it_alone)
{
	run_in_both_modes(refuse_one_in_flight, 2);
}

static void expire(struct process *self)
{
	enum { LIFE = 300 };
	kvl_key *stream = declare_table(self, "stream", 8), *table;

	for (uint64_t first = 0; first < TOO_MANY_ROWS; first += BATCH)
		CHECK_OK(write_ones(self, stream, KVL_OP_PUSH, first, BATCH));
	CHECK_EQ(count_of(stream), 8 * BATCH);
	end_with_nothing_held(self, stream);

	table = declare_table(self, "rows", LIFE);

	uint64_t filled = fill(self, table, 0);

	for (int step = 0; step < LIFE; step++)
		CHECK_OK(write_ones(self, table, KVL_OP_PUSH, 0, 1));
	CHECK_EQ(count_of(table), 1);
	CHECK(fill(self, table, filled) - filled > filled / 2);
	end_with_nothing_held(self, table);
}

TEST_ON(ON_SHM | ON_TCP, expiry_makes_room_for_new_rows)
{
	run_in_both_modes(expire, 1);
}

static void outgrow_a_tensor(struct process *self)
{
	enum { BYTES = 12 * MIB, COUNT = BYTES / sizeof(float) };
	float *values = malloc(BYTES);
	kvl_key *key;

	CHECK(values);
	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "tensor", .count = COUNT, .mode = mode_of(self),
				     .update = KVL_UPDATE_ADD),
			     &key));
	CHECK_FAILS(kvl_set_updater(key, KVL_UPDATER(.kind = KVL_UPDATE_ADAM, .learning_rate = 1),
				    NULL),
		    -ENOMEM, "server 1");
	for (size_t i = 0; i < COUNT; i++)
		values[i] = 3;
	CHECK_OK(kvl_push(key, values, BYTES, NULL));
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_pull(key, values, BYTES, NULL));
	for (size_t i = 0; i < COUNT; i++)
		CHECK(values[i] == 6);
	CHECK_BETWEEN(held_bytes(self), 5.9 * MIB, 6.1 * MIB);
	free(values);
	end_with_nothing_held(self, key);
}

TEST_ON(ON_SHM | ON_TCP, an_updater_whose_state_does_not_fit_changes_no_stripe_of_a_tensor)
{
	run_in_both_modes(outgrow_a_tensor, 2);
}

static bool holds_megabytes(void *self)
{
	return held_bytes(self) > 2 * MIB;
}

static void outlive_a_reservation(struct process *self)
{
	kvl_key *table = declare_table(self, "rows", 0);

	CHECK_OK(kvl_barrier(self->node));
	if (self->rank == 1)
		FAIL("a round ended early: %d", write_ones(self, table, KVL_OP_PUSH, 0, 1400));
	job_await_condition(self->job, holds_megabytes, self, "the other worker's reservation");
	job_post(self->job, "reserved");
	job_await(self->job, "killed", 1);
	CHECK_OK(write_ones(self, table, KVL_OP_PUSH, 0, 0));
	CHECK_OK(kvl_clear_rows(table));
	CHECK(held_bytes(self) < MIB);
}

TEST_ON(ON_SHM | ON_TCP, the_room_that_a_lost_worker_had_reserved_is_freed)
{
	NEED_CGROUP_FILES();

	struct job *job = start_with_a_small_server(
		JOB(.workers = 2, .servers = 2, .options = "max_workers=2",
		    .body = outlive_a_reservation, .argument = &(uint32_t){KVL_MODE_SYNC}));

	job_await(job, "reserved", 1);
	process_kill(job_process(job, KVL_ROLE_WORKER, 1));
	job_post(job, "killed");
	job_finish(job);
}
