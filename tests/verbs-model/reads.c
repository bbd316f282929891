/* How much a port reads at a time, and from whom. */
#include <pthread.h>

#include "gauges.h"

enum { WORKERS_PER_HOST = 8, LANES = 4, SERVER_MACHINE = 0 };
#define VALUE_BYTES (LANES * 256 * KiB)
/* Of a port of 400 Gb/s. To kvlane all of a test is on one host, where each role gets a half. */
#define SERVERS_BUDGET (2 * MiB / 2)
/* So that no peer is taken for silent while READs are withheld. */
#define PATIENT "ack_timeout=31 "

static struct profile *plan_fast_ports(void)
{
	struct profile *profile = verbs_model_start_plain();

	profile->lateness_us = 30;
	for (unsigned machine = 0; machine < MAX_MODEL_MACHINES; machine++) {
		profile->machines[machine].ports[0].gigabits = 400;
		profile->machines[machine].read_depth = 16; /* so that the budget is what binds */
	}
	return profile;
}

static void enter_server_machine(struct process *self)
{
	(void)self;
	verbs_model_enter(SERVER_MACHINE);
}

static void enter_own_machine(struct process *self)
{
	verbs_model_enter(1 + (unsigned)self->rank);
}

static struct job *start_services(const struct job_plan *plan)
{
	struct job *job = job_create(plan);

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	for (int rank = 0; rank < plan->servers; rank++)
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .rank = rank,
				       .before_open = enter_server_machine));
	return job;
}

static void spawn_workers(struct job *job)
{
	for (int rank = 0; rank < job->plan.workers; rank++)
		job_spawn(job, PROCESS(.rank = rank, .before_open = enter_own_machine));
}

static bool server_reads_at_least(void *bytes)
{
	return verbs_model_gauges(SERVER_MACHINE)->read_bytes[0] >= *(const uint64_t *)bytes;
}

/* ---- Many workers: a process is a host, and each of its threads a worker -------------------- */

struct worker_thread {
	pthread_t thread;
	struct job *job;
	int rank;
	int32_t *input; /* the host's */
};

static void *push_once(void *argument)
{
	const struct worker_thread *self = argument;
	const int hosts = self->job->plan.workers / WORKERS_PER_HOST;
	kvl_node *node;

	CHECK_OK(job_open_node(self->job, PROCESS(.rank = self->rank), &node));
	CHECK_OK(kvl_register(node, self->input, VALUE_BYTES, 0));

	kvl_key *key = declare(node, INT_KEY("value", VALUE_BYTES));

	CHECK_OK(kvl_push(key, self->input, VALUE_BYTES, NULL));
	if (self->rank == 0) {
		int32_t *sum = malloc(VALUE_BYTES);

		CHECK_OK(kvl_pull(key, sum, VALUE_BYTES, NULL));
		CHECK_INTS(sum, VALUE_BYTES, WORKERS_PER_HOST * hosts * (hosts + 1) / 2);
		free(sum);
	}
	CHECK_OK(kvl_close(node));
	return NULL;
}

static void run_host(struct process *self)
{
	struct worker_thread workers[WORKERS_PER_HOST];
	int32_t *input = malloc(VALUE_BYTES);

	enter_own_machine(self);
	fill_ints(input, VALUE_BYTES, self->rank + 1);
	for (int i = 0; i < WORKERS_PER_HOST; i++) {
		workers[i] = (struct worker_thread){.job = self->job,
						    .rank = self->rank * WORKERS_PER_HOST + i,
						    .input = input};
		CHECK_OK(pthread_create(&workers[i].thread, NULL, push_once, &workers[i]));
	}
	for (int i = 0; i < WORKERS_PER_HOST; i++)
		CHECK_OK(pthread_join(workers[i].thread, NULL));
	free(input);
}

/* No READ completes until every lane has begun, so they run in step, which is the worst case. */
static void check_reads_of(int workers)
{
	const struct machine_gauges *server = verbs_model_gauges(SERVER_MACHINE);
	const int hosts = workers / WORKERS_PER_HOST;

	plan_fast_ports();
	verbs_model_withhold(ALL_MACHINES, 0);

	struct job *job = start_services(
		JOB(.workers = workers, .servers = 1, .options = PATIENT "lanes=4 peer_timeout=0"));

	for (int host = 0; host < hosts; host++)
		job_spawn(job, PROCESS(.rank = host, .main = run_host));
	job_await_condition(job, server_reads_at_least, &(uint64_t){SERVERS_BUDGET}, "the READs");
	verbs_model_withhold(0, 0);
	job_finish(job);
	note("%d workers: at most %" PRIu64 " KiB of READs in flight, from at most %" PRIu64
	     " of %d hosts, and %.1f on average",
	     workers, server->most_read_bytes[0] / KiB, server->most_sources, hosts,
	     (double)server->sum_of_sources / (double)server->reads);
	CHECK_EQ(server->most_read_bytes[0], SERVERS_BUDGET);
	CHECK_EQ(server->most_sources, hosts);
}

TEST_ON(ON_RDMA, the_lanes_of_a_port_read_within_its_budget_from_all_hosts_of_64_workers)
{
	check_reads_of(64);
}

TEST_ON(ON_RDMA, the_lanes_of_a_port_read_within_its_budget_from_all_hosts_of_256_workers)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
	SKIP("a sanitizer makes a thousand threads too slow and too large");
