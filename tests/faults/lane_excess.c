/*
 * Limits of docs/internals/protocol.md that these tests pass by reaching into a lane. The error
 * must say which limit it was.
 */
#include "link/driver.h"
#include "node.h"
#include "server/lane.h"
#include "store/table.h"
#include "support.h"

/* The first key that is declared has this number. */
enum { KEY = 0 };

struct fetches {
	unsigned count;
	uint64_t bytes;
	const char *complaint;
	bool sent;
};

static struct lane *lane_of(const struct process *server)
{
	return server->node->server->lanes[0];
}

static void run_with_server(const struct job_plan *plan, process_function *server_body)
{
	struct job *job = job_create(plan);

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .end_status = ANY_ERROR));
	job_spawn(job,
		  PROCESS(.role = KVL_ROLE_SERVER, .body = server_body, .end_status = ANY_ERROR));
	for (int rank = 0; rank < plan->workers; rank++)
		job_spawn(job, PROCESS(.rank = rank));
	job_finish(job);
}

/* Of a push that waits for its round, so every fetch is within a buffer that is on offer. */
static void send_fetches(struct lane *lane, void *argument)
{
	struct fetches *fetches = argument;
	const struct stripe *stripe = find_stripe(&lane->pipeline.ordering, KEY);

	if (!stripe || !stripe->round.count)
		return;

	const struct request *push = first_request(&stripe->round.requests);
	const struct frame_fetch fetch = {{push->record.id, 0}, fetches->bytes};

	for (unsigned i = 0; i < fetches->count; i++) {
		char *room = kvi_link_frame(push->peer->endpoint.link, FRAME_FETCH, sizeof(fetch));

		CHECK(room);
		memcpy(room, &fetch, sizeof(fetch));
	}
	link_wake(push->peer->endpoint.link);
	fetches->sent = true;
}

static bool has_sent_fetches(void *subject)
{
	const struct process *self = subject;
	struct fetches fetches = *(const struct fetches *)self->argument;

	kvi_lane_call(lane_of(self), send_fetches, &fetches);
	return fetches.sent;
}

static void fetch_unasked(struct process *self)
{
	job_await_condition(self->job, has_sent_fetches, self, "the push");
}

static void push_alone(struct process *self)
{
	const struct fetches *fetches = self->argument;
	kvl_key *key = declare_words(self, "words", 2 * MIB, KVL_MODE_SYNC);

	job_post(self->job, "declared");
	job_await(self->job, "declared", 2); /* the push fails the job */
	CHECK_FAILS(self->rank ? kvl_barrier(self->node)
			       : kvl_push(key, alloc_words(self, 2 * MIB, 1), 2 * MIB, NULL),
		    -ECONNRESET, fetches->complaint);
}

static void check_fetches(unsigned count, uint64_t bytes, const char *complaint)
{
	run_with_server(JOB(.workers = 2, .servers = 1, .options = "lanes=1", .body = push_alone,
			    .argument = &(struct fetches){count, bytes, complaint, false}),
			fetch_unasked);
}

/* Within the limits the worker answers, which the lane's own accounts don't expect. */
#define ANSWERED "it sent data that wasn't asked for"

TEST_ON(ON_SHM | ON_TCP, a_worker_answers_a_fetch_of_1_mib_and_no_larger)
{
	check_fetches(1, MIB, ANSWERED);
	check_fetches(1, MIB + 1, "read 1048577 bytes at once, and the limit is 1048576");
}

TEST_ON(ON_SHM | ON_TCP, a_worker_takes_32_open_fetches_and_no_more)
{
	check_fetches(32, MIB, ANSWERED);
	check_fetches(33, MIB, "more than 32 fetches open");
}

struct copy_order {
	enum frame_type type;
	uint64_t offset; /* in the request's buffer */
	uint32_t bytes;  /* from 8 before the end of the bounce buffer */
	const char *complaint;
	bool sent;
};

