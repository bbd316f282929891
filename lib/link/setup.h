/*
 * Making links. Every link begins as a socket to the lane, Unix for shm and TCP otherwise, on which
 * the worker proves the token and the two agree on terms.
 */
#pragma once

#include "link/rdma/rdma.h"
#include "net/auth.h"
#include "wire/control.h"

struct link_target {
	const struct control_lane *lane;
	const struct secret *secret;
	const struct rdma_devices *devices;
	uint32_t worker, incarnation;
	bool same_process;
};

/* A worker's side. It drives the poll group until data has gone there and back. */
int kvi_link_connect(struct poll_group *group, enum transport transport,
		     const struct link_target *target, struct link **link);

struct link_offer {
	const struct rdma_device *device; /* NULL for the reason in `no_device` */
	const struct failure *no_device;
	uint32_t inline_credit;
	bool same_process;
};

/* A lane's side, which doesn't block. Both take over the socket, and tell the worker of an error.
 */
int kvi_link_accept(struct poll_group *group, int socket, const struct link_hello *hello,
		    const struct link_offer *offer, struct link **link);
/* The reason is this thread's error. */
void kvi_link_refuse(int socket, int status);
