/* Tells a forked child from its parent, with no system call and no pthread_atfork handler. */
#pragma once

#include <unistd.h>

#include "base/error.h"

struct fork_guard {
	volatile char *page; /* that the kernel wipes in a child; NULL on kernels before 4.14 */
	pid_t pid;
};

void kvi_fork_guard_open(struct fork_guard *guard);
void kvi_fork_guard_close(struct fork_guard *guard);

static inline int fork_guard_check(const struct fork_guard *guard)
{
	if (guard->page ? *guard->page : getpid() == guard->pid)
		return 0;
	return kvi_fail(-EPERM, "this node belongs to process %d; a forked child must open its own",
			(int)guard->pid);
}
