/*
 * A flow is a run of bytes from one member to another, in chunks that are records. The sender
 * copies a chunk into the link, and the receiver uses it from there, so no peer ever touches a
 * caller's buffer, and any memory will do. An outflow may pass on what an inflow or a reducer has
 * just written, while that is still in the cache.
 */
#pragma once

#include "collective/op.h"

/* Adds an outflow to the op's plan, all of which is ready. Nothing is added for 0 bytes. */
int kvi_outflow_add(struct group_op *op, struct outflow flow);
/* Likewise, but it is ready only as far as it is fed. `feeds` is its feeder's list. */
int kvi_outflow_add_fed(struct group_op *op, struct outflow flow, struct outflow **feeds);
void kvi_inflow_add(struct group_op *op, uint64_t block, struct inflow flow);

/* Once the members have agreed. Call it in the order of a group's ops. */
void kvi_flows_start(struct group_op *op);
/* The flows on that list are now ready up to `bytes`. */
void kvi_flows_feed(struct outflow *feeds, uint64_t bytes);

/* The first of the member's `outputs`. False if the link has no room. */
bool kvi_flow_send_output(struct member *member);
int kvi_flow_take_output(struct group_op *op, const struct member *from,
			 const struct peer_chunk *chunk, struct kvl_part payload);
/* One chunk of the first of `copying`. */
void kvi_flow_copy(struct collectives *collectives);

/* How much of it can go if so many bytes are at hand. A reducer takes inputs only in its steps. */
static inline uint64_t outflow_whole_chunks(const struct outflow *flow, uint64_t bytes)
{
	return flow->type == PEER_INPUT && flow->source && bytes < flow->bytes
		       ? bytes - bytes % flow->op->plan->step
		       : bytes;
}

/* May complete its op. */
static inline void outflow_advance(struct outflow *flow, size_t bytes)
{
	flow->sent += bytes;
	if (flow->sent < flow->bytes)
		return;
	list_remove(&flow->node);
	group_op_advance(flow->op);
}
