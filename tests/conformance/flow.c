/* Back-pressure: credits, rings and slots run out, and the caller sees nothing of it. */
#include <unistd.h>

#include "support.h"

struct load {
	size_t keys, bytes;
};

static void push_in_opposite_orders(struct process *self)
{
	const struct load *load = self->argument;
	size_t count = load->bytes / sizeof(int32_t);
	struct buffer buffer =
		buffer_open(self->node, self->rank ? PLAIN : ALLOCATED, load->keys * load->bytes);
	struct kvl_op *ops = calloc(load->keys, sizeof(*ops));
	int32_t *values = buffer.data;
	kvl_request request;

	CHECK(ops);
	for (size_t turn = 0; turn < load->keys; turn++) {
		size_t i = self->rank ? load->keys - 1 - turn : turn;

		fill_ints(values + i * count, load->bytes, (int32_t)i);
		ops[turn] = KVL_OP(.kind = KVL_OP_PUSHPULL, .bytes = load->bytes,
				   .src = values + i * count, .dst = values + i * count,
				   .priority = (int32_t)(i % 3),
				   .key = declare(self->node,
						  INT_KEY(formatted("%zu", i), load->bytes)));
	}
	/*
	 * Two rounds of each key; neither worker's credit can come back before both have sent all.
	 */
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_submit(self->node, ops, load->keys, &request));
	CHECK_OK(kvl_submit(self->node, ops, load->keys, NULL));
	CHECK_OK(kvl_wait(self->node, request, 0));
	for (size_t i = 0; i < load->keys; i++)
		CHECK_INTS(values + i * count, load->bytes, 4 * (int32_t)i);
	free(ops);
	buffer_close(&buffer);
}

/* A link's inline credit is at most 2 MiB, and each of these takes 8 KiB of it. */
TEST(pushes_in_opposite_key_orders_go_beyond_the_inline_credit)
{
	run_job(JOB(.workers = 2, .servers = 1, .options = "lanes=1 pool_bytes=1M",
		    .body = push_in_opposite_orders, .argument = &(struct load){600, 4100}));
}

TEST(pushes_in_opposite_key_orders_pass_the_smallest_ring_and_pool)
{
	const char *options = "lanes=1 ring_bytes=4K pool_bytes=1M";

	run_job(JOB(.workers = 2, .servers = 1, .options = options, .body = push_in_opposite_orders,
		    .argument = &(struct load){200, 800}));
	run_job(JOB(.workers = 2, .servers = 1, .options = options, .body = push_in_opposite_orders,
		    .argument = &(struct load){40, 20000}));
}

enum { SNAPSHOTS = 200, SNAPSHOT_INTS = 200 };

static void pull_between_pushes(struct process *self)
{
	static int32_t seen[SNAPSHOTS][SNAPSHOT_INTS];
	static struct kvl_op ops[2 * SNAPSHOTS];
	const int32_t one = 1;
	kvl_key *key =
		declare(self->node, INT_KEY("counts", sizeof(seen[0]), .mode = KVL_MODE_ASYNC,
					    .update = KVL_UPDATE_ADD));

	for (size_t i = 0; i < SNAPSHOTS; i++) {
		ops[2 * i] =
			KVL_OP(.kind = KVL_OP_PUSH, .key = key, .src = &one, .bytes = sizeof(one));
		ops[2 * i + 1] = KVL_OP(.kind = KVL_OP_PULL, .key = key, .dst = seen[i],
					.bytes = sizeof(seen[i]));
	}
	CHECK_OK(kvl_submit(self->node, ops, 2 * (size_t)SNAPSHOTS, NULL));
	for (int i = 0; i < SNAPSHOTS; i++)
		CHECK_EQ(seen[i][0], i + 1);
}

/* The replies are far longer than the requests, so most find the ring full. */
TEST(a_reply_that_waits_for_room_keeps_the_value_of_its_time)
{
	run_job(JOB(.workers = 1, .servers = 1, .options = "ring_bytes=4K",
		    .body = pull_between_pushes));
}

enum { FLOOD = 10000, PAUSE_SECONDS = 2 };

