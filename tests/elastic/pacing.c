/* Latecomers on a key of bounded staleness. */
#include "elastic.h"

enum { STALENESS = 2, BEYOND_THE_BOUND = 10 };

static kvl_key *declare_counter(struct process *self)
{
	kvl_key *key;

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "counter", .count = 1, .dtype = KVL_I32,
				     .mode = KVL_MODE_ASYNC, .update = KVL_UPDATE_ADD,
				     .staleness = STALENESS),
			     &key));
	return key;
}

static void count(struct process *self, int times)
{
	kvl_key *counter = declare_counter(self);
	const int one = 1;

	for (int i = 0; i < times; i++)
		CHECK_OK(kvl_push(counter, &one, 4, NULL));
}

static void count_and_wait(struct process *self)
{
	kvl_key *counter = declare_counter(self);
	const int one = 1;
	int total;

	count(self, 10);
	job_post(self->job, "counted");
	job_await(self->job, "is ahead", 1);
	CHECK_OK(kvl_barrier(self->node)); /* the latecomer holds up none */
	CHECK_OK(kvl_pushpull(counter, &one, &total, 4, NULL));
	CHECK_EQ(total, 13);
}

static void count_as_a_latecomer(struct process *self)
{
	kvl_key *counter = declare_counter(self);
	kvl_request request;
	const int one = 1;
	int total;

	CHECK_EQ(kvl_rank(self->node), 1);
	CHECK_EQ(kvl_num_workers(self->node), 2);
	CHECK_FAILS(kvl_member_rank(self->node), -EPERM, "joined late");
	CHECK_FAILS(kvl_push(declare_words(self, "sync", 4, KVL_MODE_SYNC), &one, 4, NULL), -EPERM,
		    "until its kvl_barrier");
	CHECK_FAILS(kvl_barrier_among(self->node, KVL_WORKERS | KVL_SERVERS), -EPERM,
		    "call kvl_barrier first");
	for (int i = 0; i < 2; i++)
		CHECK_OK(kvl_pushpull(counter, &one, &total, 4, NULL));
	CHECK_EQ(total, 12);
	CHECK_OK(kvl_push(counter, &one, 4, &request));
	reach_lane(self);
	CHECK_EQ(kvl_wait(self->node, request, 0), -EAGAIN);
	job_post(self->job, "is ahead");
	CHECK_OK(kvl_wait(self->node, request, -1));
}

TEST(a_latecomer_uses_async_keys_at_once_level_with_the_slowest)
{
	struct job *job = job_start(JOB(.workers = 1, .servers = 1, .body = count_and_wait,
					.options = "lanes=1 max_workers=2"));

	job_await(job, "counted", 1);
	job_spawn(job, PROCESS(.rank = 1, .options = "-rank", .body = count_as_a_latecomer));
	job_finish(job);
}

static void check_count(struct process *self, int expected)
{
	int total;

	CHECK_OK(kvl_pull(declare_counter(self), &total, 4, NULL));
	CHECK_EQ(total, expected);
}

static void run_with_a_latecomer(void (*body)(struct process *), void *argument)
{
	struct job *job = job_start(JOB(.workers = 1, .servers = 1, .body = body,
					.argument = argument, .options = "lanes=1 max_workers=2"));

	job_await(job, "open", 1);
	job_spawn(job, PROCESS(.rank = 1));
	job_finish(job);
}

/* The latecomer pushes once and waits for the member, who has far to go. */
static void count_unequally(struct process *self)
{
	job_post(self->job, "open");
	if (self->rank == 1) {
		count(self, 1);
		job_post(self->job, "counted");
	} else {
		job_await(self->job, "counted", 1);
		count(self, BEYOND_THE_BOUND);
	}
}

static void meet_in_a_barrier(struct process *self)
{
	count_unequally(self);
	CHECK_OK(kvl_barrier(self->node));
	CHECK_EQ(kvl_num_members(self->node), 2);
	check_count(self, 1 + BEYOND_THE_BOUND);
}

TEST(a_latecomer_in_its_first_barrier_holds_no_member_back)
{
	run_with_a_latecomer(meet_in_a_barrier, NULL);
}

static void meet_in_a_save(struct process *self)
{
	count_unequally(self);
	CHECK_OK(kvl_save(self->node, self->argument, NULL, 0));
	check_count(self, 1 + BEYOND_THE_BOUND);
}

TEST_ON(ON_SHM, a_latecomer_in_a_save_holds_no_member_back)
{
	char folder[] = "/tmp/kvlane-elastic-XXXXXX";

	CHECK(mkdtemp(folder));
	run_with_a_latecomer(meet_in_a_save, folder);
	shell(formatted("rm -r %s", folder));
}

/* Had the old member got to the next barrier alone, the new one could never make its own pushes. */
static void count_equally_as_members(struct process *self)
{
	kvl_request request;
	const int one = 1;

	if (self->rank == 0)
		count(self, BEYOND_THE_BOUND);
	job_post(self->job, "open");
	do
		CHECK_OK(kvl_barrier(self->node));
	while (kvl_num_members(self->node) < 2);
	if (self->rank == 0) {
		count(self, STALENESS);
		CHECK_OK(kvl_push(declare_counter(self), &one, 4, &request));
		reach_lane(self);
		CHECK_EQ(kvl_wait(self->node, request, 0), -EAGAIN);
		job_post(self->job, "is ahead");
		CHECK_OK(kvl_wait(self->node, request, -1));
		count(self, BEYOND_THE_BOUND - STALENESS - 1);
	} else {
		job_await(self->job, "is ahead", 1);
		count(self, BEYOND_THE_BOUND);
	}
	CHECK_OK(kvl_barrier(self->node));
	check_count(self, 3 * BEYOND_THE_BOUND);
}

TEST(a_new_member_starts_level_at_its_barrier)
{
	run_with_a_latecomer(count_equally_as_members, NULL);
}
