/* kvl_counters. */
#include <time.h>

#include "support.h"

static struct kvl_link_counters counters_of(struct process *self, size_t link)
{
	struct kvl_link_counters counters = {.size = sizeof(counters)};

	CHECK_OK(kvl_counters(self->node, link, &counters));
	return counters;
}

/* Where the lane maps the rows, each of the three ids comes with its place among them. */
static size_t bytes_of_ids(void)
{
	return 3 * (sizeof(uint64_t) + (test_is_on(ON_SHM) ? sizeof(uint32_t) : 0));
}

static void move_known_amounts(struct process *self)
{
	kvl_key *small = declare_words(self, "small", 64, KVL_MODE_ASYNC);
	kvl_key *large = declare_words(self, "large", MIB, KVL_MODE_ASYNC);
	uint32_t *words = alloc_words(self, MIB, 1);
	const uint64_t ids[] = {5, 7, 9};
	kvl_key *table;

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "rows", .flags = KVL_KEY_TABLE, .count = 16 * KIB,
				     .mode = KVL_MODE_ASYNC),
			     &table));
	CHECK_OK(kvl_push(small, words, 64, NULL));
	CHECK_OK(kvl_pushpull(large, words, words, MIB, NULL));
	CHECK_OK(kvl_pull(large, words, MIB, NULL));
	CHECK_OK(kvl_pull_rows(table, ids, 3, words, 192 * KIB, NULL));

	struct kvl_link_counters counters = counters_of(self, 0);

	CHECK_EQ(counters.role, KVL_ROLE_SERVER);
	CHECK_CONTAINS(counters.transport, test_transport());
	CHECK_EQ(counters.requests, 4);
	CHECK_EQ(counters.bytes_sent, 64 + MIB + bytes_of_ids());
	CHECK_EQ(counters.bytes_received, 2 * MIB + 192 * KIB);
	CHECK_EQ(counters.credit_stalls, 0);
	CHECK_FAILS(kvl_counters(self->node, 1, &counters), -ENOENT, "has 1 links");
	CHECK_FAILS(kvl_counters(self->node, 0, NULL), -EINVAL, "counters is NULL");
	counters.size = 0;
	CHECK_FAILS(kvl_counters(self->node, 0, &counters), -EINVAL, "size field");
}

static void count_after_the_end(struct process *self)
{
	CHECK_OK(kvl_serve(self->node));
	for (int worker = 0; worker < 2; worker++) {
		const struct kvl_link_counters counters = counters_of(self, (size_t)worker);

		CHECK_EQ(counters.role, KVL_ROLE_WORKER);
		CHECK_EQ(counters.rank, worker);
		CHECK_EQ(counters.requests, 4);
		CHECK_EQ(counters.bytes_received, 64 + MIB + bytes_of_ids());
		CHECK_EQ(counters.bytes_sent, 2 * MIB + 192 * KIB);
	}
}

static struct job *start_with_server(const struct job_plan *plan, process_function *server)
{
	struct job *job = job_create(plan);

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .body = server));
	for (int rank = 0; rank < plan->workers; rank++)
		job_spawn(job, PROCESS(.rank = rank));
	return job;
}

TEST(both_ends_of_a_link_count_its_requests_and_bytes)
{
	job_finish(start_with_server(
		JOB(.workers = 2, .servers = 1, .options = "lanes=1", .body = move_known_amounts),
		count_after_the_end));
}

/* Worker 1 is in no group. */
static void send_to_worker_2(struct process *self)
{
	struct kvl_link_counters counters = {.size = sizeof(counters)};
	uint32_t *words = alloc_words(self, MIB, 1);
	kvl_group *group;

	if (self->rank != 1) {
		CHECK_OK(kvl_group_open(self->node, "pair", (int[]){0, 2}, 2, &group));
		CHECK_OK(self->rank ? kvl_group_receive(group, words, MIB, 0, 0, NULL, NULL)
				    : kvl_group_send(group, words, MIB, 1, 0, NULL));
		CHECK_EQ(counters_of(self, 0).role, KVL_ROLE_SERVER);
		counters = counters_of(self, 1);
		CHECK_EQ(counters.role, KVL_ROLE_WORKER);
		CHECK_EQ(counters.rank, 2 - self->rank);
		CHECK_EQ(counters.lane, KVL_NO_LANE);
		CHECK_CONTAINS(counters.transport, test_transport());
		CHECK_EQ(counters.bytes_sent, self->rank ? 0 : MIB);
		CHECK_EQ(counters.bytes_received, self->rank ? MIB : 0);
	}
	CHECK_EQ(kvl_counters(self->node, self->rank == 1 ? 1 : 2, &counters), -ENOENT);
}

