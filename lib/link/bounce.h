/*
 * A link's bounce buffer: a little of the worker's memory that the lane can reach by itself, and
 * through which streamed buffers pass with one copy each way. The lane decides which part holds
 * what, and orders the worker to fill it or to drain it. The worker obeys in the order sent.
 *
 *   mapped   The lane's engine takes room, has it filled, sums from it and into it, and has it
 *            drained. The room is free once that order is sent, since its next use is a fill.
 *   device   The link takes room for each long transfer, which the device then reads or writes.
 *            Its next use may be a write, so the worker confirms drains too.
 *
 * A link that has none, or no room in it, streams in frames.
 */
#pragma once

#include "base/list.h"
#include "mem/region.h"
#include "wire/frame.h"

struct link;
struct link_nic;

/* Room is counted in this many units, a bit for each. */
enum { BOUNCE_UNITS = 64 };

struct bounce_room {
	uint32_t offset, bytes;
};

struct bounce {
	struct frame_bounce offer; /* its size is 0 until there is one */

	/* A worker's. */
	enum { BOUNCE_UNTRIED, BOUNCE_MADE, BOUNCE_SETTLED } state;
	struct region *region;
	struct link_nic *nic; /* that it is registered with, or NULL */
	struct frame_copied owed;
	size_t owed_bytes;

	/* A lane's. */
	uint64_t used;
	struct list roomless, unordered, filling; /* transfers */
	struct bounce_room *draining;             /* BOUNCE_UNITS of them, used in turn */
	uint64_t drains_ordered, drains_confirmed;
};

/* A worker, before it sends a request with a streamed buffer. Only the first call costs. */
void kvi_bounce_offer(struct link *link);

/* A lane's, on a link that maps. */
bool kvi_bounce_has_room(const struct bounce *bounce, size_t bytes);
bool kvi_bounce_take(struct bounce *bounce, size_t bytes, struct bounce_room *room);
void kvi_bounce_give(struct bounce *bounce, struct bounce_room room);