static void send_order(struct lane *lane, void *argument)
{
	struct copy_order *order = argument;
	const struct stripe *stripe = find_stripe(&lane->pipeline.ordering, KEY);

	if (!stripe || !stripe->round.count)
		return;

	const struct request *push = first_request(&stripe->round.requests);
	struct link *link = push->peer->endpoint.link;
	const struct frame_copy copy = {
		{push->record.id, order->offset}, link->bounce.offer.bytes - 8, order->bytes};
	char *room = kvi_link_frame(link, order->type, sizeof(copy));

	CHECK(room);
	memcpy(room, &copy, sizeof(copy));
	link_wake(link);
	order->sent = true;
}

static bool has_sent_order(void *subject)
{
	const struct process *self = subject;
	struct copy_order order = *(const struct copy_order *)self->argument;

	kvi_lane_call(lane_of(self), send_order, &order);
	return order.sent;
}

static void order_unasked(struct process *self)
{
	job_await_condition(self->job, has_sent_order, self, "the push");
}

static void push_ordinary_memory_alone(struct process *self)
{
	static uint32_t words[MIB / sizeof(uint32_t)];
	const struct copy_order *order = self->argument;
	kvl_key *key = declare_words(self, "words", MIB, KVL_MODE_SYNC);

	job_post(self->job, "declared");
	job_await(self->job, "declared", 2); /* the push fails the job */
	CHECK_FAILS(self->rank ? kvl_barrier(self->node) : kvl_push(key, words, MIB, NULL),
		    -ECONNRESET, order->complaint);
}

static void check_order(enum frame_type type, uint64_t offset, uint32_t bytes,
			const char *complaint)
{
	run_with_server(
		JOB(.workers = 2, .servers = 1, .options = "lanes=1",
		    .body = push_ordinary_memory_alone,
		    .argument = &(struct copy_order){type, offset, bytes, complaint, false}),
		order_unasked);
}

TEST_ON(ON_SHM, a_worker_copies_only_within_its_bounce_buffer_and_a_requests_buffers)
{
	/* The worker obeys this one, which the lane's own accounts don't expect. */
	check_order(FRAME_FILL, MIB - 8, 8, "it confirmed a copy that wasn't asked for");
	check_order(FRAME_FILL, 0, 9, "it named room outside the bounce buffer");
	check_order(FRAME_FILL, MIB - 7, 8, "read memory that no request offers");
	check_order(FRAME_DRAIN, 0, 8, "write memory that no request offers");
}

/* Four billion real rows would take over a hundred gigabytes. */
static void count_all_rows(struct lane *lane, void *argument)
{
	(void)argument;
	table_of(find_stripe(&lane->pipeline.ordering, KEY)->store)->credit.promised = MAX_UNITS;
}

static void fill_the_table(struct process *self)
{
	job_await(self->job, "declared", 1);
	kvi_lane_call(lane_of(self), count_all_rows, NULL);
	job_post(self->job, "filled");
}

static void push_one_more_row(struct process *self)
{
	const uint64_t id = 5;
	const float row = 1;
	kvl_key *table;

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "rows", .count = 1, .flags = KVL_KEY_TABLE), &table));
	job_post(self->job, "declared");
	job_await(self->job, "filled", 1);
	CHECK_FAILS(kvl_push_rows(table, &id, 1, &row, sizeof(row), NULL), -ENOMEM,
		    "a lane can have at most 4294967294 rows");
	CHECK_CONTAINS(kvl_error(), "key \"rows\": server 0");
	CHECK_OK(kvl_pull_rows(table, &id, 1, &(float){0}, sizeof(row), NULL));
}

TEST_ON(ON_SHM, a_row_past_a_lanes_last_is_refused_by_name)
{
	struct job *job = job_create(
		JOB(.workers = 1, .servers = 1, .options = "lanes=1", .body = push_one_more_row));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .body = fill_the_table));
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}