TEST(links_between_workers_are_counted_after_the_others)
{
	run_job(JOB(.workers = 3, .servers = 1, .options = "lanes=1", .body = send_to_worker_2));
}

static void flood_a_stopped_server(struct process *self)
{
	enum { PUSHES = 20000 };
	static kvl_request requests[PUSHES];
	kvl_key *key = declare_words(self, "key", 64, KVL_MODE_ASYNC);
	uint32_t *words = alloc_words(self, 64, 1);

	job_post(self->job, "declared");
	job_await(self->job, "stopped", 1);
	for (int i = 0; i < PUSHES; i++)
		CHECK_OK(kvl_push(key, words, 64, &requests[i]));
	CHECK(counters_of(self, 0).credit_stalls >= 1);
	CHECK_EQ(counters_of(self, 0).requests, 0);
	job_post(self->job, "flooded");
	for (int i = 0; i < PUSHES; i++)
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
	CHECK_EQ(counters_of(self, 0).requests, PUSHES);
}

/* On TCP the kernel's buffers hold more than a worker may have open. */
TEST_ON(ON_SHM | ON_RDMA, a_full_ring_counts_as_a_credit_stall)
{
	struct job *job = job_start(JOB(.workers = 1, .servers = 1, .body = flood_a_stopped_server,
					.options = "lanes=1 ring_bytes=4K"));

	job_await(job, "declared", 1);
	process_stop(job_process(job, KVL_ROLE_SERVER, 0));
	job_post(job, "stopped");
	job_await(job, "flooded", 1);
	process_continue(job_process(job, KVL_ROLE_SERVER, 0));
	job_finish(job);
}

enum { KEYS = 8, LATE_MS = 200 };

static void come_late(struct process *self)
{
	kvl_request requests[KEYS];
	kvl_key *keys[KEYS];
	kvl_key *probe = declare_words(self, "probe", 4, KVL_MODE_ASYNC);
	uint32_t *words = alloc_words(self, 64, 1), word;

	for (int i = 0; i < KEYS; i++)
		keys[i] = declare_words(self, formatted("key%d", i), 64, KVL_MODE_SYNC);
	if (self->rank == 1) {
		job_await(self->job, "arrived", 2);
		usleep(LATE_MS * 1000);
	}
	for (int i = 0; i < KEYS; i++)
		CHECK_OK(kvl_push(keys[i], words, 64, &requests[i]));
	CHECK_OK(kvl_pull(probe, &word, 4, NULL)); /* the pushes are ahead of it on the link */
	job_post(self->job, "arrived");
	for (int i = 0; i < KEYS; i++)
		CHECK_OK(kvl_wait(self->node, requests[i], -1));
}

static double seconds_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void blame_the_latecomer(struct process *self)
{
	CHECK_OK(kvl_serve(self->node));
	CHECK_EQ(counters_of(self, 0).rounds_last + counters_of(self, 2).rounds_last, 0);
	CHECK_EQ(counters_of(self, 1).rounds_last, KEYS);
	/* Keys that wait together count once, so it can't exceed the job's own time. */
	CHECK_BETWEEN((double)counters_of(self, 1).waited_ns / 1e9, LATE_MS / 1e3,
		      seconds_now() - *(const double *)self->argument);
}

TEST(a_server_counts_how_long_rounds_waited_for_each_worker)
{
	const double began = seconds_now();

	job_finish(start_with_server(JOB(.workers = 3, .servers = 1, .options = "lanes=1",
					 .body = come_late, .argument = &began),
				     blame_the_latecomer));
}
