/*
 * One end of a ring of frames, for RDMA and shm. Positions count bytes for ever. A frame starts on
 * a multiple of 8 and is never split: if it doesn't fit before the end, FRAME_WRAP skips the rest.
 */
#pragma once

#include "link/driver.h"

enum { FRAME_ALIGNMENT = 8 };

struct ring {
	char *base;
	uint32_t size;      /* a power of two */
	uint64_t position;  /* of the next frame to write, or to read */
	uint64_t last_wrap; /* the writer's: where it last put FRAME_WRAP */
};

static inline uint32_t ring_offset(const struct ring *ring, uint64_t position)
{
	return position & (ring->size - 1);
}

/* Whether a frame has room with no wrap. What lies before `freed` may be overwritten. */
static inline bool ring_fits(const struct ring *ring, uint64_t freed, size_t bytes)
{
	return max_u64(ring_offset(ring, ring->position), ring->position - freed) +
		       round_up(bytes, FRAME_ALIGNMENT) <=
	       ring->size;
}

/* For a frame that fits. */
static inline void *ring_take(struct ring *ring, size_t bytes)
{
	char *room = ring->base + ring_offset(ring, ring->position);

	ring->position += round_up(bytes, FRAME_ALIGNMENT);
	return room;
}

/* Wraps if need be. NULL if there is no room. */
void *kvi_ring_reserve(struct ring *ring, uint64_t freed, size_t bytes);

/* Hands the link its next frame, which must end by `written`. A wrap may move past that. */
static inline void ring_deliver(struct ring *ring, struct link *link, uint64_t written)
{
	const char *start = ring->base + ring_offset(ring, ring->position);
	size_t until_end = ring->size - ring_offset(ring, ring->position);
	/* Read once: the peer could change it between the check and the use. */
	const struct frame frame = *(const volatile struct frame *)start;
	size_t taken = round_up(sizeof(frame) + frame.bytes, FRAME_ALIGNMENT);

	if (taken > min_u64(until_end, written - ring->position)) {
		kvi_link_fail(link, -EPROTO, "it sent a frame of %u bytes that overruns the ring",
			      frame.bytes);
	} else if (frame.type == FRAME_WRAP) {
		ring->position += until_end;
	} else {
		kvi_link_receive(link, frame, start + sizeof(frame));
		ring->position += taken;
	}
}
