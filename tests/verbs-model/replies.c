/* A reply goes straight behind the last WRITE, whose acknowledgement may be late or lost. */
#include <ftw.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gauges.h"

#define VALUE_BYTES (128 * KiB)

static void enter_own_machine(struct process *self)
{
	verbs_model_enter(1 + (unsigned)self->rank);
}

static struct job *start_job(int workers, process_function *body, const void *argument)
{
	struct job *job = job_create(JOB(.workers = workers, .servers = 1, .options = "lanes=1",
					 .body = body, .argument = argument, .hang_seconds = 60));

	job_spawn_services(job);
	for (int rank = 0; rank < workers; rank++)
		job_spawn(job, PROCESS(.rank = rank, .before_open = enter_own_machine));
	return job;
}

static void lose_acks(void)
{
	verbs_model_withhold(0, ALL_MACHINES);
}

static void deliver_acks(void)
{
	verbs_model_withhold(0, 0);
	verbs_model_drain();
}

/* ---- Round trips ---------------------------------------------------------------------------- */

/* The least of some tries: a lane that stalls may first hear of a drain, though it needn't. */
static void check_round_trips(struct process *self, uint32_t mode, enum memory memory,
			      uint64_t round_trips)
{
	const struct machine_gauges *own = verbs_model_gauges(1);
	kvl_key *key = declare(self->node, INT_KEY(formatted("value %u %d", mode, memory),
						   VALUE_BYTES, .mode = mode));
	struct buffer buffer = buffer_open(self->node, memory, VALUE_BYTES);
	uint64_t crossings = UINT64_MAX;

	fill_ints(buffer.data, VALUE_BYTES, 0);
	for (int tries = 0; tries < 200 && crossings > 2 * round_trips; tries++) {
		uint64_t before = own->crossings;

		lose_acks(); /* or one that happened to be quick would count */
		CHECK_OK(kvl_pushpull(key, buffer.data, buffer.data, VALUE_BYTES, NULL));
		crossings = min_u64(crossings, own->crossings - before);
		deliver_acks();
	}
	note("%s, in %s memory: %g round trips", mode == KVL_MODE_SYNC ? "sync" : "async",
	     memory == PLAIN ? "ordinary" : "registered", (double)crossings / 2);
	CHECK_BETWEEN(crossings, 1, 2 * round_trips);
	buffer_close(&buffer);
}

static void count_round_trips(struct process *self)
{
	check_round_trips(self, KVL_MODE_SYNC, ALLOCATED, 2);
	check_round_trips(self, KVL_MODE_ASYNC, ALLOCATED, 2);
	check_round_trips(self, KVL_MODE_SYNC, PLAIN, 3);
}

TEST_ON(ON_RDMA, a_large_pushpull_takes_two_round_trips_and_one_more_by_a_bounce_buffer)
{
	struct machine_plan *machines = verbs_model_start_plain()->machines;

	machines[0].read_depth = machines[1].read_depth =
		16; /* or READs would wait for each other */
	job_finish(start_job(1, count_round_trips, NULL));
}

/* ---- While the acknowledgement is missing --------------------------------------------------- */

/* Its buffer is gone when it returns. */
static void pushpull_and_unmap(struct process *self, kvl_key *key, int32_t input, int32_t result)
{
	int32_t *buffer =
		mmap(NULL, VALUE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(buffer != MAP_FAILED);
	CHECK_OK(kvl_register(self->node, buffer, VALUE_BYTES, 0));
	fill_ints(buffer, VALUE_BYTES, input);
	CHECK_OK(kvl_pushpull(key, buffer, buffer, VALUE_BYTES, NULL));
	CHECK_INTS(buffer, VALUE_BYTES, result);
	CHECK_OK(kvl_unregister(self->node, buffer));
	CHECK_OK(munmap(buffer, VALUE_BYTES));
}

/* Inline, so it needs no transfer. */
static int32_t pull_first(struct process *self, kvl_key *key)
{
	int32_t first = -1;

	run_op(self->node,
	       KVL_OP(.kind = KVL_OP_PULL, .key = key, .dst = &first, .bytes = sizeof(first)));
	return first;
}

static void write_again(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("value", VALUE_BYTES));
	kvl_key *other = declare(self->node, INT_KEY("other", 4));
	const int32_t small = 9;
	const struct kvl_op push = KVL_OP(.key = key, .src = &small, .bytes = sizeof(small));
	kvl_request request;

	lose_acks();
	pushpull_and_unmap(self, key, 5, 5);
	CHECK_EQ(pull_first(self, key), 5); /* reading needn't wait */

	/* Both are inline, and the lane takes them in this order. */
	CHECK_OK(kvl_submit(self->node, &push, 1, &request));
	CHECK_OK(kvl_push(other, &small, sizeof(small), NULL));
	CHECK_EQ(kvl_wait(self->node, request, 0), -EAGAIN);
	deliver_acks();
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_EQ(pull_first(self, key), 9);
}

TEST_ON(ON_RDMA, a_worker_may_free_its_buffer_at_the_reply_but_the_value_changes_only_at_the_ack)
{
	job_finish(start_job(1, write_again, NULL));
}

static void leave_early(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("value", VALUE_BYTES, .flags = KVL_KEY_UNEVEN));

	pushpull_and_unmap(self, key, 5, 10);
	if (self->rank == 1)
		pushpull_and_unmap(self, key, 7, 7);
}

TEST_ON(ON_RDMA, a_worker_that_closes_with_its_ack_lost_holds_up_no_later_round)
{
	verbs_model_withhold(0, 1U << 1);
	job_finish(start_job(2, leave_early, NULL));
}

static void run_with_late_acks(process_function *body, const void *argument)
{
	struct job *job = start_job(1, body, argument);

	job_await(job, "replied", 1);
	usleep(100000); /* a server that didn't wait would be done by now */
	job_post(job, "acknowledged");
	deliver_acks();
	job_finish(job);
}

static void drop_key(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("value", VALUE_BYTES));

	lose_acks();
	pushpull_and_unmap(self, key, 5, 5);
	job_post(self->job, "replied");
	CHECK_OK(kvl_undeclare(key));
	pushpull_and_unmap(self, declare(self->node, INT_KEY("next", VALUE_BYTES)), 6, 6);
}

TEST_ON(ON_RDMA, a_value_is_freed_only_at_the_ack)
{
	run_with_late_acks(drop_key, NULL);
}

static void restore_key(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("value", VALUE_BYTES));

	CHECK_OK(kvl_save(self->node, self->argument, NULL, 0));
	lose_acks();
	pushpull_and_unmap(self, key, 5, 5);
	job_post(self->job, "replied");
	CHECK_OK(kvl_restore(self->node, self->argument, NULL, NULL));
	CHECK(job_count(self->job, "acknowledged"));
	CHECK_EQ(pull_first(self, key), 0);
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk)
{
	(void)info, (void)type, (void)walk;
	return remove(path);
}

TEST_ON(ON_RDMA, a_value_is_restored_only_at_the_ack)
{
	char folder[] = "/tmp/kvlane-test.XXXXXX";

	CHECK(mkdtemp(folder));
	run_with_late_acks(restore_key, folder);
	CHECK_OK(nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS));
}
