/* Replies that come late or never, and those that on_done announces. */
#include "store.h"

#include <stdatomic.h>
#include <stdio.h>

#define TO_WORKER(number, ...) KVL_ENVELOPE(.roles = KVL_WORKERS, .rank = (number), __VA_ARGS__)

struct kvl_message *_Atomic held[HELD];

static void hold(void *context, struct kvl_message *request)
{
	struct process *self = context;

	held[request->tag] = request;
	job_post(self->job, "held");
}

static void acknowledge(void *context, struct kvl_message *request)
{
	struct process *self = context;

	CHECK_OK(kvl_reply(self->node, request, &(struct kvl_part){&request->tag, sizeof(uint64_t)},
			   1));
}

static void count_reply(void *context, const struct kvl_message *reply)
{
	CHECK_EQ(reply->part_count, 1);
	CHECK_EQ(*(const uint64_t *)reply->parts[0].data, reply->tag);
	++*(int *)context;
}

static void reply_in_reverse(struct process *self)
{
	CHECK_OK(kvl_on_message(self->node, hold, self));
	for (int i = HELD; i-- > 0;) {
		job_await(self->job, "wanted", HELD - i);
		CHECK_EQ(kvl_reply(self->node, held[i], NULL, 1), -EINVAL);
		acknowledge(self, held[i]);
	}
}

static void take_replies_in_reverse(struct process *self)
{
	kvl_request requests[HELD];
	int replies[HELD] = {0};

	for (int i = 0; i < HELD; i++)
		CHECK_OK(kvl_send(
			self->node,
			TO_SERVER(.tag = i, .on_reply = count_reply, .context = &replies[i]),
			&requests[i]));
	job_await(self->job, "held", HELD);
	for (int i = HELD; i-- > 0;) {
		CHECK_EQ(kvl_wait(self->node, requests[i], 0), -EAGAIN);
		job_post(self->job, "wanted");
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
		CHECK_EQ(replies[i], 1);
		CHECK_EQ(kvl_wait(self->node, requests[i], 0), -EINVAL);
	}
}

TEST(replies_may_come_later_from_another_thread_and_in_any_order)
{
	job_finish(
		start_with_servers(JOB(.workers = 1, .servers = 1, .body = take_replies_in_reverse),
				   PROCESS(.body = reply_in_reverse)));
}

static void set_the_handler_late(struct process *self)
{
	job_await(self->job, "waiting", 1);
	if (self->rank == 0)
		CHECK_OK(kvl_on_message(self->node, acknowledge, self));
}

static void send_before_there_are_handlers(struct process *self)
{
	kvl_request handled, refused;
	int replies = 0;

	CHECK_OK(kvl_send(self->node, TO_SERVER(.on_reply = count_reply, .context = &replies),
			  &handled));
	CHECK_OK(kvl_send(self->node, TO_SERVER(.rank = 1), &refused));
	CHECK_EQ(kvl_wait(self->node, handled, 30), -EAGAIN);
	CHECK_EQ(kvl_wait(self->node, refused, 0), -EAGAIN);
	job_post(self->job, "waiting");
	CHECK_OK(kvl_wait(self->node, handled, -1));
	CHECK_EQ(replies, 1);
	CHECK_FAILS(kvl_wait(self->node, refused, -1), -ENOSYS, "server 1");
	CHECK_FAILS(kvl_send(self->node, TO_SERVER(.rank = KVL_EVERY_RANK), NULL), -ENOSYS,
		    "server 1");
	CHECK_FAILS(kvl_send(self->node, KVL_ENVELOPE(.roles = KVL_SCHEDULER), NULL), -ENOSYS,
		    "scheduler");
}

TEST_ON(ON_HOST, a_request_waits_for_a_handler_until_its_node_serves_without_one)
{
	job_finish(start_with_servers(
		JOB(.workers = 1, .servers = 2, .body = send_before_there_are_handlers),
		PROCESS(.body = set_the_handler_late)));
}

