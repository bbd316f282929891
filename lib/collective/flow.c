#include "collective/flow.h"

int kvi_outflow_add_fed(struct group_op *op, struct outflow flow, struct outflow **feeds)
{
	if (!flow.bytes)
		return 0;

	struct outflow *added = slab_take(&op->group->collectives->outflows);

	if (!added)
		return kvi_fail_memory("a collective");
	*added = flow;
	added->op = op;
	added->ready = feeds ? 0 : flow.bytes;
	list_init(&added->node);
	added->next = op->plan->outflows;
	op->plan->outflows = added;
	if (feeds) {
		added->next_fed = *feeds;
		*feeds = added;
	}
	op->unfinished++;
	return 0;
}

int kvi_outflow_add(struct group_op *op, struct outflow flow)
{
	return kvi_outflow_add_fed(op, flow, NULL);
}

void kvi_inflow_add(struct group_op *op, uint64_t block, struct inflow flow)
{
	if (!flow.bytes)
		return;
	op->plan->inflows[block] = flow;
	op->unfinished++;
}

static void queue_output(struct outflow *flow)
{
	if (flow->sent == flow->ready || !list_empty(&flow->node))
		return;
	list_append(flow->target ? &flow->op->group->collectives->copying : &flow->to->outputs,
		    &flow->node);
	member_wake(flow->to);
}

void kvi_flows_start(struct group_op *op)
{
	op->state = OP_AWAITS_DATA;
	for (struct outflow *flow = op->plan->outflows; flow; flow = flow->next) {
		if (flow->type == PEER_INPUT) {
			list_append(&flow->to->inputs, &flow->node);
			member_wake(flow->to);
		} else {
			queue_output(flow);
		}
	}
}

void kvi_flows_feed(struct outflow *feeds, uint64_t bytes)
{
	for (struct outflow *flow = feeds; flow; flow = flow->next_fed) {
		flow->ready = outflow_whole_chunks(flow, bytes);
		if (flow->op->state != OP_AWAITS_DATA)
			continue;
		if (flow->type == PEER_INPUT)
			member_wake(flow->to);
		else
			queue_output(flow);
	}
}

bool kvi_flow_send_output(struct member *member)
{
	struct outflow *flow = list_first(&member->outputs, struct outflow, node);
	size_t bytes = min_u64(flow->ready - flow->sent, peer_chunk_bytes(member->neighbor->peer));
	struct peer_record record;

	record.chunk = (struct peer_chunk){flow->type == PEER_MESSAGE ? flow->op->far_handle
								      : flow->op->number,
					   flow->sent, flow->block};
	if (!member_send(member, flow->type, &record, flow->source + flow->sent, bytes))
		return false;
	if (flow->sent + bytes == flow->ready)
		list_remove(&flow->node);
	outflow_advance(flow, bytes);
	return true;
}

int kvi_flow_take_output(struct group_op *op, const struct member *from,
			 const struct peer_chunk *chunk, struct kvl_part payload)
{
	struct inflow *flow = op && op->plan && chunk->block < op->plan->size
				      ? &op->plan->inflows[chunk->block]
				      : NULL;

	if (!flow || flow->from != from || chunk->offset != flow->received ||
	    !range_fits(chunk->offset, payload.bytes, flow->bytes))
		return kvi_fail(-EPROTO, "it sent data that no op expects");
	memcpy(flow->target + flow->received, payload.data, payload.bytes);
	flow->received += payload.bytes;
	kvi_flows_feed(flow->feeds, flow->received);
	if (flow->to_device)
		kvi_copy_allow(flow->to_device, flow->received);
	if (flow->received == flow->bytes)
		group_op_advance(op);
	return 0;
}

void kvi_flow_copy(struct collectives *collectives)
{
	struct outflow *flow = list_first(&collectives->copying, struct outflow, node);
	size_t bytes = min_u64(flow->ready - flow->sent, MAX_CHUNK_BYTES);

	memcpy(flow->target + flow->sent, flow->source + flow->sent, bytes);
	if (flow->to_device)
		kvi_copy_allow(flow->to_device, flow->sent + bytes);
	if (flow->sent + bytes == flow->ready)
		list_remove(&flow->node);
	outflow_advance(flow, bytes);
}
