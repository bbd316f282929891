/* Too little locked memory. */
#include <sys/resource.h>

#include "support.h"

static void drop_privileges(struct process *self)
{
	const rlim_t *memlock = self->argument;

	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){*memlock, *memlock}));
	if (geteuid() == 0)
		become_nobody();
}

static void sum_64_mib(struct process *self)
{
	sum_bytes(self, 64 * MIB);
}

static void sum_within(rlim_t memlock, const char *allowed)
{
	struct rlimit limit;

	CHECK_OK(getrlimit(RLIMIT_MEMLOCK, &limit));
	if (limit.rlim_max < memlock)
		SKIP("the hard memlock limit is lower still");

	struct job *job = job_create(
		JOB(.workers = 2, .servers = 1, .body = sum_64_mib, .argument = &memlock));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .before_open = drop_privileges));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .before_open = drop_privileges));
	for (int rank = 0; rank < 2; rank++)
		job_spawn(job, PROCESS(.rank = rank, .before_open = drop_privileges));
	job_finish(job);
	for (struct process *node = job->processes + 1; node < job->processes + 4; node++) {
		if (!test_is_on(ON_RDMA)) {
			CHECK_EQ(times_logged(node, "memlock"), 0);
			continue;
		}
		CHECK_LOGGED(node, "MiB of locked memory or more");
		CHECK_LOGGED(node, formatted("allows %s; raise ulimit -l", allowed));
	}
}

TEST(an_ordinary_user_sums_64_mib_with_8_mib_of_memlock)
{
	sum_within(8 * MIB, "8 MiB");
}

TEST(an_ordinary_user_sums_64_mib_with_64_kib_of_memlock)
{
	sum_within(64 * KIB, "64 KiB");
}
