/*
 * An array of equal units on the lane's NUMA node, charged to the server's budget. It lies in
 * chunks, so growing or shrinking it takes no longer as it gets large. New memory is zeros.
 */
#pragma once

#include "store/context.h"

struct column {
	char **chunks; /* NULL while it has no memory */
	size_t chunk_count;
	size_t last_bytes; /* of the last chunk; the others are full */
	size_t unit_bytes;
	unsigned shift; /* a full chunk has 2 to this power of units */
};

struct column kvi_column_chunked(size_t unit_bytes);
/* One whose units are contiguous, and which has no room to spare. */
struct column kvi_column_whole(size_t unit_bytes);

/* An address holds until the column is resized. */
static inline void *column_at(const struct column *column, uint64_t unit)
{
	return column->chunks[unit >> column->shift] +
	       (unit & ((UINT64_C(1) << column->shift) - 1)) * column->unit_bytes;
}

/* NULL if it has no memory. */
static inline void *column_at_if_any(const struct column *column, uint64_t unit)
{
	return column->chunks ? column_at(column, unit) : NULL;
}

/* What it has, and what it would have with room for so many units. */
uint64_t kvi_column_bytes(const struct column *column);
uint64_t kvi_column_bytes_for(const struct column *column, uint64_t units);

enum { MAX_COLUMNS = 16 }; /* that grow together */

struct column_demand {
	struct column *column;
	uint64_t units;
};

/*
 * Gives all the columns room for their units, or fails with -ENOMEM and leaves them as they were.
 * `what` is for that message. If it is NULL they were promised, and may overdraw the budget.
 */
int kvi_columns_grow(const struct store_context *context, const struct column_demand *demands,
		     size_t count, const char *what);
/* Frees some of the room that is well beyond these units. True if there is more to free. */
bool kvi_column_trim(const struct store_context *context, struct column *column, uint64_t units);
void kvi_column_free(const struct store_context *context, struct column *column);
