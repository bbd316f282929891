/* Requests, batches and completion queues. */
#include <poll.h>

#include "support.h"

static void wait_in_every_way(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("awaited", 4));
	int32_t value = 1;
	kvl_request first, second;

	if (self->rank == 1)
		job_await(self->job, "polled", 1);
	CHECK_OK(kvl_pushpull(key, &value, &value, sizeof(value), &first));
	CHECK(first != 0);
	if (self->rank == 0) {
		CHECK_EQ(kvl_wait(self->node, first, 0), -EAGAIN);
		CHECK_EQ(kvl_wait(self->node, first, 20), -EAGAIN);
		job_post(self->job, "polled");
	}

	int status;

	while ((status = kvl_wait(self->node, first, self->rank)) == -EAGAIN)
		continue;
	CHECK_OK(status);
	CHECK_EQ(value, 2);

	CHECK_OK(kvl_pull(key, &value, sizeof(value), &second));
	CHECK_FAILS(kvl_wait(self->node, first, -1), -EINVAL, "its result was taken");
	CHECK_EQ(kvl_wait(self->node, 0, -1), -EINVAL);
	CHECK_EQ(kvl_wait(self->node, UINT64_MAX, -1), -EINVAL);
	CHECK_OK(kvl_wait(self->node, second, -1));
}

TEST(a_request_gives_its_result_once_and_is_then_stale)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = wait_in_every_way));
}

static void compute_meanwhile(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("background", STRIPED_BYTES));
	struct buffer buffer = buffer_open(self->node, PLAIN, STRIPED_BYTES);
	kvl_request requests[3];

	fill_ints(buffer.data, STRIPED_BYTES, 1);
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		CHECK_OK(kvl_pushpull(key, buffer.data, buffer.data, STRIPED_BYTES, &requests[i]));
	if (self->rank == 0)
		job_await(self->job, "done", 1);
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
	job_post(self->job, "done");
	CHECK_INTS(buffer.data, STRIPED_BYTES, 8);
	buffer_close(&buffer);
}

TEST(requests_go_on_while_the_caller_is_away)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = compute_meanwhile));
}

enum { PROMPT_ROUNDS = 50 };

/* The last two pushes of worker 0 start only if somebody takes the replies to those before. */
static void wait_promptly_and_then_leave(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("small", 4, .update = KVL_UPDATE_ADD));
	int32_t one = 1, sum = 0;
	kvl_request requests[3];

	for (int round = 0; round < PROMPT_ROUNDS; round++) {
		CHECK_OK(kvl_push(key, &one, sizeof(one), &requests[0]));
		CHECK_OK(kvl_wait(self->node, requests[0], -1));
	}
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		CHECK_OK(kvl_pushpull(key, &one, &sum, sizeof(one), &requests[i]));
	if (self->rank == 0)
		job_await(self->job, "done", 1);
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
	job_post(self->job, "done");
	CHECK_EQ(sum, 2 * (PROMPT_ROUNDS + ARRAY_SIZE(requests)));
}

TEST(small_requests_go_on_too_when_a_caller_that_used_to_wait_at_once_is_away)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = wait_promptly_and_then_leave));
}

static void submit_a_bad_batch(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("batch", 4, .update = KVL_UPDATE_ADD));
	int32_t *one = alloc_ints(self->node, 4, 1);
	int32_t value = -1;
	struct kvl_op ops[] = {
		KVL_OP(.kind = KVL_OP_PUSH, .key = key, .src = one, .bytes = 4),
		KVL_OP(.kind = KVL_OP_PUSH, .key = key, .src = one, .bytes = 4),
		KVL_OP(.kind = KVL_OP_PULL, .key = key, .dst = &value, .bytes = 8),
	};
	struct kvl_event event;
	kvl_request request;
	kvl_queue *queue;

	CHECK_OK(kvl_queue_open(self->node, &queue));
	if (self->rank == 0) { /* so that a round spent on it would set the workers apart */
		CHECK_FAILS(kvl_submit(self->node, ops, 3, &request), -EINVAL, "op 2");
		CHECK_FAILS(kvl_queue_submit(queue, ops, 3), -EINVAL, "op 2");
	}
	ops[2].bytes = 4;
	CHECK_OK(kvl_submit(self->node, ops, 3, &request));
	memset(ops, 0xff, sizeof(ops));
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_EQ(value, 4);
	CHECK_EQ(kvl_queue_poll(queue, &event, 1, 0), 0);
	CHECK_OK(kvl_queue_close(queue));
	CHECK_OK(kvl_free(self->node, one));

	CHECK_OK(kvl_submit(self->node, NULL, 0, &request));
	CHECK_OK(kvl_wait(self->node, request, 0));
}

TEST(a_batch_starts_all_of_its_ops_or_none)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = submit_a_bad_batch));
}

/* Three ops on one key. The workers disagree on the second's root. */
static void prepare_dispute(struct process *self, struct kvl_op *ops, int32_t *values)
{
	kvl_key *key = declare(self->node, INT_KEY("disputed", 4, .update = KVL_UPDATE_ADD));

	for (size_t i = 0; i < 3; i++) {
		values[i] = 1;
		ops[i] = KVL_OP(.kind = i == 1 ? KVL_OP_BROADCAST : KVL_OP_PUSHPULL, .key = key,
				.src = &values[i], .dst = &values[i], .bytes = 4,
				.root = self->rank, .user = i);
	}
}

