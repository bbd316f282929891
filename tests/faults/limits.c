/* Too little locked memory, and too little memory. */
#include <grp.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "support.h"

enum { NOBODY = 65534 };

static void drop_privileges(struct process *self)
{
	const rlim_t *memlock = self->argument;

	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){*memlock, *memlock}));
	if (geteuid() != 0)
		return;
	CHECK_OK(setgroups(0, NULL));
	CHECK_OK(setgid(NOBODY));
	CHECK_OK(setuid(NOBODY));
	CHECK_OK(prctl(PR_SET_DUMPABLE, 1)); /* as after an exec; LeakSanitizer needs it */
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

static void declare_too_much(struct process *self)
{
	kvl_key *key;

	CHECK_FAILS(kvl_declare(self->node, KVL_KEY(.name = "sum", .count = 1ULL << 44), &key),
		    -ENOMEM, "key \"sum\": server ");
	CHECK_CONTAINS(kvl_error(), "TiB for a value is more than this host's");
	CHECK_OK(kvl_barrier(self->node));
	sum_once(self); /* under the same name */
}

TEST(a_key_too_big_for_the_servers_is_an_error_and_the_job_lives)
{
	run_job(JOB(.workers = 2, .servers = 2, .body = declare_too_much));
}
