/*
 * The event loop of every thread that waits for input: descriptors, memory that is polled, and a
 * doorbell. Nothing here locks: one thread at a time may use a reactor, except where a call says
 * otherwise.
 */
#pragma once

#include <sys/epoll.h>

#include "base/list.h"

/* Watches one descriptor. Events are epoll's. */
struct fd_poller {
	void (*ready)(struct fd_poller *poller, uint32_t events);
};

/* Watches memory, with no system call: a ring or a completion queue. */
struct poller {
	struct list node;                    /* on the reactor's `pollers` */
	bool (*poll)(struct poller *poller); /* true if it found anything */
	/* Asks for a descriptor to show any later news. It is polled once more afterwards. */
	void (*arm)(struct poller *poller);
	void (*disarm)(struct poller *poller); /* optional */
};

struct reactor_events {
	struct epoll_event items[64];
	int count;
};

struct reactor {
	int epoll;
	int doorbell; /* an eventfd, which another process may be given */
	struct list pollers;
	struct reactor_events *dispatching;
	bool armed;
	/* Events that were waited for without the owner's lock are stale if this has changed. */
	unsigned unwatched;
};

/* Closing is harmless on a zeroed reactor, and on one that failed to open. */
int kvi_reactor_open(struct reactor *reactor);
void kvi_reactor_close(struct reactor *reactor);

/* With `poller` NULL, an event only ends the wait. */
int kvi_reactor_watch(struct reactor *reactor, int fd, uint32_t events, struct fd_poller *poller);
void kvi_reactor_rewatch(struct reactor *reactor, int fd, uint32_t events,
			 struct fd_poller *poller);
/* The poller isn't called again, even for the events being dispatched, so it may be freed. */
void kvi_reactor_unwatch(struct reactor *reactor, int fd, struct fd_poller *poller);

/* Before a wait, if there are pollers. False if one found work, and the caller must not sleep. */
bool kvi_reactor_arm(struct reactor *reactor);
/* Any thread. A deadline of 0 doesn't wait. */
void kvi_reactor_wait(const struct reactor *reactor, uint64_t deadline,
		      struct reactor_events *events);
/* Any thread. Waits likewise, but leaves the events for whoever drives the reactor next. */
void kvi_reactor_await_events(const struct reactor *reactor, uint64_t deadline);
/* Polls the pollers, and handles the events. Returns whether anything happened. */
bool kvi_reactor_dispatch(struct reactor *reactor, struct reactor_events *events);
/* Waits and dispatches. */
bool kvi_reactor_run(struct reactor *reactor, uint64_t deadline);

/* Any thread, or another process: ends the current or the next wait of the doorbell's reactor. */
void kvi_doorbell_ring(int doorbell);
