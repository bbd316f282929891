/* One of a job's processes, as its agent starts it. */
#pragma once

#include <sys/ioctl.h>

#include "packet.h"

/* The built-in scheduler's descriptor for saying that every node has joined. */
#define READY_FD 3

/* In memory that forks share, so that the child can say why its exec failed. */
struct child {
	int index; /* in the job */
	int flags; /* enum spawn_flag */
	pid_t pid; /* 0 once it has ended */
	int start_errno;
	/* The agent's ends, which don't block; -1 for those that it doesn't have. */
	int output_fds[CHANNEL_COUNT], input_fd, ready_fd;
};

/* The strings are those of ORDER_SPAWN. Sets pid, or else start_errno. */
void child_start(struct child *child, char **strings, const struct winsize *window);
