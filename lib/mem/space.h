/*
 * Memory for blocks of any size that come and go, and can be moved unless they are pinned. It lies
 * in zones, which are registered regions, and which count against a budget.
 *
 * A block goes in the smallest gap that holds it, and a large one gets a zone to itself. A zone
 * that has emptied is a spare for a while, since the next version of its block is probably on its
 * way.
 *
 * One thread uses a space. Mapping and unmapping are slow, so another does that: it makes the zones
 * to add, and unmaps the retired ones.
 */
#pragma once

#include "base/tree.h"
#include "mem/budget.h"
#include "mem/region.h"

/* A lane moves this much in about 10 ms. */
#define MAX_SHARED_ZONE (64 * MiB)

struct space_block {
	char *start;             /* on a cache line; NULL if it is empty */
	uint64_t bytes;          /* rounded up to that */
	struct space_zone *zone; /* NULL likewise */
	struct list node;        /* in the order of addresses */
	struct tree_node gap;    /* whose key is the number of free bytes after it */
	unsigned pins;
};

struct space_zone {
	struct region region;
	struct list node;
	struct space_block head; /* of no bytes, before the others */
	uint64_t used;
	unsigned pins;
	unsigned idle_ticks;
	uint64_t slid_in;  /* the last pass of compaction to close its gaps */
	bool is_dedicated; /* to one block at a time */
	bool is_open;      /* its gaps are in the space's tree */
	bool is_scattered; /* it may have a gap before a block */
};

struct space {
	struct budget *budget;
	struct tree gaps;
	struct list zones, spares, retired;
	uint64_t size, used, spare_bytes; /* the size includes the spares */
};

void kvi_space_init(struct space *space, struct budget *budget);
/* Retires every zone, whatever is in it. */
void kvi_space_close(struct space *space);

/* Takes over all the zones of another, with their blocks. */
void kvi_space_absorb(struct space *space, struct space *other);

/* False if it takes another zone. */
bool kvi_space_take(struct space *space, struct space_block *block, uint64_t bytes);
void kvi_space_give(struct space *space, struct space_block *block);

static inline void space_pin(struct space_block *block)
{
	block->pins++;
	if (block->zone)
		block->zone->pins++;
}

static inline void space_unpin(struct space_block *block)
{
	block->pins--;
	if (block->zone)
		block->zone->pins--;
}

/* Its gaps are far more than its blocks need, or more than the budget has left for anything else.
 */
static inline bool space_is_wasteful(const struct space *space)
{
	uint64_t gaps = space->size - space->spare_bytes - space->used;

	return gaps > HUGE_PAGE_BYTES &&
	       (gaps > space->used + MAX_SHARED_ZONE || gaps > kvi_budget_left(space->budget));
}

static inline bool space_needs_ticks(const struct space *space)
{
	return space->spare_bytes || space_is_wasteful(space);
}

/* Each second. Retires the spares that aren't worth their memory, and a zone if it is wasteful. */
void kvi_space_tick(struct space *space);
/* False if there were none. */
bool kvi_space_retire_spares(struct space *space);
/*
 * One step towards retiring a zone, which moves at most a zone's bytes. False if no more can be
 * done in this pass, whose number is greater than any before.
 */
bool kvi_space_compact(struct space *space, uint64_t pass);

/* Any thread: a zone for a block of that size, in a space of this one. Its pages are untouched. */
int kvi_space_map_zone(struct budget *budget, uint64_t space_size, uint64_t block_bytes,
		       struct space_zone **made);
void kvi_space_add_zone(struct space *space, struct space_zone *zone);
/* Any thread: for one from the list of the retired. The budget has had it back already. */
void kvi_space_unmap_zone(struct space_zone *zone);
