/* A job of one scheduler and one lane, whose processes tell the test where they listen. */
#pragma once

#include "base/clock.h"
#include "net/auth.h"
#include "support.h"

enum listener {
	SCHEDULER_TCP,
	LANE_TCP,
	LANE_UNIX,
	ACCEPTOR_COUNT,
	STATUS_UNIX = ACCEPTOR_COUNT,
	LISTENER_COUNT
};

/* The job's shared memory. */
struct listeners {
	struct address addresses[LISTENER_COUNT];
	struct secret secrets[ACCEPTOR_COUNT]; /* known once the job has started */
};

/* Each returns when that node listens. A server does once every node has joined. */
struct process *spawn_listed_scheduler(struct job *job);
struct process *spawn_listed_server(struct job *job);

/* Worker 0 sums, and waits. The test posts "go on" for it to check the value and sum again. */
struct job *create_listed_job(void);
/* Returns when worker 0 is waiting. The job is elastic, with one rank free. */
struct job *start_listed_job(void);
void finish_listed_job(struct job *job);

static inline uint64_t soon(void)
{
	return clock_now() + 60 * SECOND;
}

int connect_to(const struct job *job, enum listener listener);
/*
 * Reads past whatever the other end still says, closes the socket, and returns how much that was.
 */
size_t await_hang_up(int fd);