static void send_to_a_leaver(struct process *self)
{
	int replies = 0;

	if (is_node(self, KVL_ROLE_WORKER, 1)) {
		CHECK_OK(kvl_on_message(self->node, hold, self));
		job_await(self->job, "held", 3);
		return;
	}
	CHECK_OK(kvl_on_message(self->node, acknowledge, self));
	CHECK_FAILS(kvl_send(self->node, TO_WORKER(1, .tag = self->plan.role % HELD), NULL),
		    -ENOTCONN, "worker 1");
	CHECK_FAILS(kvl_send(self->node, TO_WORKER(1), NULL), -ENOTCONN, "worker 1");
	CHECK_OK(kvl_send(self->node,
			  TO_WORKER(KVL_EVERY_RANK, .on_reply = count_reply, .context = &replies),
			  NULL));
	CHECK_EQ(replies, 1);
	CHECK_OK(kvl_barrier_among(self->node, EVERY_ROLE));
}

TEST(a_worker_that_leaves_fails_its_requests_and_drops_out_of_groups)
{
	run_on_every_node(JOB(.workers = 2, .servers = 1, .body = send_to_a_leaver));
}

void hold_for_ever(struct process *self)
{
	CHECK_OK(kvl_on_message(self->node, hold, self));
}

static void wait_for_a_doomed_server(struct process *self)
{
	static char data[MiB];
	kvl_request request;

	CHECK_OK(kvl_send(self->node, TO_SERVER(.tag = 0), &request));
	CHECK_FAILS(kvl_send(self->node,
			     TO_SERVER(.tag = 1, .parts = &(struct kvl_part){data, sizeof(data)},
				       .part_count = 1),
			     NULL),
		    -ECONNRESET, "server 0");
	CHECK_FAILS(kvl_wait(self->node, request, -1), -ECONNRESET, "server 0");
	CHECK_FAILS(kvl_send(self->node, TO_WORKER(0), NULL), -ECONNRESET, "server 0");
}

TEST(a_death_fails_the_requests_that_wait_for_replies)
{
	struct job *job =
		start_with_servers(JOB(.workers = 1, .servers = 1, .body = wait_for_a_doomed_server,
				       .end_status = -ECONNRESET),
				   PROCESS(.body = hold_for_ever));

	job_await(job, "held", 2);
	process_kill(job_process(job, KVL_ROLE_SERVER, 0));
	job_finish(job);
}

static void close_before_the_reply(struct process *self)
{
	kvl_request request;

	CHECK_OK(kvl_send(self->node, TO_SERVER(.tag = 0), &request));
	job_await(self->job, "held", 1);
	CHECK_FAILS(kvl_close(self->node), -EBUSY, "pending");
	self->node = NULL;
}

TEST_ON(ON_HOST, a_close_with_a_request_unanswered_fails_the_job)
{
	job_finish(
		start_with_servers(JOB(.workers = 1, .servers = 1, .body = close_before_the_reply,
				       .end_status = -ECONNRESET),
				   PROCESS(.body = hold_for_ever)));
}

static _Atomic kvl_request forwarded;

static void forward(void *context, struct kvl_message *request)
{
	struct process *self = context;
	kvl_request onward;

	if (request->tag == 0) {
		CHECK_EQ(kvl_send(self->node, TO_WORKER(0, .tag = 1), NULL), -EDEADLK);
		CHECK_OK(kvl_send(self->node, TO_WORKER(0, .tag = 1), &onward));
		CHECK_EQ(kvl_wait(self->node, onward, -1), -EDEADLK);
		forwarded = onward;
	}
	acknowledge(self, request);
}

static void send_from_a_reply(void *context, const struct kvl_message *reply)
{
	struct process *self = context;

	CHECK_EQ(kvl_send(self->node, TO_WORKER(0, .tag = reply->tag), NULL), -EDEADLK);
	job_post(self->job, "refused");
}

static void send_from_the_message_thread(struct process *self)
{
	CHECK_OK(kvl_on_message(self->node, forward, self));
	CHECK_OK(kvl_send(self->node, TO_WORKER(0, .on_reply = send_from_a_reply, .context = self),
			  NULL));
	CHECK_EQ(job_count(self->job, "refused"), 1);
	CHECK_OK(kvl_wait(self->node, forwarded, -1));
}

TEST_ON(ON_HOST, the_message_thread_may_send_but_not_wait)
{
	run_job(JOB(.workers = 1, .servers = 1, .body = send_from_the_message_thread));
}

