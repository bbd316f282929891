/* An observer writes only under a lease, which a checkpoint recalls; see cluster/observers.c. */
#pragma once

#include "cluster/control_client.h"

struct write_lease {
	struct control_client *control;
	enum lease state;
	unsigned writes; /* under way */
	bool was_used;   /* since the last look */
	uint64_t next_look;
};

/* For one write. If false, it must wait, and try again after the next order or return. */
bool kvi_lease_acquire(struct write_lease *lease);
/* True if that returned a lease which had been recalled. */
bool kvi_lease_release(struct write_lease *lease);
/* A grant or a recall. False if it makes no sense. */
bool kvi_lease_take_order(struct write_lease *lease, bool granted);
/* Returns a lease that has been idle. Gives the time at which to call this again. */
uint64_t kvi_lease_watch(struct write_lease *lease);
