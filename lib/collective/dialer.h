/*
 * Dials other workers, one at a time. Setting a link up blocks, so it has a thread of its own,
 * which holds the node's lock only while it uses the poll group.
 */
#pragma once

#include "cluster/control_client.h"
#include "link/setup.h"
#include "request/lock.h"

struct dialer {
	/* Set before kvi_dialer_init. */
	struct node_lock *lock;
	struct control_client *control;
	struct poll_group *group;
	struct link_devices *devices;
	struct pairing *pairing;
	/* Unless the dial was cancelled. With no link, this thread's error says why. */
	void (*ended)(struct dialer *dialer, unsigned rank, struct link *link);

	struct list dials; /* the first is under way */
	struct link_guard guard;
	struct link_connector connector;
	struct thread thread;
	bool is_busy;    /* the thread has yet to end */
	int interrupter; /* an eventfd, which is readable while the first dial is cancelled */
};

void kvi_dialer_init(struct dialer *dialer);
/* Without the lock, and after kvi_dialer_stop. */
void kvi_dialer_destroy(struct dialer *dialer);

/* `why_no_port` is the peer's explanation, if its address has none. */
int kvi_dialer_add(struct dialer *dialer, const struct control_contact *invitation,
		   const char *why_no_port);
/* Harmless if that worker isn't dialled. */
void kvi_dialer_cancel(struct dialer *dialer, unsigned rank);
/* Cancels all. */
void kvi_dialer_stop(struct dialer *dialer);
