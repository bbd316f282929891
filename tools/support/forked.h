/*
 * Work that might block or crash, done in a child process and under a time limit. A command that
 * touches drivers and opens nodes only in this way can't hang.
 */
#pragma once

#include "base.h"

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
