/*
 * Making links. Every link begins as a socket to the lane, Unix within a host and TCP otherwise, on
 * which the worker proves the token and the two agree on terms.
 */
#pragma once

#include "base/stopwatch.h"
#include "link/link.h"
#include "link/pairing.h"
#include "net/auth.h"
#include "wire/control.h"

/* The lock over a poll group that another thread drives while a link is made. */
struct link_guard {
	void (*release)(struct link_guard *guard);
	/* Takes the lock. -ECANCELED if the link is no longer wanted. */
	int (*acquire)(struct link_guard *guard);
};

/* Makes a worker's links, and remembers what has failed. The caller zeroes the last fields. */
struct link_connector {
	struct poll_group *group;
	struct link_devices *devices;
	struct pairing *pairing; /* which a worker's connectors use one after the other */
	struct stopwatch *stopwatch;
	const struct secret *secret;
	const char *host; /* this one's name */
	uint32_t worker, incarnation;
	struct link_guard *guard; /* NULL if the poll group is the caller's alone */

	bool told_of_fallback[TRANSPORT_COUNT];
	bool told_of_retry, told_of_spare;
	/* Of the last attempt, if it came as far as choosing them. */
	struct phrase ports;
	bool is_by_spare;
};

/* For a worker at that place among its host's. */
struct pairing_limits kvi_link_pairing_limits(const struct options *options, unsigned place);

struct link_target {
	const struct control_lane *lane;
	const char *name; /* its node's, for messages */
	bool same_host, same_process;
	bool is_worker; /* which listens as a lane does */
	unsigned turn;  /* of this link among its host's, which take the host's ports in turn */
};

/*
 * A worker's side. Takes the best link that the options allow and that works, and logs the cause of
 * a fallback. It returns when data has gone there and back. With a guard it releases the lock to
 * wait; without, it drives the poll group.
 */
int kvi_link_connect(struct link_connector *connector, const struct link_target *target,
		     struct link **link);

struct link_offer {
	const struct link_devices *devices;
	int device; /* the lane's, or -1 if there is none */
	uint32_t inline_credit;
	bool same_process, between_workers;
};

/* A lane's side. Both take over the socket, and tell the worker of an error. */
int kvi_link_accept(struct poll_group *group, int socket, const struct link_hello *hello,
		    const struct link_offer *offer, struct link **link);
/* The reason is this thread's error. */
void kvi_link_refuse(int socket, int status);

/* Whether a lane will map the buffers of the workers on its own host, under these options. */
bool kvi_links_map_on_host(const struct options *options);
/* The one that is tried later. `a` may be TRANSPORT_AUTO, for none. */
enum transport kvi_transport_slower(enum transport a, enum transport b);
