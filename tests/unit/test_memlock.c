/* Which limit on locked memory the library believes in. */
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "harness.h"
#include "mem/region.h"

static void be_root_of_a_user_namespace(struct process *self)
{
	static char pages[128 * 1024];

	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){sizeof(pages) / 2, sizeof(pages) / 2}));
	if (unshare(CLONE_NEWUSER) < 0) {
		job_post(self->job, "refused");
		return;
	}
	CHECK(syscall(SYS_mlock, pages, sizeof(pages)) < 0); /* sanitizers make mlock a no-op */
	CHECK_EQ(kvi_memlock_limit(), sizeof(pages) / 2);
}

/* As in a rootless container. */
TEST_ON(ON_SHM, a_user_namespaces_capabilities_lift_no_memlock_limit)
{
	struct job *job = job_create(JOB(.workers = 0));

	process_finish(job_spawn(job, PROCESS(.main = be_root_of_a_user_namespace)));
	if (job_count(job, "refused"))
		SKIP("making user namespaces is not permitted");
}
