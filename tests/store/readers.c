/* SPDX-License-Identifier: Apache-2.0 */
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
