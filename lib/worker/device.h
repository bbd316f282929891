/*
 * Ops on device memory. Such an op gets a stage before its layout cuts it, and from then on its
 * buffers are the stage's. Where a lane uses a piece's buffer as it is, that has a copy of its own,
 * and marks tell the lane how far the source has come, and us how far the result has. Rows and
 * compressed sources are worked on here first, and so are copied whole.
 */
#pragma once

#include "worker/layout.h"

/* In place of the layout's plan, for a checked op that has `on_device`. Releases the lock. */
int kvi_op_plan_on_device(struct op_pool *pool, struct op *op);

/* Starts to copy the source, if that is new. True once the op can go to the lanes. */
bool kvi_op_load(struct op *op);
/* Tells the lanes how far the source has come. */
void kvi_op_mark_source(const struct op *op);
/* For an op that has succeeded at the lanes. False if no copy remains. */
bool kvi_op_unload(struct op *op);