#else
	check_reads_of(256);
#endif
}

/* ---- A few workers -------------------------------------------------------------------------- */

static void enter_workers_machine(struct process *self)
{
	(void)self;
	verbs_model_enter(1);
}

static void pull_by_itself(struct process *self)
{
	kvl_key *key = declare(self->node, INT_KEY("value", VALUE_BYTES));
	int32_t *buffer = alloc_ints(self->node, VALUE_BYTES, 1);

	CHECK_OK(kvl_push(key, buffer, VALUE_BYTES, NULL)); /* its replies have the value's rkeys */
	CHECK_OK(kvl_pull(key, buffer, VALUE_BYTES, NULL));
	CHECK_INTS(buffer, VALUE_BYTES, 2);
}

static bool workers_read_their_share(void *subject)
{
	(void)subject;
	return verbs_model_gauges(1)->read_bytes[0] >= 256 * KiB;
}

TEST_ON(ON_RDMA, the_workers_of_a_port_pull_from_many_lanes_within_its_budget)
{
	plan_fast_ports();
	verbs_model_withhold(1U << SERVER_MACHINE, 0);

	struct job *job = start_services(JOB(.workers = 2, .servers = 1, .body = pull_by_itself,
					     .options = PATIENT "lanes=4 read_bytes=512K"));

	for (int rank = 0; rank < 2; rank++)
		job_spawn(job, PROCESS(.rank = rank, .before_open = enter_workers_machine));
	job_await_condition(job, workers_read_their_share, NULL, "the READs");
	verbs_model_withhold(0, 0);
	job_finish(job);
	CHECK_EQ(verbs_model_gauges(1)->most_read_bytes[0], 256 * KiB);
}

static void push_to_sum(struct process *self)
{
	CHECK_OK(kvl_push(declare(self->node, INT_KEY("value", VALUE_BYTES)),
			  alloc_ints(self->node, VALUE_BYTES, 1), VALUE_BYTES, NULL));
}

static bool both_ports_read_their_share(void *subject)
{
	const struct machine_gauges *servers = verbs_model_gauges(SERVER_MACHINE);

	(void)subject;
	return servers->read_bytes[0] >= 256 * KiB && servers->read_bytes[1] >= 256 * KiB;
}

TEST_ON(ON_RDMA, servers_of_one_host_divide_only_the_ports_that_they_share)
{
	struct machine_plan *machine = &plan_fast_ports()->machines[SERVER_MACHINE];

	machine->ports[machine->port_count++] = machine->ports[0];
	verbs_model_withhold(ALL_MACHINES, 0);

	struct job *job = start_services(JOB(.workers = 4, .servers = 2, .body = push_to_sum,
					     .options = PATIENT "lanes=1 read_bytes=512K",
					     .hang_seconds = 60));

	spawn_workers(job);
	job_await_condition(job, both_ports_read_their_share, NULL, "the READs");
	verbs_model_withhold(0, 0);
	job_finish(job);
	for (unsigned port = 0; port < 2; port++)
		CHECK_EQ(verbs_model_gauges(SERVER_MACHINE)->most_read_bytes[port], 256 * KiB);
}

/* ---- Silent peers: all workers but the last ------------------------------------------------- */

static void push_own_key(struct process *self)
{
	const struct kvl_key_spec *spec =
		INT_KEY(formatted("of %d", self->rank), 2 * MiB, .mode = KVL_MODE_ASYNC);
	kvl_key *key = declare(self->node, spec);
	int32_t *buffer = alloc_ints(self->node, 2 * MiB, 1);

	if (self->rank == self->job->plan.workers - 1)
		job_await(self->job, "stalled", 1);
	CHECK_OK(kvl_push(key, buffer, 2 * MiB, NULL));
	job_post(self->job, "pushed");
}

static bool server_reads_from_all_but_the_last(void *job)
{
	for (int rank = 0; rank < ((struct job *)job)->plan.workers - 1; rank++)
		if (!verbs_model_gauges(SERVER_MACHINE)->reads_from[1 + rank])
			return false;
	return true;
}

/* Returns the bytes that were in flight when the last worker had done. */
static uint64_t push_beside_silent_peers(unsigned silent, const char *options)
{
	plan_fast_ports();
	verbs_model_withhold(((1U << silent) - 1) << 1, 0);

	struct job *job =
		start_services(JOB(.workers = (int)silent + 1, .servers = 1, .body = push_own_key,
				   .options = options, .hang_seconds = 60));

	spawn_workers(job);
	job_await_condition(job, server_reads_from_all_but_the_last, job, "the READs");
	job_post(job, "stalled");
	job_await(job, "pushed", 1);

	uint64_t in_flight = verbs_model_gauges(SERVER_MACHINE)->read_bytes[0];

	verbs_model_withhold(0, 0);
	job_finish(job);
	return in_flight;
}

TEST_ON(ON_RDMA, a_slow_peer_leaves_half_of_the_budget_to_the_others)
{
	CHECK_BETWEEN(push_beside_silent_peers(1, PATIENT "lanes=1 read_bytes=256K"), 1, 64 * KiB);
}

TEST_ON(ON_RDMA, silent_peers_that_have_taken_the_whole_budget_lose_it)
{
	CHECK_BETWEEN(push_beside_silent_peers(5, "lanes=1 read_bytes=256K"), 1, 5 * 64 * KiB);
}
