/* What a process holds. */
#pragma once

#include <glob.h>

#include "../faults/support.h"

struct usage {
	long private_kib, shared_kib; /* resident */
	int descriptors;
};

static inline struct usage usage_of(const struct process *process)
{
	glob_t found;

	CHECK_OK(glob(formatted("/proc/%d/fd/*", process->pid), 0, NULL, &found));

	struct usage usage = {process_status_kib(process->pid, "RssAnon"),
			      process_status_kib(process->pid, "RssShmem"), (int)found.gl_pathc};

	globfree(&found);
	return usage;
}
