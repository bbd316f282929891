/* A lane whose first RDMA link, or first by a card, comes after its values were made. */
#include <sys/resource.h>

#include "cluster.h"
#include "mem/arena.h"

static kvl_key *declare_value(struct process *self)
{
	return declare(self->node, INT_KEY("value", STRIPED_BYTES));
}

static void meet(struct process *self)
{
	while (kvl_num_members(self->node) < 2 || kvl_member_rank(self->node) < 0)
		CHECK_OK(kvl_barrier(self->node));
}

/* In a joint job, it reaches its own lane in memory. */
static void host(struct process *self)
{
	kvl_key *key = declare_value(self);

	CHECK_OK(kvl_push(key, alloc_ints(self->node, STRIPED_BYTES, 7), STRIPED_BYTES, NULL));
	job_post(self->job, "pushed");
	meet(self);
	job_await(self->job, "pulled", 1);
}

/* The lane can read a push only into a pool that is registered with this card. */
static void check_that_a_push_is_read(struct process *self, const int32_t *src)
{
	kvl_key *key = declare(self->node, INT_KEY("own", STRIPED_BYTES, .mode = KVL_MODE_ASYNC,
						   .update = KVL_UPDATE_ADD));
	uint64_t before = verbs_model_counters()->read_bytes;

	CHECK_OK(kvl_push(key, src, STRIPED_BYTES, NULL));
	CHECK(verbs_model_counters()->read_bytes - before >= STRIPED_BYTES);
}

static void pull_while_host_is_stopped(struct process *self)
{
	int32_t *dst = alloc_ints(self->node, STRIPED_BYTES, 0);
	kvl_key *key = declare_value(self);

	CHECK_CONTAINS(kvl_transport(self->node, 0), "rdma");
	meet(self);
	check_that_a_push_is_read(self, dst);
	CHECK_OK(kvl_pull(key, dst, STRIPED_BYTES, NULL)); /* its reply has the value's rkey */
	fill_ints(dst, STRIPED_BYTES, 0);
	job_post(self->job, "ready");
	job_await(self->job, "stopped", 1);
	CHECK_OK(kvl_pull(key, dst, STRIPED_BYTES, NULL));
	CHECK_INTS(dst, STRIPED_BYTES, 7);
	job_post(self->job, "pulled");
}

static void join_late(struct job *job, struct process *holder, process_function *before_open)
{
	job_await(job, "pushed", 1);
	job_spawn(job, PROCESS(.rank = 1, .before_open = before_open,
			       .body = pull_while_host_is_stopped));
	job_await(job, "ready", 1);
	process_stop(holder);
	job_post(job, "stopped");
	job_await(job, "pulled", 1);
	process_continue(holder);
	job_finish(job);
}

#define ELASTIC_JOB(...)                                                                           \
	JOB(.workers = 1, .options = "max_workers=2 lanes=1 peer_timeout=0", .body = host,         \
	    .hang_seconds = 30, __VA_ARGS__)

TEST_ON(ON_RDMA, a_latecomer_reads_by_itself_a_value_that_is_older_than_the_lanes_nic)
{
	struct job *job = job_start(ELASTIC_JOB(.servers = 0));

	join_late(job, job_process(job, KVL_ROLE_WORKER, 0), NULL);
}

static void enter_machine_of_rank(struct process *self)
{
	verbs_model_enter(WORKER_MACHINE + (unsigned)self->rank);
}

TEST_ON(ON_RDMA, a_latecomer_by_another_card_reads_by_itself_too)
{
	struct profile *profile = start_with_ports(2, (struct port_plan){0});

	make_rails(profile);
	profile->machines[WORKER_MACHINE].port_count = 1;
	profile->machines[WORKER_MACHINE + 1].ports[0].subnet = 1;

	struct job *job = job_create(ELASTIC_JOB(.servers = 1));

	job_spawn_services(job);
	job_spawn(job, PROCESS(.before_open = enter_machine_of_rank));
	join_late(job, job_process(job, KVL_ROLE_SERVER, 0), enter_machine_of_rank);
	CHECK(verbs_model_counters()->port_bytes[SERVER_MACHINE][0] >= STRIPED_BYTES);
	CHECK(verbs_model_counters()->port_bytes[SERVER_MACHINE][1] >= STRIPED_BYTES);
}

static void host_under_memlock_limit(struct process *self)
{
	const rlim_t *limit = self->argument;

	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){*limit, *limit}));
	declare(self->node, INT_KEY("value", KiB));
	job_post(self->job, "declared");
	meet(self);
}

/* With transport=rdma, a latecomer that gets no queue pair fails to open. */
TEST_ON(ON_RDMA, older_values_leave_locked_memory_for_a_latecomers_queue_pair)
{
	struct rlimit own;

	CHECK_OK(getrlimit(RLIMIT_MEMLOCK, &own));
	if (own.rlim_cur < 2 * FIRST_ZONE_BYTES)
		SKIP("the memlock limit is below 4 MiB");
	verbs_model_start_plain()->limits_memlock = true;
	/* One of these holds the CQ, the rings and the value, and too little beside for the QP. */
	for (rlim_t limit = FIRST_ZONE_BYTES; limit < FIRST_ZONE_BYTES + 256 * KiB;
	     limit += 16 * KiB) {
		struct job *job = job_start(
			JOB(.workers = 1, .options = "max_workers=2 lanes=1 ring_bytes=65536",
			    .body = host_under_memlock_limit, .argument = &limit));

		job_await(job, "declared", 1);
		job_spawn(job, PROCESS(.rank = 1, .body = meet));
		job_finish(job);
	}
}
