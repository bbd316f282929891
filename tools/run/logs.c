#include "logs.h"

#include <sys/stat.h>

/* The path's last part is a file. What fails here shows when that is opened. */
static void make_parents(char *path)
{
	for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
		*slash = '\0';
		mkdir(path, 0777);
		*slash = '/';
	}
}

int log_open(FILE **log, const struct job *job, const struct process *process)
{
	const char *directory = job->plan->log_dir, *role = kvi_role_name(process->role);
	char *path;
	int length = process->role == KVL_ROLE_SCHEDULER
			     ? asprintf(&path, "%s/%s.log", directory, role)
			     : asprintf(&path, "%s/%s-%d.log", directory, role, process->rank);

	if (length < 0)
		return kvi_fail_memory("a log's name");
	if (process == job->processes)
		make_parents(path);
	*log = fopen(path, job->attempt > 1 ? "ae" : "we");
	int status = *log ? 0 : kvi_fail_errno("can't write the log %s", path);
	free(path);
	if (*log && job->attempt > 1) {
		fprintf(*log, "%s: attempt %d\n", job->plan->program, job->attempt);
		fflush(*log);
	}
	return status;
}
