/* Workers that provably wait for each other get an error, and no others do. */
#include <pthread.h>
#include <unistd.h>

#include "store.h"

/* Longer than it takes to prove a deadlock. */
enum { LONG_WAIT_US = 900000 };

static void run_to_deadlock(int workers, process_function *body)
{
	make_scratch();
	run_job(JOB(.workers = workers, .servers = 2, .body = body, .end_status = -EDEADLK));
}

/* ThreadSanitizer has a thread of its own. */
static void run_in_one_thread(struct process *self)
{
#ifdef __SANITIZE_THREAD__
	CHECK_OK(kvl_set_sole_caller(self->node, 1));
#else
	(void)self;
#endif
}

static int push_ones(struct process *self, kvl_key *key)
{
	return kvl_push(key, alloc_ints(self->node, STRIPED_BYTES, 1), STRIPED_BYTES, NULL);
}

static void *idle(void *job)
{
	job_await(job, "done", 1);
	return NULL;
}

static void save_against(struct process *self, kvl_key *key, const char *wait)
{
	pthread_t thread;
	int status;

	CHECK_OK(pthread_create(&thread, NULL, idle, self->job)); /* it can't help */
	CHECK_OK(push_ones(self, key));
	if (self->rank == 1)
		status = kvl_save(self->node, in_scratch("run"), NULL, 0);
	else
		while (!(status = push_ones(self, key)))
			continue;
	CHECK_FAILS(status, -EDEADLK, "deadlock: worker 0's push of key \"w\" waits for worker 1");
	CHECK_CONTAINS(kvl_error(), wait);
	CHECK_CONTAINS(kvl_error(), "is in kvl_save");
	job_post(self->job, "done");
	CHECK_OK(pthread_join(thread, NULL));
}

static void save_against_a_round(struct process *self)
{
	save_against(self, declare(self->node, INT_KEY("w", STRIPED_BYTES)), "in round 2");
}

TEST(a_save_against_an_open_round_is_a_deadlock)
{
	run_to_deadlock(2, save_against_a_round);
}

static void save_against_a_bound(struct process *self)
{
	save_against(self,
		     declare(self->node, INT_KEY("w", STRIPED_BYTES, .mode = KVL_MODE_ASYNC,
						 .update = KVL_UPDATE_ADD, .staleness = 3)),
		     "(staleness)");
}

TEST_ON(ON_HOST, a_save_against_a_staleness_bound_is_a_deadlock)
{
	run_to_deadlock(2, save_against_a_bound);
}

/* The third worker is busy throughout, and could release neither. */
static void push_in_two_orders(struct process *self)
{
	kvl_key *keys[] = {declare(self->node, INT_KEY("a", STRIPED_BYTES)),
			   declare(self->node, INT_KEY("b", STRIPED_BYTES))};

	CHECK_OK(kvl_barrier(self->node));
	run_in_one_thread(self);
	if (self->rank == 2) {
		job_await(self->job, "told", 2);
		CHECK_EQ(kvl_barrier(self->node), -EDEADLK);
		return;
	}
	CHECK_FAILS(push_ones(self, keys[self->rank]), -EDEADLK,
		    "worker 0 waits in a push of key \"a\"; worker 1 waits in a push of key \"b\"");
	job_post(self->job, "told");
}

TEST_ON(ON_HOST, blocking_pushes_in_two_orders_are_a_deadlock)
{
	run_to_deadlock(3, push_in_two_orders);
}

static void barrier_against_a_round(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("w", STRIPED_BYTES));

	CHECK_OK(kvl_barrier(self->node));
	run_in_one_thread(self);
	if (self->rank == 0) /* or it and the first of the others would be proof enough */
		usleep(LONG_WAIT_US);
	CHECK_FAILS(self->rank ? kvl_barrier(self->node) : push_ones(self, key), -EDEADLK,
		    "worker 0 waits in a push of key \"w\"; workers 1");
	CHECK_CONTAINS(kvl_error(), "wait in a barrier");
}

TEST_ON(ON_HOST, a_barrier_against_an_open_round_is_a_deadlock)
{
	run_to_deadlock(3, barrier_against_a_round);
}

static void meet_in_two_barriers(struct process *self)
{
	run_in_one_thread(self);
	CHECK_FAILS(kvl_barrier_among(self->node, self->rank ? KVL_WORKERS : EVERY_ROLE), -EDEADLK,
		    "the same barriers");
}

TEST_ON(ON_HOST, barriers_of_two_sets_of_roles_are_a_deadlock)
{
	run_to_deadlock(2, meet_in_two_barriers);
}

static void await_a_chief_that_leaves(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("w", 4, .flags = KVL_KEY_NEEDS_INIT));
	int32_t value;

	run_in_one_thread(self);
	if (self->rank)
		CHECK_FAILS(kvl_pull(key, &value, 4, NULL), -EDEADLK, "for its first set");
}

TEST_ON(ON_HOST, a_first_value_that_nobody_is_left_to_set_is_a_deadlock)
{
	run_to_deadlock(3, await_a_chief_that_leaves);
}

static void *push_later(void *key)
{
	const int32_t one = 1;

	usleep(LONG_WAIT_US);
	CHECK_OK(kvl_push(key, &one, sizeof(one), NULL));
	return NULL;
}

static void wait_for_what_will_come(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("w", 4));
	kvl_key *unset = declare(self->node, INT_KEY("unset", 4, .flags = KVL_KEY_NEEDS_INIT));
	int32_t one = 1;
	pthread_t thread;

	/* A barrier against a round, which another thread fills. */
	if (self->rank)
		CHECK_OK(pthread_create(&thread, NULL, push_later, key));
	else
		CHECK_OK(kvl_push(key, &one, sizeof(one), NULL));
	CHECK_OK(kvl_barrier(self->node));
	if (self->rank)
		CHECK_OK(pthread_join(thread, NULL));

	/* A pull and a save that wait for a worker which is only slow. */
	if (self->rank == 2) {
		usleep(LONG_WAIT_US);
		CHECK_OK(kvl_set(unset, &one, sizeof(one), NULL));
	} else if (self->rank == 1) {
		CHECK_OK(kvl_pull(unset, &one, sizeof(one), NULL));
	}
	CHECK_OK(kvl_save(self->node, in_scratch("run"), NULL, 0));
}

TEST_ON(ON_HOST, a_wait_that_a_thread_or_a_slow_worker_can_end_is_no_deadlock)
{
	make_scratch();
	run_job(JOB(.workers = 3, .servers = 2, .body = wait_for_what_will_come));
}
