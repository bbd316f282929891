/*
 * Frees the rows and candidates that have expired. It goes round each index from the last unit to
 * the first, since a removal moves the last unit, which it has then seen already. It passes over
 * the units of a floor that is young enough, so a lap costs little beyond what it frees.
 */
#pragma once

#include "store/rows.h"

/* Starts as zeros. */
struct sweep {
	struct sweep_hand {
		uint64_t place; /* the floors below this are still to come in its lap */
		uint64_t due;   /* how many it is to look at now */
		uint64_t quota; /* and how many units it may remove */
	} rows, candidates;
};

/* A step's share of a lap, after a push of so many ids. */
void kvi_sweep_plan_step(struct sweep *sweep, const struct rows *rows, uint64_t pushed);
void kvi_sweep_plan_lap(struct sweep *sweep, const struct rows *rows);

struct swept {
	size_t seen, removed;
};

/* Does a little of what was planned. It has seen nothing if that is done. */
struct swept kvi_sweep_run(struct sweep *sweep, struct rows *rows, size_t most_removed);
