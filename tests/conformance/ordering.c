/* The order of ops: within a key, between keys, by priority, and between workers. */
#include <stdatomic.h>

#include "support.h"

enum { CHAIN = 30 };

/* Small and large ops take different ways, so the chain mixes them on the same elements. */
static void chain_ops(struct process *self, uint32_t mode)
{
	const int32_t step = mode == KVL_MODE_SYNC ? kvl_num_workers(self->node) : 1;
	const size_t middle = STRIPED_BYTES / 2, spans[] = {8, 2 * BULK_BYTES, 8, 8, 4000};
	kvl_key *key = declare(
		self->node, INT_KEY(formatted("chain %d", mode == KVL_MODE_SYNC ? -1 : self->rank),
				    STRIPED_BYTES, .mode = mode, .update = KVL_UPDATE_ADD));
	int32_t *ones = alloc_ints(self->node, 2 * BULK_BYTES, 1);
	int32_t *seen[CHAIN];
	kvl_request requests[2 * CHAIN];

	for (size_t i = 0; i < ARRAY_SIZE(requests); i++) {
		size_t bytes = spans[i % ARRAY_SIZE(spans)];
		struct kvl_op op = KVL_OP(.kind = i % 2 ? KVL_OP_PULL : KVL_OP_PUSH, .key = key,
					  .src = ones, .offset = middle - bytes / 2, .bytes = bytes,
					  .priority = (int32_t)i);

		if (op.kind == KVL_OP_PULL)
			op.dst = seen[i / 2] = alloc_ints(self->node, bytes, -1);
		CHECK_OK(kvl_submit(self->node, &op, 1, &requests[i]));
	}
	for (size_t i = ARRAY_SIZE(requests); i-- > 0;)
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
	for (size_t i = 0; i < CHAIN; i++) {
		size_t half = spans[(2 * i + 1) % ARRAY_SIZE(spans)] / 2 / sizeof(int32_t);

		CHECK_INTS(seen[i] + half - 1, 8, step * (int32_t)(i + 1));
	}
}

static void chain_ops_in_both_modes(struct process *self)
{
	chain_ops(self, KVL_MODE_SYNC);
	chain_ops(self, KVL_MODE_ASYNC);
}

TEST(ops_on_one_key_take_effect_in_the_order_issued_whatever_their_priority)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = chain_ops_in_both_modes));
}

static void pass_a_waiting_key(struct process *self)
{
	kvl_key *slow = declare(self->node, INT_KEY("slow", BULK_BYTES));
	struct model fast = model_open(self->node, INT_KEY("fast", BULK_BYTES));
	int32_t *array = alloc_ints(self->node, BULK_BYTES, 1);
	kvl_request request = 0;

	if (self->rank == 0)
		CHECK_OK(kvl_pushpull(slow, array, array, BULK_BYTES, &request));
	model_exchange(&fast, EXCHANGE(.seed = 1));
	CHECK_OK(self->rank ? kvl_pushpull(slow, array, array, BULK_BYTES, NULL)
			    : kvl_wait(self->node, request, -1));
	CHECK_INTS(array, BULK_BYTES, 2);
	model_close(&fast);
}

TEST(a_key_that_waits_does_not_hold_up_another)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = pass_a_waiting_key));
}

static void submit_with_priorities(struct process *self)
{
	static const int32_t priorities[] = {0, -3, 5, INT32_MIN, 0, INT32_MAX, 1, 5};
	static const uint64_t expected[] = {5, 2, 7, 6, 0, 4, 1, 3};
	int32_t *src = alloc_ints(self->node, BULK_BYTES, 1);
	struct kvl_op ops[ARRAY_SIZE(priorities)];
	struct kvl_event event;
	kvl_queue *queue;

	for (size_t i = 0; i < ARRAY_SIZE(ops); i++)
		ops[i] =
			KVL_OP(.kind = KVL_OP_PUSH, .src = src, .bytes = BULK_BYTES,
			       .key = declare(self->node, INT_KEY(formatted("%zu", i), BULK_BYTES)),
			       .priority = priorities[i], .user = i);
	CHECK_OK(kvl_queue_open(self->node, &queue));
	ask_for_stop(self);
	CHECK_OK(kvl_queue_submit(queue, ops, ARRAY_SIZE(ops)));
	job_post(self->job, "submitted");
	for (size_t i = 0; i < ARRAY_SIZE(ops); i++) {
		CHECK_EQ(kvl_queue_poll(queue, &event, 1, -1), 1);
		CHECK_OK(event.status);
		CHECK_EQ(event.user, expected[i]);
	}
}

