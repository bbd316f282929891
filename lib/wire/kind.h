/* The kinds of op: those of enum kvl_op_kind, and the library's own. */
#pragma once

#include <stdbool.h>

#include "kvlane.h"

enum {
	OP_SET_UPDATER = 0xe0, /* sets the updater; its source is a struct updater */
	OP_SEND_SEGMENT,       /* a segment of a message, for the server */
	OP_RECV_SEGMENT,       /* fetches the segment that a segment record announced */
	OP_PULL_STATE,         /* a pull of a master copy or of an updater's state */
	OP_SET_STATE,
	OP_GET_STEPS, /* the updater's step count, as a u64 */
	OP_SET_STEPS,

	/* These need a table. */
	OP_SCAN_ROWS, /* a u64 place to go on from, a u64 count, and that many of a stripe's ids */
	OP_SCAN_CHANGES,
	OP_SCAN_DELETIONS,
	OP_CLEAR_ROWS,
	OP_DELETE_ROWS,
	OP_COUNT_ROWS, /* the reply has the number */
	OP_GET_TABLE_STEP,

	/* Room for a write that is to follow; see worker/room.h. */
	OP_RESERVE_ROWS,  /* its source is the write's ids */
	OP_RESERVE_STATE, /* its source is a struct updater */
	OP_WITHDRAW,
	OP_VETO, /* takes the write's place in a round; its source is the reason, as text */
};

/* "pushpull" */
const char *kvi_op_name(uint32_t kind);

/* These never reach a lane, nor do the public kinds that stand for the library's own. */
static inline bool op_is_on_node(uint32_t kind)
{
	return kind >= KVL_OP_BARRIER && kind <= KVL_OP_SERVE;
}

static inline bool op_is_on_group(uint32_t kind)
{
	return kind >= KVL_OP_ALLREDUCE && kind <= KVL_OP_GROUP_RECEIVE;
}

static inline bool op_is_on_object(uint32_t kind)
{
	return kind >= KVL_OP_PUT && kind <= KVL_OP_OBJECT_USAGE;
}

static inline bool op_is_on_key(uint32_t kind)
{
	return !op_is_on_node(kind) && !op_is_on_group(kind) && !op_is_on_object(kind);
}

static inline bool op_is_checkpoint(uint32_t kind)
{
	return kind == KVL_OP_SAVE || kind == KVL_OP_RESTORE;
}

static inline bool op_is_push(uint32_t kind)
{
	return kind == KVL_OP_PUSH || kind == KVL_OP_PUSHPULL;
}

static inline bool op_is_pull(uint32_t kind)
{
	return kind == KVL_OP_PULL || kind == OP_PULL_STATE;
}

static inline bool op_is_set(uint32_t kind)
{
	return kind == KVL_OP_SET || kind == KVL_OP_SET_ONCE;
}

static inline bool op_is_on_state(uint32_t kind)
{
	return kind == OP_PULL_STATE || kind == OP_SET_STATE;
}

/* Whether it changes a key. */
static inline bool op_writes(uint32_t kind)
{
	if (kind < OP_SET_UPDATER)
		return kind != KVL_OP_PULL;
	return kind == OP_SET_UPDATER || kind == OP_SET_STATE || kind == OP_SET_STEPS ||
	       kind == OP_CLEAR_ROWS || kind == OP_DELETE_ROWS;
}

static inline bool op_needs_table(uint32_t kind)
{
	return kind >= OP_SCAN_ROWS && kind <= OP_RESERVE_ROWS;
}

static inline bool op_is_scan(uint32_t kind)
{
	return kind >= OP_SCAN_ROWS && kind <= OP_SCAN_DELETIONS;
}

/* On a table. */
static inline bool op_adds_rows(uint32_t kind)
{
	return op_is_push(kind) || kind == KVL_OP_SET || kind == OP_SET_STATE;
}

/* Whether it names rows, but moves none. */
static inline bool op_has_only_ids(uint32_t kind)
{
	return kind == OP_DELETE_ROWS || kind == OP_RESERVE_ROWS;
}

static inline bool op_withdraws(uint32_t kind)
{
	return kind == OP_WITHDRAW || kind == OP_VETO;
}

/* Whether it names a range of a value, or rows of a table. */
static inline bool op_has_extent(uint32_t kind)
{
	return kind < OP_SET_UPDATER || op_is_on_state(kind) || op_has_only_ids(kind);
}

/* Whether it fills its dst on every worker, as a broadcast doesn't. */
static inline bool op_has_result(uint32_t kind)
{
	return op_is_pull(kind) || kind == KVL_OP_PUSHPULL;
}
