/* Writes that race take effect in one order on all the stripes of a key. */
#include "store.h"

#define BYTES (2 * STRIPED_BYTES)
#define FLOATS (BYTES / sizeof(float))

enum { ROWS = 64, WIDTH = 4 };

static int races(void)
{
	return test_is_on(ON_RDMA) ? 3 : 150;
}

static void run_on_four_lanes(int workers, process_function *body, const void *argument)
{
	run_job(JOB(.workers = workers, .servers = 2, .options = "lanes=2", .body = body,
		    .argument = argument));
}

static void check_uniform(kvl_key *key, float *value)
{
	CHECK_OK(kvl_pull(key, value, BYTES, NULL));
	CHECK_FLOATS(value, FLOATS, value[0]);
}

static void change_updaters(struct process *self)
{
	kvl_key *key =
		declare(self->node, KVL_KEY(.name = "w", .count = FLOATS, .mode = KVL_MODE_ASYNC));
	float *ones = alloc_floats(self->node, FLOATS, 1);
	float *value = alloc_floats(self->node, FLOATS, 0);

	/* Another kind resets the state, and a push may fall on either side of a change. */
	for (int race = 0; race < races(); race++) {
		CHECK_OK(kvl_barrier(self->node));
		if (self->rank < 2)
			CHECK_OK(kvl_set_updater(
				key,
				KVL_UPDATER(.kind = race % 3 == self->rank ? KVL_UPDATE_ADAGRAD
									   : KVL_UPDATE_SGD,
					    .learning_rate = self->rank ? 0.5 : 0.125),
				NULL));
		CHECK_OK(kvl_push(key, ones, BYTES, NULL));
		CHECK_OK(kvl_barrier(self->node));
		check_uniform(key, value);
	}
}

TEST(racing_changes_of_updater_leave_one_on_every_stripe)
{
	run_on_four_lanes(3, change_updaters, NULL);
}

static void change_a_tables_updaters(struct process *self)
{
	kvl_key *table = declare(self->node, KVL_KEY(.name = "t", .flags = KVL_KEY_TABLE,
						     .count = WIDTH, .mode = KVL_MODE_ASYNC));
	float *ones = alloc_floats(self->node, (size_t)ROWS * WIDTH, 1), rows[ROWS * WIDTH];
	const struct kvl_op ops[] = {
		KVL_OP(.kind = KVL_OP_PUSH, .key = table, .src = ones, .bytes = sizeof(rows)),
		KVL_OP(.kind = KVL_OP_SET, .key = table, .src = ones, .bytes = sizeof(rows)),
		KVL_OP(.kind = KVL_OP_PUSH, .key = table, .src = ones, .bytes = sizeof(rows)),
	};

	for (int race = 0; race < races(); race++) {
		CHECK_OK(kvl_barrier(self->node));
		CHECK_OK(
			kvl_set_updater(table, KVL_UPDATER(.learning_rate = self->rank + 1), NULL));
		CHECK_OK(kvl_submit(self->node, ops, ARRAY_SIZE(ops), NULL));
		CHECK_OK(kvl_barrier(self->node));
		CHECK_OK(kvl_pull_row_range(table, 0, ROWS, rows, sizeof(rows), NULL));
		CHECK_FLOATS(rows, ARRAY_SIZE(rows), rows[0]);
	}
}

TEST(racing_writes_to_a_table_treat_all_of_its_rows_alike)
{
	run_on_four_lanes(3, change_a_tables_updaters, NULL);
}

struct race {
	uint32_t mode, update;
	uint32_t kinds[2]; /* of even and of odd ranks */
	uint32_t staleness;
};

static void race_writes(struct process *self)
{
	const struct race *plan = self->argument;
	kvl_key *key =
		declare(self->node, KVL_KEY(.name = "w", .count = FLOATS, .mode = plan->mode,
					    .update = plan->update, .staleness = plan->staleness));
	float *mine = self->rank ? alloc_floats(self->node, FLOATS, 0) : malloc(BYTES);
	float *value = alloc_floats(self->node, FLOATS, 0);

	for (size_t i = 0; i < FLOATS; i++)
		mine[i] = (float)self->rank + 1;
	for (int race = 0; race < races(); race++) {
		CHECK_OK(kvl_barrier(self->node));
		CHECK_OK(kvl_submit(self->node,
				    &KVL_OP(.kind = plan->kinds[(self->rank + race) % 2],
					    .key = key, .src = mine, .bytes = BYTES),
				    1, NULL));
		if (plan->mode == KVL_MODE_SYNC) /* whole, even beside another member's set */
			check_uniform(key, value);
		CHECK_OK(kvl_barrier(self->node));
		check_uniform(key, value);
	}
	if (!self->rank)
		free(mine);
}

