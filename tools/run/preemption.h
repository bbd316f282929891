/* An agent's part in a pre-emption: which processes get the signal, and when they have all gone. */
#pragma once

#include "child.h"

struct preemption {
	uint32_t delivered; /* a bit for each signal */
	pid_t *awaited;     /* those that got one */
	size_t awaited_count;
};

/* Each signal is delivered once, since a manager may send it to the launcher and to every agent. */
void preemption_deliver(struct preemption *preemption, int signal_number,
			const struct child *children, int count);
bool preemption_awaits(const struct preemption *preemption, pid_t pid);
/* Whether every worker has ended, and every process that got a signal. */
bool preemption_is_over(const struct preemption *preemption, const struct child *children,
			int count);
