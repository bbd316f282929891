/*
 * The memory of a store of numbers. Its planes (the value, a master copy, the updater's states)
 * have the same units: the elements of a dense stripe, which are contiguous, or a table's rows.
 */
#pragma once

#include "store/column.h"
#include "store/store.h"

struct planes {
	struct store store;
	struct column data[PLANE_IDS];
	unsigned set; /* bit i: it has plane i, even if that is still empty */
	uint64_t capacity;

	struct updater updater;
	const struct custom_updater *custom;
	uint64_t step;
	uint64_t resets;        /* how often the state has been forgotten */
	struct column reserved; /* bytes that are set aside for the next updater's state */
	bool *reservers;        /* by rank: who asked for them. NULL if nobody has */
};

static inline struct planes *planes_of(const struct store *store)
{
	return container_of(store, struct planes, store);
}

static inline bool planes_have(const struct planes *planes, enum plane plane)
{
	return planes->set >> plane & 1;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares a variable */
#define for_each_plane(plane_, set)                                                                \
	for (enum plane plane_ = 0; plane_ < PLANE_IDS; plane_++)                                  \
		if ((set) >> plane_ & 1)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline size_t plane_bytes(const struct planes *planes, enum plane plane, uint64_t units)
{
	return units * planes->data[plane].unit_bytes;
}

/* NULL if there is no such plane. */
static inline char *plane_at(const struct planes *planes, enum plane plane, uint64_t unit)
{
	return column_at_if_any(&planes->data[plane], unit);
}

/* With no planes yet. */
void kvi_planes_init(struct planes *planes);
/* `what` is as for kvi_columns_grow. */
int kvi_planes_add(struct planes *planes, enum plane plane, const char *what);
void kvi_planes_drop(struct planes *planes, enum plane plane);
/* What these planes take at its capacity. */
uint64_t kvi_planes_bytes(const struct planes *planes, unsigned set);

/* Of a table, these take one unit at a time. A state that the updater lacks reads as zeros. */
void kvi_planes_read(const struct planes *planes, enum plane plane, struct span units, char *to);
/* The master copy sets the value too. */
void kvi_planes_write(const struct planes *planes, enum plane plane, struct span units,
		      const char *from);
/* After units of the value were replaced. */
void kvi_planes_refresh_master(const struct planes *planes, struct span units);
