/* A random sequence of calls on overlapping groups, each checked. */
#pragma once

#include "harness.h"

struct group_sequence {
	uint64_t seed;
	int steps;
	size_t max_bytes;
	/* For a job that may fail. Gets the first failure, while kvl_error() has its text. */
	void (*failed)(struct process *self, int status);
	void (*await_late_writes)(void);
};

/* Every worker calls it with the same plan. Returns the first failure. */
int run_group_sequence(struct process *self, const struct group_sequence *plan);
