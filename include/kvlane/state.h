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

/*
 * Gives some of the ids of the rows that were ever written, in no order. *cursor starts as 0.
 * *count has the room in `ids`, and gets their number, which is 0 only at the end. A scan gives
 * each row once, if it was there at the start and the table isn't cleared or restored meanwhile.
 */
KVL_API int kvl_scan_rows(kvl_key *table, uint64_t *cursor, uint64_t *ids, size_t *count);

/*
 * KVL_OP_SCAN_ROWS takes one step of a scan, from the cursor in `offset`. dst is an array of three
 * or more uint64_t, with `bytes` in all. It gets the next cursor, the number of ids, which may be
 * 0, and the ids. After the last step the cursor is KVL_SCAN_END.
 */
#define KVL_SCAN_END UINT64_MAX

/* Frees every row with its state, so that all have their initial values again. */
KVL_API int kvl_clear_rows(kvl_key *table);

#endif
