/* An engine's fixed memory for data on its way through, in slots of one size. */
#pragma once

#include "mem/region.h"
#include "sum/sum.h"

/* Eight inputs and a result of this size fit a core's L2 cache. */
#define MAX_SLOT_BYTES (128 * KiB)
#define MIN_POOL_BYTES (1 * MiB)

/* Enough for 256 inputs of 32 KiB, and the sum between passes. */
enum { MAX_CHUNK_SLOTS = 72 };

struct pool {
	struct region region;
	size_t slot_bytes;
	unsigned slot_count, free_count;
	char **free;
	char *unpacked; /* a group of compressed inputs, during one pass */
	char *carry;    /* the sum between the passes of a chunk that has no slots */
};

/*
 * Room for two chunks at a time that each fetch 32 KiB from every one of up to 256 links. It grows
 * beyond what a few links need only as far as is `affordable`.
 */
uint64_t kvi_pool_usual_bytes(unsigned links, uint64_t affordable);
/* It starts as zeros, and must be closed whatever this returns. No page is touched yet. */
int kvi_pool_open(struct pool *pool, uint64_t bytes);
void kvi_pool_close(struct pool *pool);