TEST(higher_priorities_are_served_first_and_equal_ones_in_order)
{
	struct job *job = job_start(JOB(.workers = 1, .servers = 1, .options = "lanes=1",
					.body = submit_with_priorities));
	struct process *server = job_process(job, KVL_ROLE_SERVER, 0);

	stop_when_asked(server);
	job_await(job, "submitted", 1);
	process_continue(server);
	job_finish(job);
}

enum { TICKETS_EACH = 100, TICKET_WORKERS = 3 };

static void draw_tickets(struct process *self)
{
	const size_t bytes = 4 * KiB;
	atomic_int *drawn = self->job->shared;
	kvl_key *key = declare(self->node, INT_KEY("tickets", bytes, .mode = KVL_MODE_ASYNC,
						   .update = KVL_UPDATE_ADD));
	struct buffer buffer = buffer_open(self->node, self->rank, bytes);
	int32_t *ticket = buffer.data;

	CHECK_OK(kvl_barrier(self->node));
	for (int turn = 0; turn < TICKETS_EACH; turn++) {
		fill_ints(ticket, bytes, 1);
		CHECK_OK(kvl_pushpull(key, ticket, ticket, bytes, NULL));
		CHECK_INTS(ticket, bytes, ticket[0]);
		CHECK_BETWEEN(ticket[0], 1, TICKET_WORKERS * TICKETS_EACH);
		CHECK_EQ(atomic_fetch_add(&drawn[ticket[0]], 1), 0);
	}
	buffer_close(&buffer);
}

TEST(a_small_async_pushpull_is_an_atomic_add_and_fetch)
{
	run_job(JOB(.workers = TICKET_WORKERS, .servers = 1, .body = draw_tickets));
}

TEST(add_and_fetch_stays_atomic_when_it_does_not_fit_a_record)
{
	run_job(JOB(.workers = TICKET_WORKERS, .servers = 1,
		    .options = "ring_bytes=4K pool_bytes=1M", .body = draw_tickets));
}

static void add_concurrently(struct process *self)
{
	const size_t page = 4 * KiB;
	const int turns = 10;
	kvl_key *key = declare(self->node, INT_KEY("total", STRIPED_BYTES, .mode = KVL_MODE_ASYNC,
						   .update = KVL_UPDATE_ADD));
	int32_t *ones = alloc_ints(self->node, STRIPED_BYTES, 1);
	struct buffer buffer = buffer_open(self->node, self->rank, STRIPED_BYTES);
	int32_t *total = buffer.data;

	CHECK_OK(kvl_barrier(self->node));
	for (int turn = 1; turn <= turns; turn++) {
		CHECK_OK(kvl_pushpull(key, ones, total, STRIPED_BYTES, NULL));
		/* Chunks are made of whole pages. */
		for (size_t i = 0; i < STRIPED_BYTES / sizeof(*total); i += page / sizeof(*total)) {
			CHECK_BETWEEN(total[i], turn, turn + 2 * turns);
			CHECK_INTS(total + i, page, total[i]);
		}
	}
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_pull(key, total, STRIPED_BYTES, NULL));
	CHECK_INTS(total, STRIPED_BYTES, 3 * turns);
	buffer_close(&buffer);
}

TEST(large_async_pushpulls_are_atomic_per_chunk_and_none_is_lost)
{
	run_job(JOB(.workers = 3, .servers = 2, .body = add_concurrently));
}
