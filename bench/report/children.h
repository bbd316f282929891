/* The processes that one member runs for one measurement. They end when it does. */
#pragma once

#include <poll.h>

#include "support/subprocess.h"

struct children {
	struct subprocess *items;
	struct pollfd *stderrs; /* one for each item */
	int count, running;
	int output;             /* a file that is the stdout of all */
	struct failure failure; /* the first, with the child's last words */
};

/* A failure of this or of children_start is kept, as that of a child is. */
void children_init(struct children *children, int capacity);
/* The environment is ours without what describes a job, and with `variables`. */
void children_start(struct children *children, const struct words *command,
		    const struct words *variables);
/* Returns when all have ended, or at the deadline. */
void children_wait(struct children *children, uint64_t deadline);
/* Stops those that remain. Returns what they all printed, to be freed, or NULL. */
char *children_finish(struct children *children);