/* Keeping the flood would take twice that. */
#ifdef __SANITIZE_THREAD__
enum { MOST_GROWN_KIB = 6144 }; /* it shadows each byte with two, and keeps a history of accesses */
#else
enum { MOST_GROWN_KIB = 2048 };
#endif

static void flood(struct process *self)
{
	static int32_t tickets[FLOOD];
	static kvl_request requests[FLOOD];
	const int32_t one = 1;
	kvl_key *key = declare(
		self->node, INT_KEY("flood", 4, .mode = KVL_MODE_ASYNC, .update = KVL_UPDATE_ADD));

	ask_for_stop(self);
	for (int i = 0; i < FLOOD; i++)
		CHECK_OK(kvl_pushpull(key, &one, &tickets[i], sizeof(one), &requests[i]));
	job_post(self->job, "submitted");
	for (int i = 0; i < FLOOD; i++) {
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
		CHECK_EQ(tickets[i], i + 1);
	}
	job_post(self->job, "answered");
	job_await(self->job, "measured", 1);
}

static uint64_t receivers_not_ready(void)
{
	return device_counter("rcvd_rnr_err") + device_counter("send_rnr_err");
}

TEST(a_flood_into_tiny_rings_survives_paused_receivers)
{
	struct job *job = start_job_with_small_pages(
		JOB(.workers = 1, .servers = 1, .options = "ring_bytes=4K", .body = flood));
	struct process *server = job_process(job, KVL_ROLE_SERVER, 0);
	struct process *worker = job_process(job, KVL_ROLE_WORKER, 0);

	stop_when_asked(server);

	long before = private_kib(server);

	job_await(job, "submitted", 1);
	sleep(PAUSE_SECONDS);
	/* Now it is the replies that find nobody to take them. */
	process_stop(worker);
	process_continue(server);
	usleep(300000);
	process_continue(worker);
	job_await(job, "answered", 1);

	long grown = private_kib(server) - before;

	job_post(job, "measured");
	job_finish(job);
	note("the server grew by %ld KiB", grown);
	CHECK(grown < MOST_GROWN_KIB);
	if (has_device_counters()) {
		note("RNR counters since the boot: %" PRIu64, receivers_not_ready());
		CHECK_EQ(receivers_not_ready(), 0);
	}
}

/* Plain memory moves only while its worker runs, on every link. */
static void work_beside_a_stalled_round(struct process *self)
{
	const size_t bytes = 4 * MiB;
	kvl_key *key = declare(self->node, INT_KEY("stalled", bytes));
	kvl_key *marker = declare(self->node, INT_KEY("marker", 4));
	struct buffer buffer = buffer_open(self->node, PLAIN, bytes);
	kvl_request request;
	int32_t ignored;

	fill_ints(buffer.data, bytes, 1);
	if (self->rank == 0)
		job_await(self->job, "stopped", 1);
	CHECK_OK(kvl_pushpull(key, buffer.data, buffer.data, bytes, &request));
	/* It follows the push on the link, so the lane has that by now. */
	CHECK_OK(kvl_pull(marker, &ignored, sizeof(ignored), NULL));
	if (self->rank == 1) {
		ask_for_stop(self);
	} else {
		struct model own = model_open(
			self->node, INT_KEY("own", STRIPED_BYTES, .mode = KVL_MODE_ASYNC));

		model_exchange(&own, EXCHANGE(.seed = 1, .src = PLAIN, .dst = PLAIN));
		model_close(&own);
		CHECK_EQ(kvl_wait(self->node, request, 0), -EAGAIN);
		job_post(self->job, "served");
	}
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_INTS(buffer.data, bytes, 2);
	buffer_close(&buffer);
}

TEST(a_round_that_waits_on_a_stopped_worker_leaves_the_others_their_links)
{
	struct job *job = job_start(JOB(.workers = 2, .servers = 1, .options = "lanes=1",
					.body = work_beside_a_stalled_round));
	struct process *stopped = job_process(job, KVL_ROLE_WORKER, 1);

	stop_when_asked(stopped);
	job_await(job, "served", 1);
	process_continue(stopped);
	job_finish(job);
}
