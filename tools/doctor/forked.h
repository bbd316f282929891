/*
 * Work that might block or crash, done in a child process and under a time limit. The doctor itself
 * touches no driver and opens no node, which is why it can't hang.
 */
#pragma once

#include <sys/types.h>

#include "base/util.h"

struct forked {
	pid_t pid; /* 0 unless it has been started */
	int fd;    /* readable when the answer has come, or never will */
	uint64_t time_limit, deadline;
};

/* `work` gives its answer to forked_reply, and may go on after that. It dies with this process. */
int forked_start(struct forked *call, void (*work)(const void *task, int fd), const void *task,
		 uint64_t time_limit);
void forked_reply(int fd, const void *answer, size_t bytes);
/* After an error the forked call has been stopped. */
int forked_receive(struct forked *call, void *answer, size_t bytes);
/* Harmless on one that isn't running. */
void forked_stop(struct forked *call);

/* All of the above, in turn. */
int forked_run(void (*work)(const void *task, int fd), const void *task, uint64_t time_limit,
	       void *answer, size_t bytes);

/* Waits for any child until the deadline, and then kills it. Returns its wait status. */
int end_child(pid_t pid, uint64_t deadline);
