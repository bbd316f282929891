/*
 * The exchanges with the lanes that make up an op on an object. Most ops have one. An op that has
 * several parts or stripes takes a lease first, moves them all at once, and then ends the lease.
 */
#pragma once

#include "worker/object_op.h"

/* At least one piece will come back. */
void kvi_object_op_start(struct object_pool *pool, struct object_op *op);
/* Takes a piece that is off the list of the answered, and goes on. True if the op is over. */
bool kvi_object_op_take_answer(struct object_pool *pool, struct object_op *op,
			       struct object_piece *piece);
