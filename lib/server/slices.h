/*
 * The buffered ops that are being applied. A store takes one at a time, in the order in which they
 * started, and a long one in slices. The stripes that have any take turns.
 */
#pragma once

#include "server/stripe.h"

struct slices {
	struct list stripes;
};

/* Both return an op that is over, with its status and this thread's error; or NULL. */
struct op *kvi_slices_start(struct slices *slices, struct op *op, int *status);
/* One slice. There must be some. */
struct op *kvi_slices_run(struct slices *slices, int *status);

static inline bool slices_have_work(const struct slices *slices)
{
	return !list_empty(&slices->stripes);
}
