/*
 * Folds the members' inputs in rank order, chunk by chunk. The input that completes a chunk is read
 * where the link has it; those that came before it wait in copies, which stay in the cache.
 *
 * A member sends its inputs in the order of their ops, and under credits that come back as chunks
 * are reduced. So the oldest chunk can always be completed, and the copies are bounded.
 */
#pragma once

#include "base/dtype.h"
#include "collective/flow.h"

/* `bytes` of each of the group's `inputs`, into `target`. */
void kvi_reduce_whole(const struct group_op *op, size_t bytes, char *target);

/* How long the partial sums of so many bytes are. */
static inline uint64_t partial_bytes(const struct call *call, uint64_t bytes)
{
	return dtype_count(call->dtype, bytes) *
	       kvi_sum_carry_size(call->dtype, call->reduce == KVL_REDUCE_MEAN);
}

/* Gives the op its reducer, of which `bytes` to `prior` are set. */
void kvi_reducer_add(struct group_op *op, struct reducer reducer);

int kvi_reducer_take_input(struct group_op *op, struct member *from, const struct peer_chunk *chunk,
			   struct kvl_part payload);

/* When more of this member's own input has come from its device. */
int kvi_reducer_resume(struct group_op *op);

static inline bool member_has_input_ready(const struct member *member)
{
	if (!member->credit || list_empty(&member->inputs))
		return false;

	const struct outflow *flow = list_first(&member->inputs, struct outflow, node);

	return flow->sent < flow->ready;
}

/* If there is one ready. False if the link has no room. */
bool kvi_reducer_send_input(struct member *member);