static void block_until_pushed(void *context, struct kvl_message *request)
{
	struct process *self = context;

	job_post(self->job, "handling");
	job_await(self->job, "pushed", 1);
	acknowledge(self, request);
}

static void handle_by_blocking(struct process *self)
{
	CHECK_OK(kvl_on_message(self->node, block_until_pushed, self));
}

static void push_past_a_handler(struct process *self)
{
	int32_t value = 7, sum;
	kvl_request request;

	CHECK_OK(kvl_send(self->node, TO_SERVER(.tag = 0), &request));
	job_await(self->job, "handling", 1);
	CHECK_OK(kvl_pushpull(declare(self->node, INT_KEY("k", 4)), &value, &sum, 4, NULL));
	CHECK_EQ(sum, value);
	job_post(self->job, "pushed");
	CHECK_OK(kvl_wait(self->node, request, -1));
}

TEST_ON(ON_HOST, a_handler_that_blocks_holds_up_no_push)
{
	job_finish(start_with_servers(JOB(.workers = 1, .servers = 1, .body = push_past_a_handler),
				      PROCESS(.body = handle_by_blocking)));
}

struct outcome {
	struct job *job;
	int replies, status;
	char error[256];
};

static void note_reply(void *context, const struct kvl_message *reply)
{
	count_reply(&((struct outcome *)context)->replies, reply);
}

static void note_outcome(void *context, int status)
{
	struct outcome *outcome = context;

	outcome->status = status;
	snprintf(outcome->error, sizeof(outcome->error), "%s", status ? kvl_error() : "");
	job_post(outcome->job, "done");
}

#define ANNOUNCED(outcome) .on_reply = note_reply, .on_done = note_outcome, .context = (outcome)

static void acknowledge_all(struct process *self)
{
	CHECK_OK(kvl_on_message(self->node, acknowledge, self));
}

static void send_with_on_done(struct process *self)
{
	struct outcome answered = {.job = self->job}, refused = {.job = self->job};
	kvl_request request;

	CHECK_FAILS(kvl_send(self->node, TO_SERVER(ANNOUNCED(&refused)), &request), -EINVAL,
		    "on_done");
	CHECK_FAILS(kvl_send(self->node, TO_SERVER(.rank = 2, ANNOUNCED(&refused)), NULL), -EINVAL,
		    "no server 2");
	CHECK_OK(kvl_send(self->node, TO_SERVER(.rank = KVL_EVERY_RANK, ANNOUNCED(&answered)),
			  NULL));
	job_await(self->job, "done", 1);
	CHECK_EQ(answered.replies, 2);
	CHECK_OK(answered.status);
	CHECK_OK(kvl_send(self->node, KVL_ENVELOPE(.roles = KVL_SCHEDULER, ANNOUNCED(&refused)),
			  NULL));
	job_await(self->job, "done", 2);
	CHECK_EQ(refused.status, -ENOSYS);
	CHECK_CONTAINS(refused.error, "scheduler");
}

TEST_ON(ON_HOST, on_done_runs_once_with_the_result_of_a_send_that_started)
{
	struct job *job =
		start_with_servers(JOB(.workers = 1, .servers = 2, .body = send_with_on_done),
				   PROCESS(.body = acknowledge_all));

	job_finish(job);
	CHECK_EQ(job_count(job, "done"), 2);
}

static void close_before_on_done(struct process *self)
{
	struct outcome outcome = {.job = self->job};

	CHECK_OK(kvl_send(self->node, TO_SERVER(ANNOUNCED(&outcome)), NULL));
	job_await(self->job, "logged", 1);
	CHECK_FAILS(kvl_close(self->node), -EBUSY, "pending");
	self->node = NULL;
	CHECK_EQ(job_count(self->job, "done"), 1);
	CHECK_EQ(outcome.status, -ECANCELED);
}

TEST_ON(ON_HOST, a_send_with_on_done_reports_its_stall_and_ends_by_the_close)
{
	struct job *job =
		start_with_servers(JOB(.workers = 1, .servers = 1, .options = "stall_warning=0.05",
				       .body = close_before_on_done, .end_status = -ECONNRESET),
				   PROCESS(.body = hold_for_ever));

	process_await_log(job_process(job, KVL_ROLE_WORKER, 0), "to reply to a message");
	job_post(job, "logged");
	job_finish(job);
}