TEST(of_racing_sets_of_a_sync_key_one_is_the_last_and_pulls_see_each_whole)
{
	run_on_four_lanes(3, race_writes,
			  &(struct race){KVL_MODE_SYNC, .kinds = {KVL_OP_SET, KVL_OP_SET}});
}

TEST_ON(ON_HOST, of_racing_pushes_that_assign_one_is_the_last)
{
	run_on_four_lanes(3, race_writes,
			  &(struct race){KVL_MODE_ASYNC, .kinds = {KVL_OP_PUSH, KVL_OP_PUSH}});
}

TEST_ON(ON_HOST, a_push_is_wholly_before_a_set_or_wholly_after_it)
{
	run_on_four_lanes(
		3, race_writes,
		&(struct race){KVL_MODE_ASYNC, KVL_UPDATE_ADD, {KVL_OP_SET, KVL_OP_PUSH}, 0});
}

TEST_ON(ON_HOST, sets_and_a_staleness_bound_do_not_wait_for_each_other)
{
	run_on_four_lanes(
		3, race_writes,
		&(struct race){KVL_MODE_ASYNC, KVL_UPDATE_ADD, {KVL_OP_SET, KVL_OP_PUSH}, 2});
}

TEST_ON(ON_HOST, racing_writes_to_one_stripe_do_not_mix_their_chunks)
{
	run_job(JOB(.workers = 3, .servers = 1, .options = "lanes=1", .body = race_writes,
		    .argument = &(struct race){
			    KVL_MODE_ASYNC, KVL_UPDATE_ADD, {KVL_OP_SET, KVL_OP_PUSH}, 0}));
}

static void set_beside_rounds(struct process *self)
{
	kvl_key *key = declare(self->node,
			       KVL_KEY(.name = "w", .count = FLOATS, .update = KVL_UPDATE_ADD));
	float *ones = alloc_floats(self->node, FLOATS, 1);
	float *value = alloc_floats(self->node, FLOATS, 0);

	for (int race = 0; race < races(); race++) {
		CHECK_OK(kvl_barrier(self->node));
		if (kvl_member_rank(self->node) < 0)
			CHECK_OK(kvl_set(key, ones, BYTES, NULL));
		else
			for (int round = 0; round < 2; round++)
				CHECK_OK(kvl_push(key, ones, BYTES, NULL));
		CHECK_OK(kvl_barrier(self->node));
		check_uniform(key, value);
	}
}

TEST(an_observers_set_falls_between_the_same_two_rounds_on_every_stripe)
{
	struct job *job = job_create(
		JOB(.workers = 4, .servers = 2, .options = "lanes=2", .body = set_beside_rounds));

	job_spawn_services(job);
	for (int rank = 0; rank < 4; rank++)
		job_spawn(job, PROCESS(.rank = rank, .options = rank < 2 ? NULL : "observer=on"));
	job_finish(job);
}

static void race_to_set_once(struct process *self)
{
	float *mine = alloc_floats(self->node, FLOATS, (float)self->rank + 1);
	float *value = alloc_floats(self->node, FLOATS, 0);
	kvl_key *keys[150] = {0};

	for (int race = 0; race < races(); race++)
		keys[race] = declare(self->node,
				     KVL_KEY(.name = formatted("w%d", race), .count = FLOATS,
					     .mode = race % 2 ? KVL_MODE_ASYNC : KVL_MODE_SYNC));
	CHECK_OK(kvl_barrier(self->node));
	if (self->rank == 2)
		return;
	if (self->rank == 3) {
		job_post(self->job, "ready to die");
		job_await(self->job, "never", 1);
	}
	for (int race = 0; race < races(); race++) {
		CHECK_OK(kvl_barrier(self->node));

		bool won = run_op(self->node, KVL_OP(.kind = KVL_OP_SET_ONCE, .key = keys[race],
						     .src = mine, .bytes = BYTES))
				   .contributors;

		check_uniform(keys[race], value);
		CHECK_EQ(won, value[0] == mine[0]);
	}
}

TEST_ON(ON_HOST, a_set_once_has_one_winner_after_workers_have_left_and_died)
{
	struct job *job = job_start(JOB(.workers = 4, .servers = 2, .body = race_to_set_once,
					.options = "lanes=2 max_workers=4"));

	job_await(job, "ready to die", 1);
	process_kill(job_process(job, KVL_ROLE_WORKER, 3));
	job_finish(job);
}
