/* A memory limit that is only a file in a process's own mounts, so the kernel doesn't enforce it.
 */
#include <sched.h>
#include <sys/mount.h>

#include "support.h"

static bool hide_cgroups(void)
{
	return unshare(CLONE_NEWNS) == 0 && mount("", "/", "", MS_REC | MS_PRIVATE, NULL) == 0 &&
	       mount("tmpfs", "/sys/fs/cgroup", "tmpfs", 0, NULL) == 0;
}

static void try_hiding_cgroups(struct process *self)
{
	if (hide_cgroups())
		job_post(self->job, "hidden");
}

bool can_pretend_cgroup_limit(void)
{
	struct job *job = job_create(JOB(.workers = 1));

	process_finish(job_spawn(job, PROCESS(.main = try_hiding_cgroups)));
	return job_count(job, "hidden");
}

void pretend_cgroup_limit(const char *bytes)
{
	CHECK(hide_cgroups());
	shell(formatted("cd /sys/fs/cgroup && mkdir memory && "
			"echo %s | tee memory.max >memory/memory.limit_in_bytes",
			bytes));
}
