/*
 * Ops on device memory. Such an op gets a stage, and from then on its buffers are the stage's, so
 * the other members see no difference. A copy to the host feeds the flows and the reducer that read
 * it, and an inflow or a reducer lets a copy to the device follow behind it.
 *
 * An op is announced only once the caller's stream has done its work. After that its input is sure
 * to come, so it can't hold up others' for long.
 */
#pragma once

#include "collective/op.h"

/* For an op whose arguments are read and have `on_device`. May release the lock. */
int kvi_group_op_stage(struct group_op *op, const struct kvl_op *args);
/* Once it has its plan: joins the copies to the flows. */
void kvi_group_op_pipe(struct group_op *op);
/* Passes on what has reached the host. May complete the op. After an error the group must fail. */
int kvi_group_op_feed(struct group_op *op);
