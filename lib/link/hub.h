/*
 * The event loop of one lane or one worker, with all of its links. Nothing here locks: one thread
 * at a time may use a hub, except where a call says otherwise.
 *
 * A turn of the loop polls, handles the transfers that have finished, and flushes. To sleep, arm
 * the hub, and if that finds nothing to do, wait and dispatch.
 */
#pragma once

#include <sys/epoll.h>

#include "base/list.h"
#include "base/log.h"

struct link_handler;
struct rdma;

/* A descriptor in the hub's epoll set. */
struct watcher {
	void (*ready)(struct watcher *watcher, uint32_t events);
};

/* Something that is polled in memory, with no system call: a ring or a completion queue. */
struct source {
	struct list node;
	bool (*poll)(struct source *source); /* true if it found anything */
	/* Asks for a descriptor to wake the hub on news. It is polled once more afterwards. */
	void (*arm)(struct source *source);
	void (*disarm)(struct source *source); /* optional */
};

struct hub_events {
	struct epoll_event items[64];
	int count;
};

struct hub {
	const struct options *options;
	const struct logger *logger;
	const struct link_handler *handler;
	unsigned link_count;   /* that it will have: they share its budgets */
	uint64_t memlock;      /* that its rings may pin */
	uint64_t peer_timeout; /* the job's, which may be shorter than the option */

	int epoll;
	int doorbell; /* an eventfd, which shm peers ring too */
	struct list sources;
	struct list dirty;    /* links with something to flush */
	struct list finished; /* transfers, for the owner to take */
	struct hub_events *dispatching;
	unsigned socket_links; /* whose data only epoll reveals */
	unsigned turns;
	bool armed;
	struct rdma *rdma; /* NULL until a link needs it */
};

/* The caller has set the fields before `epoll`. Close the hub whatever this returns. */
int kvi_hub_open(struct hub *hub);
/* After every link is closed, and every region is unpinned. */
void kvi_hub_close(struct hub *hub);

int kvi_hub_watch(struct hub *hub, int fd, uint32_t events, struct watcher *watcher);
void kvi_hub_rewatch(struct hub *hub, int fd, uint32_t events, struct watcher *watcher);
/* The watcher isn't called again, even for events already collected. */
void kvi_hub_unwatch(struct hub *hub, int fd, struct watcher *watcher);

/* Returns whether anything happened. */
bool kvi_hub_poll(struct hub *hub);
void kvi_hub_flush(struct hub *hub);

/* False if there turned out to be work, and the caller must not sleep. */
bool kvi_hub_arm(struct hub *hub);
/* Any thread. */
void kvi_hub_wait(const struct hub *hub, uint64_t deadline, struct hub_events *events);
/* Any thread. Like kvi_hub_wait, but leaves the events for whoever drives the hub next. */
void kvi_hub_await_events(const struct hub *hub, uint64_t deadline);
/* Handles the events, and polls the sources. Returns whether anything happened. */
bool kvi_hub_dispatch(struct hub *hub, struct hub_events *events);
/* Arms, waits and dispatches. */
void kvi_hub_sleep(struct hub *hub, uint64_t deadline);

/* Any thread, or another process: ends the current or the next wait of the doorbell's hub. */
void kvi_doorbell_ring(int doorbell);
