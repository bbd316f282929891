/* An observer reads whole rounds, and the members never wait for it. */
#include "store.h"

#define BYTES (8 * STRIPED_BYTES)
#define FLOATS (BYTES / sizeof(float))

enum { ROWS = 256, TRAINERS = 2 };

static struct job *start_with_observer(const char *options, process_function *train,
				       process_function *observe, const void *argument)
{
	struct job *job = job_create(JOB(.workers = TRAINERS + 1, .servers = 2, .options = options,
					 .body = train, .argument = argument));

	job_spawn_services(job);
	job_spawn(job, PROCESS(.rank = 0, .options = "observer=on", .body = observe));
	for (int rank = 1; rank <= TRAINERS; rank++)
		job_spawn(job, PROCESS(.rank = rank));
	return job;
}

/* An op on all of a value, or on the first rows of a table. */
static struct kvl_op whole(struct process *self, uint32_t kind, float fill)
{
	bool table = self->argument;
	size_t count = table ? ROWS : FLOATS;
	float *array = alloc_floats(self->node, count, fill);

	return KVL_OP(.kind = kind, .src = array, .dst = array, .bytes = count * sizeof(float),
		      .key = declare(self->node, KVL_KEY(.name = "w", .count = table ? 1 : FLOATS,
							 .flags = table ? KVL_KEY_TABLE : 0,
							 .update = KVL_UPDATE_ADD)));
}

static void train_until_told(struct process *self)
{
	const struct kvl_op push = whole(self, KVL_OP_PUSH, 1);
	kvl_key *stop = declare(self->node, INT_KEY("stop", 4));

	for (int32_t votes = 0; !votes;) {
		for (int round = 0; round < 4; round++)
			CHECK_OK(kvl_submit(self->node, &push, 1, NULL));
		job_post(self->job, "rounds");
		votes = job_count(self->job, "stop");
		CHECK_OK(kvl_pushpull(stop, &votes, &votes, sizeof(votes), NULL));
	}
}

static void read_often(struct process *self)
{
	const struct kvl_op pull = whole(self, KVL_OP_PULL, 0);
	const float *value = pull.dst;
	int wanted = test_is_on(ON_RDMA) ? 3 : 100;

	for (float last = 0; wanted > 0; last = value[0]) {
		CHECK_OK(kvl_submit(self->node, &pull, 1, NULL));
		CHECK_FLOATS(value, pull.bytes / sizeof(float), value[0]);
		CHECK(value[0] >= last);
		wanted -= value[0] > last;
	}
	job_post(self->job, "stop");
}

TEST(an_observer_reads_one_round_of_a_value_that_never_rests)
{
	job_finish(start_with_observer("lanes=2", train_until_told, read_often, NULL));
}

TEST_ON(ON_HOST, an_observer_reads_one_round_of_a_table_that_never_rests)
{
	job_finish(start_with_observer("lanes=2", train_until_told, read_often, "table"));
}

/* Plain memory needs the worker's CPU on every link, so the pull stops with the process. */
static void stop_in_a_pull(struct process *self)
{
	struct kvl_op pull = whole(self, KVL_OP_PULL, 0);
	float *value = pull.dst = malloc(BYTES);
	kvl_request request;

	job_await(self->job, "rounds", 1);
	CHECK_OK(kvl_submit(self->node, &pull, 1, &request));
	ask_for_stop(self);
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_FLOATS(value, FLOATS, value[0]);
	free(value);
	job_post(self->job, "stop");
}

TEST_ON(ON_HOST, rounds_go_on_while_an_observer_is_stopped_in_a_pull_which_stays_whole)
{
	struct job *job = start_with_observer("lanes=1", train_until_told, stop_in_a_pull, NULL);
	struct process *observer = job_process(job, KVL_ROLE_WORKER, 0);

	stop_when_asked(observer);
	job_await(job, "rounds", job_count(job, "rounds") + 4 * TRAINERS);
	process_continue(observer);
	job_finish(job);
}

static void save_and_restore(struct process *self)
{
	const struct kvl_op push = whole(self, KVL_OP_PUSH, 1);
	char blob[8] = "";
	size_t bytes = sizeof(blob);

	job_await(self->job, "attached", 1);
	for (int epoch = 0; epoch < 3; epoch++) {
		CHECK_OK(kvl_submit(self->node, &push, 1, NULL));
		CHECK_OK(kvl_save(self->node, in_scratch("run"), formatted("rank %d", self->rank),
				  7));
	}
	CHECK_OK(kvl_submit(self->node, &push, 1, NULL));
	CHECK_OK(kvl_restore(self->node, in_scratch("run"), blob, &bytes));
	CHECK_CONTAINS(blob, "rank 1");
	job_post(self->job, "restored");
	CHECK_OK(kvl_barrier(self->node));
}

static void read_through_checkpoints(struct process *self)
{
	const struct kvl_op pull = whole(self, KVL_OP_PULL, 0);
	const float *value = pull.dst;

	job_post(self->job, "attached");
	for (bool last = false; !last;) {
		last = job_count(self->job, "restored");
		CHECK_OK(kvl_submit(self->node, &pull, 1, NULL));
		CHECK_FLOATS(value, pull.bytes / sizeof(float), value[0]);
	}
	CHECK_EQ(value[0], 3 * TRAINERS);
	CHECK_OK(kvl_barrier(self->node));
}

static void run_checkpoints_with(process_function *observe, const void *argument)
{
	make_scratch();
	job_finish(start_with_observer("lanes=2", save_and_restore, observe, argument));
}