static void fail_within_a_batch(struct process *self)
{
	struct kvl_op ops[3];
	int32_t values[3];

	prepare_dispute(self, ops, values);
	CHECK_FAILS(kvl_submit(self->node, ops, 3, NULL), -EINVAL, "disagree on round 2");
	CHECK_EQ(values[0], 2);
	CHECK_EQ(values[2], 4);
}

TEST(a_batch_fails_with_its_first_failure_once_all_its_ops_are_over)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = fail_within_a_batch));
}

static void fail_within_a_queue(struct process *self)
{
	struct kvl_event events[4];
	struct kvl_op ops[3];
	int32_t values[3], last;
	kvl_queue *queue;

	prepare_dispute(self, ops, values);
	CHECK_OK(kvl_queue_open(self->node, &queue));
	CHECK_OK(kvl_queue_submit(queue, ops, 3));
	CHECK_OK(kvl_pull(ops[0].key, &last, sizeof(last), NULL));
	CHECK_EQ(kvl_queue_poll(queue, events, 4, 0), 3);
	for (size_t i = 0; i < 3; i++) {
		CHECK_EQ(events[i].user, i);
		CHECK_EQ(events[i].status, i == 1 ? -EINVAL : 0);
		CHECK_EQ(events[i].contributors, i == 1 ? 0 : 2);
	}
	CHECK_CONTAINS(kvl_queue_error(queue, 1), "disagree");
	CHECK(!*kvl_queue_error(queue, 0) && !*kvl_queue_error(queue, 2));
	CHECK(!*kvl_queue_error(queue, SIZE_MAX));
	CHECK_EQ(kvl_queue_poll(queue, events, 4, 0), 0);
	CHECK(!*kvl_queue_error(queue, 1));
}

TEST(a_failed_op_has_its_own_event_and_message)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = fail_within_a_queue));
}

static bool is_readable(int fd, int timeout_ms)
{
	return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

static void run_an_event_loop(struct process *self)
{
	enum { OPS = 40 };
	kvl_key *keys[] = {declare(self->node, INT_KEY("pushed", BULK_BYTES)),
			   declare(self->node, INT_KEY("pulled", BULK_BYTES))};
	int32_t *array = alloc_ints(self->node, BULK_BYTES, 1);
	int32_t *pulled = alloc_ints(self->node, BULK_BYTES, 1);
	struct kvl_event events[3];
	bool seen[OPS] = {0};
	kvl_queue *queue, *idle;

	CHECK_OK(kvl_queue_open(self->node, &queue));
	CHECK_OK(kvl_queue_open(self->node, &idle));

	int fd = kvl_queue_fd(queue);

	CHECK(fd >= 0 && !is_readable(fd, 0));
	CHECK_EQ(kvl_queue_poll(queue, events, 1, 10), 0);
	for (uint64_t i = 0; i < OPS; i++)
		CHECK_OK(kvl_queue_submit(queue,
					  &KVL_OP(.kind = i % 2 ? KVL_OP_PULL : KVL_OP_PUSH,
						  .key = keys[i % 2], .src = array, .dst = pulled,
						  .bytes = BULK_BYTES, .user = ~i),
					  1));
	for (int left = OPS; left;) {
		CHECK(is_readable(fd, -1));

		int count = kvl_queue_poll(queue, events, ARRAY_SIZE(events), 0);

		CHECK(count >= 1 && count <= (int)ARRAY_SIZE(events));
		for (int i = 0; i < count; i++, left--) {
			uint64_t op = ~events[i].user;

			CHECK(op < OPS && !seen[op]);
			seen[op] = true;
			CHECK_OK(events[i].status);
			CHECK_EQ(events[i].contributors, op % 2 ? 0 : 2);
		}
	}
	CHECK_INTS(pulled, BULK_BYTES, 0);
	CHECK(!is_readable(fd, 0) && !is_readable(kvl_queue_fd(idle), 0));
	CHECK_OK(kvl_queue_close(queue));
	CHECK_OK(kvl_queue_close(idle));
}

TEST(a_queues_descriptor_is_readable_while_events_wait)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = run_an_event_loop));
}

static void close_a_queue_early(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("queued", 4));
	int32_t value = 1;
	kvl_queue *queue;

	CHECK_OK(kvl_queue_open(self->node, &queue));
	if (self->rank == 1)
		job_await(self->job, "refused", 1);
	CHECK_OK(kvl_queue_submit(queue, &KVL_OP(.key = key, .src = &value, .bytes = 4), 1));
	if (self->rank == 0) {
		CHECK_FAILS(kvl_queue_close(queue), -EBUSY, "pending");
		job_post(self->job, "refused");
	}
	CHECK_OK(kvl_pull(key, &value, sizeof(value), NULL));
	CHECK_EQ(value, 2);
	/* The event was there before anyone asked for the descriptor. */
	CHECK(is_readable(kvl_queue_fd(queue), 0));
	CHECK_OK(kvl_queue_close(queue));
}

TEST(a_queue_closes_with_events_waiting_but_not_with_ops_pending)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = close_a_queue_early));
}
