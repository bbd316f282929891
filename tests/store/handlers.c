/* Handlers that block while a checkpoint begins. */
#include "store.h"

#include <pthread.h>
#include <unistd.h>

static struct process *me;
static kvl_key *sum, *bounded, *plain;
static const float one = 1;

enum task { DECLARE, ROUND, SLOW_ROUND, BOUNDED_PUSH, PULL_BEHIND_A_SET, BARRIER };

/* An op on a key that is idle stays pending, with no answer, only if it is held back. */
static void *await_pause(void *node)
{
	kvl_request request;

	do
		CHECK_OK(kvl_set(plain, &one, sizeof(one), &request));
	while (kvl_wait(node, request, 500) == 0);
	job_post(me->job, "paused");
	CHECK_OK(kvl_wait(node, request, -1));
	return NULL;
}

static void handle(void *node, struct kvl_message *request)
{
	kvl_key *key;
	float value;

	job_post(me->job, "handling");
	if (request->tag == SLOW_ROUND)
		usleep(300 * 1000); /* so that a probe for deadlocks comes first */
	if (request->tag == DECLARE) {
		for (int i = 0; i < 2; i++) {
			CHECK_OK(kvl_declare(node, KVL_KEY(.name = "new", .count = 1), &key));
			CHECK_OK(i % 2 ? kvl_drop(node, "new") : 0);
			CHECK_OK(kvl_undeclare(key));
		}
	} else if (request->tag == PULL_BEHIND_A_SET) {
		CHECK_OK(kvl_pull(plain, &value, sizeof(value), NULL));
		CHECK_EQ(value, 1);
	} else if (request->tag == BOUNDED_PUSH) {
		CHECK_OK(kvl_push(bounded, &one, sizeof(one), NULL));
	} else if (request->tag == BARRIER) {
		CHECK_FAILS(kvl_barrier(node), -EDEADLK, "kvl_save or kvl_restore");
	} else if (kvl_pushpull(sum, &one, &value, sizeof(one), NULL)) {
		CHECK_EQ(me->job->plan.end_status, -EDEADLK);
		return;
	} else {
		CHECK_EQ(value, 2);
	}
	CHECK_OK(kvl_reply(node, request, NULL, 0));
}

static void prepare(struct process *self)
{
	me = self;
	CHECK_OK(kvl_declare(self->node, KVL_KEY(.name = "sum", .count = 1), &sum));
	CHECK_OK(kvl_declare(self->node, KVL_KEY(.name = "plain", .count = 1), &plain));
	CHECK_OK(kvl_declare(
		self->node,
		KVL_KEY(.name = "bounded", .count = 1, .mode = KVL_MODE_ASYNC, .staleness = 1),
		&bounded));
	CHECK_OK(kvl_on_message(self->node, handle, self->node));
	CHECK_OK(kvl_barrier(self->node));
}

static void ask(int rank, enum task task, kvl_request *request)
{
	CHECK_OK(kvl_send(me->node, KVL_ENVELOPE(.roles = KVL_WORKERS, .rank = rank, .tag = task),
			  request));
}

static void save(void)
{
	CHECK_OK(kvl_save(me->node, in_scratch("run"), NULL, 0));
}

static void need_answers_before_saving(struct process *self)
{
	kvl_request request;
	pthread_t thread;

	prepare(self);
	if (self->rank == 0) {
		CHECK_OK(pthread_create(&thread, NULL, await_pause, self->node));
		save();
		CHECK_OK(pthread_join(thread, NULL));
		return;
	}
	job_await(self->job, "paused", 1);
	ask(0, PULL_BEHIND_A_SET, NULL);
	ask(0, DECLARE, NULL);
	ask(0, BOUNDED_PUSH, NULL);
	ask(0, BARRIER, NULL);
	ask(0, SLOW_ROUND, &request);
	CHECK_OK(kvl_push(sum, &one, sizeof(one), NULL));
	CHECK_OK(kvl_wait(self->node, request, -1));
	save();
}

TEST_ON(ON_HOST, a_handler_declares_and_pushes_while_its_worker_waits_in_a_save)
{
	make_scratch();
	for (int servers = 0; servers <= 1; servers++)
		run_job(JOB(.workers = 2, .servers = servers, .body = need_answers_before_saving));
}

static void save_while_handlers_meet(struct process *self)
{
	enum { SENDS = 12 };
	static const enum task tasks[] = {ROUND, BOUNDED_PUSH, DECLARE};
	kvl_request requests[SENDS];

	prepare(self);
	for (int turn = 0; turn < 6; turn++) {
		enum task task = tasks[turn % 3];

		for (int i = 0; i < SENDS && self->rank == 0; i++)
			ask(task == DECLARE ? 0 : KVL_EVERY_RANK, task, &requests[i]);
		save();
		for (int i = 0; i < SENDS && self->rank == 0; i++)
			CHECK_OK(kvl_wait(self->node, requests[i], -1));
		CHECK_OK(kvl_barrier(self->node));
	}
}

TEST_ON(ON_HOST, a_save_falls_between_the_rounds_and_declarations_of_handlers)
{
	make_scratch();
	for (int servers = 0; servers <= 1; servers++)
		run_job(JOB(.workers = 2, .servers = servers, .body = save_while_handlers_meet));
}

/* The round may begin before or after the workers have met, but before worker 0 can save. */
static void save_without_joining_the_round(struct process *self)
{
	kvl_request request;

	prepare(self);
	if (self->rank == 1) {
		ask(0, SLOW_ROUND, &request);
		job_await(self->job, "handling", 1);
	}
	CHECK_FAILS(kvl_save(self->node, in_scratch("run"), NULL, 0), -EDEADLK, "\"sum\"");
}

TEST_ON(ON_HOST, a_handlers_round_that_a_saving_worker_never_joins_is_a_deadlock)
{
	make_scratch();
	run_job(JOB(.workers = 2, .servers = 1, .body = save_without_joining_the_round,
		    .end_status = -EDEADLK));
}
