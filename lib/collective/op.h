/* An op on a group, from its making to its completion. */
#pragma once

#include "collective/state.h"

/* With no arguments yet. NULL when memory runs out. */
struct group_op *kvi_group_op_new(kvl_group *group);
/* For one that has no completion, or whose completion is over. */
void kvi_group_op_free(struct group_op *op);

/* Completes it, and frees it. If copies remain it only starts them; call it again after those. */
void kvi_group_op_succeed(struct group_op *op);
/* Completes it at once, with the op and its group named before the reason. */
void kvi_group_op_fail(struct group_op *op, int status, const char *reason);

/* One of the things that `unfinished` counts is over. */
static inline void group_op_advance(struct group_op *op)
{
	if (!--op->unfinished)
		kvi_group_op_succeed(op);
}

static inline bool group_op_is_message(const struct group_op *op)
{
	return op->call.kind >= KVL_OP_GROUP_SEND;
}

/* Whether other members can't be told of it yet. */
static inline bool group_op_awaits_source(const struct group_op *op)
{
	return op->stage && !kvi_stage_has_begun(op->stage);
}

/* Gives the op an empty plan, with `size` inflows and inputs. */
int kvi_group_op_add_plan(struct group_op *op, unsigned size);

/* NULL when memory runs out. */
struct staged *kvi_staged_new(struct collectives *collectives, size_t bytes);
void kvi_staged_free(struct collectives *collectives, struct staged *staged);

/* `an all-reduce (sum) of 4 f32`, or `a send of 16 bytes to rank 1 with tag 0` */
struct phrase kvi_group_op_text(const struct group_op *op);
/* "worker 3 (host gpu7, pid 4242)", after "rank 1, " where the two numbers differ. */
struct phrase kvi_member_name(const struct member *member);
