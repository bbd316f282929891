/* A lane whose first RDMA link comes after its values were made. */
#include <sys/resource.h>

#include "mem/arena.h"
#include "model.h"

static kvl_key *declare_value(struct process *self)
{
	return declare(self->node, INT_KEY("value", STRIPED_BYTES));
}

static void meet(struct process *self)
{
	while (kvl_num_members(self->node) < 2 || kvl_member_rank(self->node) < 0)
		CHECK_OK(kvl_barrier(self->node));
}

/* It reaches its own lane in memory. */
static void host(struct process *self)
{
	kvl_key *key = declare_value(self);

	CHECK_OK(kvl_push(key, alloc_ints(self->node, STRIPED_BYTES, 7), STRIPED_BYTES, NULL));
	job_post(self->job, "pushed");
	meet(self);
	job_await(self->job, "pulled", 1);
}

static void pull_while_host_is_stopped(struct process *self)
{
	int32_t *dst = alloc_ints(self->node, STRIPED_BYTES, 0);
	kvl_key *key = declare_value(self);

	CHECK_CONTAINS(kvl_transport(self->node, 0), "rdma");
	meet(self);
	CHECK_OK(kvl_pull(key, dst, STRIPED_BYTES, NULL)); /* its reply has the value's rkey */
	fill_ints(dst, STRIPED_BYTES, 0);
	job_post(self->job, "ready");
	job_await(self->job, "stopped", 1);
	CHECK_OK(kvl_pull(key, dst, STRIPED_BYTES, NULL));
	CHECK_INTS(dst, STRIPED_BYTES, 7);
	job_post(self->job, "pulled");
}

TEST_ON(ON_RDMA, a_latecomer_reads_by_itself_a_value_that_is_older_than_the_lanes_nic)
{
	struct job *job =
		job_start(JOB(.workers = 1, .options = "max_workers=2 lanes=1 peer_timeout=0",
			      .body = host, .hang_seconds = 30));
	struct process *first = job_process(job, KVL_ROLE_WORKER, 0);

	job_await(job, "pushed", 1);
	job_spawn(job, PROCESS(.rank = 1, .body = pull_while_host_is_stopped));
	job_await(job, "ready", 1);
	process_stop(first);
	job_post(job, "stopped");
	job_await(job, "pulled", 1);
	process_continue(first);
	job_finish(job);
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
	verbs_model_profile()->limits_memlock = true;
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
