/* SPDX-License-Identifier: Apache-2.0 */
/* State: for frameworks that keep checkpoints of their own. */
#ifndef KVLANE_STATE_H
#define KVLANE_STATE_H

#include "requests.h"

/*
 * With one of these in its flags, a kvl_op that is a pull or a set is of the key's master copy, or
 * of its updater's first or second state, and its range or rows count in that: f32 elements, or
 * f64 for an f64 key. A state that the updater lacks reads as zeros, and setting it is -EINVAL.
 * Setting the master copy sets the value too. A server holds a copy of its part meanwhile.
 */
#define KVL_OP_MASTER_COPY 0x100u
#define KVL_OP_STATE0 0x200u
#define KVL_OP_STATE1 0x400u
/* The same for a table's state of one number a row, which row-wise AdaGrad keeps. */
#define KVL_OP_ROW_STATE 0x800u

/* The updater's step count, below 2^63. Like all here, these are in no round. */
KVL_API int kvl_get_steps(kvl_key *key, uint64_t *steps);
KVL_API int kvl_set_steps(kvl_key *key, uint64_t steps);

#endif
