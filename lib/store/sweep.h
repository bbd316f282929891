/*
 * Frees the rows and candidates that have expired. It goes round each index from the last unit to
 * the first, since a removal moves the last unit, which it has then seen already.
 */
#pragma once

#include "store/rows.h"

/* Starts as zeros. */
struct sweep {
	struct sweep_hand {
		uint64_t place; /* the units below this are still to come in its lap */
		uint64_t due;   /* how many it is to look at now */
	} rows, candidates;
};

/* A step's share of a lap. */
void kvi_sweep_plan_step(struct sweep *sweep, const struct rows *rows);
void kvi_sweep_plan_lap(struct sweep *sweep, const struct rows *rows);

struct swept {
	size_t seen, removed;
};

/* Does a little of what was planned. It has seen nothing if that is done. */
struct swept kvi_sweep_run(struct sweep *sweep, struct rows *rows, size_t most_removed);
