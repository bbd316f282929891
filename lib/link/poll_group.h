/*
 * The event loop of one lane or one worker, with all of its links. Nothing here locks: one thread
 * at a time may use a poll group, except where a call says otherwise.
 *
 * A turn of the loop polls, handles the transfers that have finished, and flushes. To sleep, arm
 * the poll group, and if that finds nothing to do, wait and dispatch.
 */
#pragma once

#include <sys/epoll.h>

#include "base/list.h"
#include "base/log.h"

struct link_handler;
struct rdma;

/* A descriptor in the poll group's epoll set. */
struct fd_poller {
	void (*ready)(struct fd_poller *poller, uint32_t events);
};

/* Something that is polled in memory, with no system call: a ring or a completion queue. */
struct poller {
	struct list node;
	bool (*poll)(struct poller *poller); /* true if it found anything */
	/* Asks for a descriptor to wake the poll group on news. It is polled once more afterwards.
	 */
	void (*arm)(struct poller *poller);
	void (*disarm)(struct poller *poller); /* optional */
};

struct reactor_events {
	struct epoll_event items[64];
	int count;
};

struct poll_group {
	const struct options *options;
	const struct logger *logger;
	const struct link_handler *handler;
	unsigned link_count;   /* that it will have: they share its budgets */
	uint64_t memlock;      /* that its rings may pin */
	uint64_t peer_timeout; /* the job's, which may be shorter than the option */

	int epoll;
	int doorbell; /* an eventfd, which shm peers ring too */
	struct list pollers;
	struct list dirty;    /* links with something to flush */
	struct list finished; /* transfers, for the owner to take */
	struct reactor_events *dispatching;
	unsigned socket_links; /* whose data only epoll reveals */
	unsigned turns;
	bool armed;
	struct rdma *rdma; /* NULL until a link needs it */
};

/* The caller has set the fields before `epoll`. Close the poll group whatever this returns. */
int kvi_poll_group_open(struct poll_group *group);
/* After every link is closed, and every region is unpinned. */
void kvi_poll_group_close(struct poll_group *group);

int kvi_poll_group_watch(struct poll_group *group, int fd, uint32_t events,
			 struct fd_poller *poller);
void kvi_poll_group_rewatch(struct poll_group *group, int fd, uint32_t events,
			    struct fd_poller *poller);
/* The poller isn't called again, even for events already collected. */
void kvi_poll_group_unwatch(struct poll_group *group, int fd, struct fd_poller *poller);

/* Returns whether anything happened. */
bool kvi_poll_group_poll(struct poll_group *group);
void kvi_poll_group_flush(struct poll_group *group);

/* False if there turned out to be work, and the caller must not sleep. */
bool kvi_poll_group_arm(struct poll_group *group);
/* Any thread. */
void kvi_poll_group_wait(const struct poll_group *group, uint64_t deadline,
			 struct reactor_events *events);
/* Any thread. Like kvi_poll_group_wait, but leaves the events for whoever drives the poll group
 * next. */
void kvi_poll_group_await_events(const struct poll_group *group, uint64_t deadline);
/* Handles the events, and polls the pollers. Returns whether anything happened. */
bool kvi_poll_group_dispatch(struct poll_group *group, struct reactor_events *events);
/* Arms, waits and dispatches. */
void kvi_poll_group_sleep(struct poll_group *group, uint64_t deadline);

/* Any thread, or another process: ends the current or the next wait of the doorbell's poll group.
 */
void kvi_doorbell_ring(int doorbell);
