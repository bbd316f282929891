/*
 * Finds the unit of an id. The units are 0 to count - 1, with no gaps, and each costs 20 bytes.
 *
 * It is a linear hash with chains: there are about as many buckets as units, and one bucket is
 * split or merged for each unit that comes or goes. So it is never rebuilt, and its memory follows
 * its count. In a large index every link is a cache miss, so ids are looked up in batches.
 */
#pragma once

#include "store/column.h"

/* A batch waits for memory once for each link of its longest chain, however few ids are left. */
enum { INDEX_BATCH = 512 };
#define NO_ROW UINT32_MAX
#define MAX_UNITS (NO_ROW - 1)

struct row_header {
	uint64_t id;
	uint32_t stamp; /* the owner's */
	uint32_t next;  /* in its bucket, or NO_ROW */
};

/* The owner gives `headers` room for the units, and `heads` for index_heads_for them. */
struct row_index {
	struct column headers, heads;
	uint64_t count;
	uint64_t buckets;
	uint64_t mask; /* one less than the least power of two that is `buckets` or more */
	uint64_t salt;
};

void kvi_index_init(struct row_index *index);

static inline void index_clear(struct row_index *index)
{
	index->count = index->buckets = index->mask = 0;
}

static inline uint64_t index_heads_for(const struct row_index *index, uint64_t units)
{
	return max_u64(units, index->buckets);
}

static inline struct row_header *index_header(const struct row_index *index, uint64_t unit)
{
	return column_at(&index->headers, unit);
}

/* NO_ROW where there is none. At most INDEX_BATCH. It leaves their chains in the cache. */
void kvi_index_find_batch(const struct row_index *given, const uint64_t *ids, size_t count,
			  uint32_t *units);
uint32_t kvi_index_find(const struct row_index *index, uint64_t id);

/* For an id that it lacks. Returns the unit, which is the last. */
uint32_t kvi_index_add(struct row_index *index, uint64_t id, uint32_t stamp);
/* The last unit takes its place, and the owner must do the same to what it keeps by unit. */
void kvi_index_remove(struct row_index *index, uint32_t unit);
/* Fetches what so many removals will move. */
void kvi_index_prepare_removals(const struct row_index *index, size_t count);
/* After each batch of those: brings the number of buckets back to that of the units. */
void kvi_index_balance(struct row_index *index);
