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

/* `freed` is the position before which the ring may be overwritten. NULL if there is no room. */
void *kvi_ring_reserve(struct ring *ring, uint64_t freed, size_t bytes);

/* Hands the link its next frame, which must end by `written`. A wrap may move past that. */
void kvi_ring_deliver(struct ring *ring, struct link *link, uint64_t written);
