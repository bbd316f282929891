/* What calls say once the job has failed. */
#include "support.h"

enum call { NO_CALL, BARRIER, PULL, WAIT, EVENT, TIMED_POLL };

static void close_after_one_call(struct process *self)
{
	enum call call = *(const enum call *)self->argument;
	kvl_key *key = declare(self->node, INT_KEY("unfinished", 4));
	int32_t *value = alloc_ints(self->node, 4, 1);
	struct kvl_event event;
	kvl_request request = 0;
	kvl_queue *queue;

	CHECK_OK(kvl_queue_open(self->node, &queue));
	if (call == WAIT)
		CHECK_OK(kvl_push(key, value, 4, &request));
	if (call == EVENT)
		CHECK_OK(kvl_queue_submit(queue, &KVL_OP(.key = key, .src = value, .bytes = 4), 1));
	job_post(self->job, "ready");
	job_await(self->job, "failed", 1);

	if (call == BARRIER)
		CHECK_FAILS(kvl_barrier(self->node), -ECONNRESET, "out of data");
	if (call == PULL)
		CHECK_FAILS(kvl_pull(key, value, 4, NULL), -ECONNRESET, "out of data");
	if (call == WAIT)
		CHECK_FAILS(kvl_wait(self->node, request, -1), -ECONNRESET, "out of data");
	if (call == EVENT) {
		CHECK_EQ(kvl_queue_poll(queue, &event, 1, -1), 1);
		CHECK_EQ(event.status, -ECONNRESET);
	}
	if (call == TIMED_POLL)
		CHECK_FAILS(kvl_queue_poll(queue, &event, 1, 100000), -ECONNRESET, "out of data");
}

static void abort_when_ready(struct process *self)
{
	job_await(self->job, "ready", 1);
	CHECK_OK(kvl_abort(self->node, "out of data"));
}

static void fail_before(enum call call, int close_status)
{
	struct job *job = job_create(
		JOB(.workers = 2, .servers = 1, .argument = &call, .end_status = -ECONNRESET));

	job_spawn_services(job);
	job_spawn(job, PROCESS(.rank = 0, .body = abort_when_ready));

	struct process *survivor = job_spawn(
		job, PROCESS(.rank = 1, .body = close_after_one_call, .end_status = close_status));

	process_await_log(survivor, "out of data");
	job_post(job, "failed");
	job_finish(job);
}

TEST(close_returns_a_failure_that_no_call_has)
{
	fail_before(NO_CALL, -ECONNRESET);
}

TEST(close_does_not_repeat_a_failure)
{
	for (enum call call = BARRIER; call <= EVENT; call++)
		fail_before(call, 0);
}

TEST(a_timed_poll_of_an_empty_queue_returns_the_failure)
{
	fail_before(TIMED_POLL, 0);
}