TEST(checkpoints_go_on_while_an_observer_reads_whole_rounds)
{
	run_checkpoints_with(read_through_checkpoints, NULL);
	if (test_is_on(ON_HOST))
		run_checkpoints_with(read_through_checkpoints, "table");
}

static void wait_in_a_barrier(struct process *self)
{
	job_post(self->job, "attached");
	CHECK_OK(kvl_barrier(self->node));
	CHECK_EQ(job_count(self->job, "restored"), TRAINERS);
}

TEST_ON(ON_HOST, checkpoints_go_on_while_an_observer_waits_in_a_barrier)
{
	run_checkpoints_with(wait_in_a_barrier, NULL);
}

static void make_the_members_calls(struct process *self)
{
	char blob[8] = "";
	size_t bytes = sizeof(blob);

	job_post(self->job, "attached");
	CHECK_OK(kvl_save(self->node, in_scratch("run"), "rank 0", 7));
	job_await(self->job, "restored", TRAINERS); /* it is late for the others */
	for (int epoch = 1; epoch < 3; epoch++)
		CHECK_OK(kvl_save(self->node, in_scratch("run"), "rank 0", 7));
	CHECK_OK(kvl_restore(self->node, in_scratch("run"), blob, &bytes));
	CHECK_CONTAINS(blob, "rank 1");
	CHECK_OK(kvl_barrier(self->node));

	/* No member makes this call, so it is the observer's own once they have left. */
	CHECK_OK(kvl_save(self->node, in_scratch("own"), "rank 0", 7));
	CHECK_OK(kvl_read_blob(self->node, in_scratch("own"), blob, &bytes));
	CHECK_CONTAINS(blob, "rank 0");
	CHECK_OK(kvl_read_blob(self->node, in_scratch("run"), blob, &bytes));
	CHECK_CONTAINS(blob, "rank 1");
}

TEST_ON(ON_HOST, an_observer_that_calls_save_and_restore_gets_the_members_results)
{
	run_checkpoints_with(make_the_members_calls, NULL);
}

static void stop_after_reading(struct process *self)
{
	const struct kvl_op pull = whole(self, KVL_OP_PULL, 0);

	CHECK_OK(kvl_submit(self->node, &pull, 1, NULL));
	ask_for_stop(self);
	CHECK_OK(kvl_barrier(self->node));
}

static void checkpoint_while_stopped(struct job *job)
{
	stop_when_asked(job_process(job, KVL_ROLE_WORKER, 0));
	job_post(job, "attached");
	job_await(job, "restored", TRAINERS);
	process_continue(job_process(job, KVL_ROLE_WORKER, 0));
	job_finish(job);
}

TEST_ON(ON_HOST, checkpoints_go_on_while_an_observer_is_stopped)
{
	make_scratch();
	checkpoint_while_stopped(
		start_with_observer(NULL, save_and_restore, stop_after_reading, NULL));
}

static void write_before_and_after_a_stop(struct process *self)
{
	const struct kvl_op set = whole(self, KVL_OP_SET, 0);

	CHECK_OK(kvl_submit(self->node, &set, 1, NULL));
	ask_for_stop(self);
	CHECK_OK(kvl_submit(self->node, &set, 1, NULL));
	CHECK_OK(kvl_barrier(self->node));
}

TEST_ON(ON_HOST, checkpoints_go_on_while_an_observer_that_once_wrote_is_stopped)
{
	make_scratch();

	struct job *job = start_with_observer("log=debug peer_timeout=0", save_and_restore,
					      write_before_and_after_a_stop, NULL);

	job_await_log(job, "gave back its idle lease");
	checkpoint_while_stopped(job);
}

enum { SAVES = 12 };

static kvl_key *declare_tally(struct process *self)
{
	return declare(self->node, KVL_KEY(.name = "tally", .count = FLOATS, .mode = KVL_MODE_ASYNC,
					   .update = KVL_UPDATE_ADD));
}

static void write_and_declare(struct process *self)
{
	kvl_key *tally = declare_tally(self);
	float *ones = alloc_floats(self->node, FLOATS, 1);

	while (!job_count(self->job, "saved")) {
		CHECK_OK(kvl_push(tally, ones, BYTES, NULL));
		CHECK_OK(kvl_undeclare(declare(self->node, INT_KEY("brief", STRIPED_BYTES))));
		job_post(self->job, "writes");
	}
}

static void save_beside_a_writer(struct process *self)
{
	kvl_key *tally = declare_tally(self);
	float *value = alloc_floats(self->node, FLOATS, 0);

	for (int save = 0; save < SAVES; save++) {
		job_await(self->job, "writes", job_count(self->job, "writes") + 1);
		CHECK_OK(kvl_save(self->node, in_scratch(formatted("run%d", save)), NULL, 0));
	}
	job_post(self->job, "saved");
	declare(self->node, INT_KEY("brief", STRIPED_BYTES));
	CHECK_OK(kvl_barrier(self->node)); /* the observer has left */
	for (int save = 0; save < SAVES; save++) {
		CHECK_OK(kvl_restore(self->node, in_scratch(formatted("run%d", save)), NULL, NULL));
		CHECK_OK(kvl_pull(tally, value, BYTES, NULL));
		CHECK_FLOATS(value, FLOATS, value[0]);
		CHECK(value[0] > (float)save);
	}
}

TEST_ON(ON_HOST, a_save_has_each_write_and_each_key_of_an_observer_whole_or_not_at_all)
{
	make_scratch();
	job_finish(start_with_observer("lanes=2 log=error", save_beside_a_writer, write_and_declare,
				       NULL));
}
