/* What the stores of one lane share. */
#pragma once

#include "base/buffer_cache.h"
#include "mem/arena.h"
#include "mem/budget.h"
#include "mem/placement.h"
#include "store/updaters.h"
#include "sum/sum.h"

/* The lane sets the fields up to `closing`. */
struct store_context {
	hwloc_topology_t topology;
	const struct place *place;
	struct budget *budget;
	const struct sum_kernels *kernels;
	struct updaters *updaters;
	unsigned workers; /* the most that the job may have */
	unsigned lanes;   /* that share the budget */
	/* Their blocks are zeroed. They belong to the thread that makes and frees the stores. */
	struct arena sync_values, async_values;
	bool closing; /* the arenas are about to go, with all that is in them */

	/* Scratch, for one pass over at most MAX_ROW_BYTES. */
	char *carry;                 /* SUM_CARRY_FACTOR times that */
	char *sum;                   /* twice that */
	struct buffer_cache batches; /* for the lists that a push to a table makes */
};
