/*
 * The memory of a store of numbers. Its planes (the value, a master copy, the updater's states)
 * have the same units: the elements of a dense stripe, or a table's rows in order of arrival.
 * A call that returns false has run out of memory, and has set the error.
 */
#pragma once

#include "store/store.h"

struct planes {
	struct store store;
	char *data[PLANE_COUNT]; /* NULL where there is none */
	unsigned set;            /* bit i: it has plane i, even if that is still empty */
	uint64_t units, capacity;
	uint64_t charged_units; /* the capacity beyond these is never touched, and so is free */
	uint64_t charged_bytes;
	unsigned overhead; /* what a unit costs beside its planes */

	struct updater updater;
	const struct custom_updater *custom;
	uint64_t step;
};

static inline struct planes *planes_of(const struct store *store)
{
	return container_of(store, struct planes, store);
}

static inline size_t plane_bytes(const struct planes *planes, enum plane plane, uint64_t units)
{
	return units * plane_unit_bytes(&planes->store.spec, plane);
}

static inline char *plane_at(const struct planes *planes, enum plane plane, uint64_t unit)
{
	char *start = planes->data[plane];

	return start ? start + plane_bytes(planes, plane, unit) : NULL;
}

/* Zeroed memory that can grow, on the lane's NUMA node. */
bool kvi_plane_resize(const struct store_context *context, char **plane, size_t bytes,
		      size_t new_bytes);
/* Makes the charge to the budget that of these planes with so many units. Less never fails. */
bool kvi_planes_charge(struct planes *planes, unsigned set, uint64_t units, const char *what);
bool kvi_planes_add(struct planes *planes, enum plane plane);
void kvi_planes_drop(struct planes *planes, enum plane plane);
bool kvi_planes_reserve(struct planes *planes, uint64_t units);

/* A state that the updater lacks reads as zeros, which is how it would start. */
void kvi_planes_read(const struct planes *planes, enum plane plane, struct span units, char *to);
/* The master copy sets the value too. */
void kvi_planes_write(const struct planes *planes, enum plane plane, struct span units,
		      const char *from);
/* After units of the value were replaced. */
void kvi_planes_refresh_master(const struct planes *planes, struct span units);
