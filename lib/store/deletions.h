/*
 * The ids that a table has lately deleted or let expire, for readers that keep a copy of it. It
 * forgets the oldest, and a reader that needs those must start afresh.
 */
#pragma once

#include "base/list.h"
#include "mem/budget.h"

enum { DELETIONS_PER_BLOCK = 2048 };

struct deletion_block {
	struct list node;
	uint64_t first; /* how many deletions came before it */
	size_t count;
	uint64_t base, newest; /* steps */
	uint64_t ids[DELETIONS_PER_BLOCK];
	int32_t offsets[DELETIONS_PER_BLOCK]; /* from `base`, and in no order */
};

struct deletions {
	struct budget *budget;
	struct list blocks;                        /* oldest first */
	const struct deletion_block *last_scanned; /* or NULL */
	uint64_t total;                            /* that there have ever been */
	uint64_t horizon; /* it has every deletion of a later step than this */
};

static inline uint64_t deletion_step(const struct deletion_block *block, size_t at)
{
	return block->base + (uint64_t)(int64_t)block->offsets[at];
}

static inline uint64_t deletions_bytes_for(uint64_t count)
{
	return div_up(count, DELETIONS_PER_BLOCK) * sizeof(struct deletion_block);
}

void kvi_deletions_init(struct deletions *deletions, struct budget *budget);
/* Forgets them all. */
void kvi_deletions_clear(struct deletions *deletions);

/* It keeps more for a table with more `rows`. With no memory it forgets, and so can't fail. */
void kvi_deletions_add(struct deletions *deletions, uint64_t id, uint64_t step, uint64_t rows);
