#include "server/object_data.h"

static struct remote_buffer buffer_of(const struct object_call *call)
{
	return (struct remote_buffer){call->request.address, call->request.rkey};
}

static int start_task(struct engine *engine, struct object_call *call, uint64_t bytes)
{
	struct peer *peer = call->peer;
	struct link *link = peer->endpoint.link;
	const struct space_block *block = &call->blob->block;
	const struct operand buffer = {peer_reach(peer, call->request.access),
				       .remote = buffer_of(call)};
	bool is_registered = link_has_registered(link, &block->zone->region);
	/* A stopped worker would keep the slots that wait for its CPU, so a store gives it none. */
	bool may_have_slots = buffer.reach == REACH_DIRECT || !peer->peers->control->options->store;
	/* A device can reach those. */
	bool needs_slots = link->mr_index >= 0 && !is_registered && may_have_slots;
	bool writes = step_has_source(call->request.step);

	/* Later on, a bad address would leave a chunk stuck. */
	if (buffer.reach == REACH_MAPPED && !kvi_link_map(link, buffer.remote, 0, bytes))
		return kvi_fail(-EPROTO, "it named memory that it hasn't shared");
	call->participant =
		(struct participant){.endpoint = &peer->endpoint, .id = call->request.id};
	*(writes ? &call->participant.src : &call->participant.dst) = buffer;
	call->task = (struct lane_task){
		.task = {.participants = &call->participant,
			 .bytes = bytes,
			 .sink = {.memory = block->start + call->request.offset,
				  .region = is_registered ? &block->zone->region : NULL,
				  .dtype = KVL_U8},
			 .priority = call->request.priority,
			 .sink_changes = needs_slots,
			 .lands_in_sink = writes && buffer.reach != REACH_MAPPED && !needs_slots},
		.moves_object = true,
	};
	call->is_in_engine = true;
	kvi_engine_start(engine, &call->task.task);
	return OBJECT_IN_ENGINE;
}

int kvi_object_take_data(struct engine *engine, struct object_call *call)
{
	const struct object_request *request = &call->request;

	count_request(&call->peer->counters, 0, request->bytes);
	if (request->access > ACCESS_INLINE)
		return start_task(engine, call, request->bytes);
	if (request->bytes)
		memcpy(call->blob->block.start + request->offset, call->payload, request->bytes);
	return 0;
}

int kvi_object_give_data(struct engine *engine, struct object_peers *peers,
			 struct object_call *call, uint64_t bytes)
{
	const struct space_block *block = &call->blob->block;
	struct link *link = call->peer->endpoint.link;
	struct remote_buffer remote;

	count_request(&call->peer->counters, bytes, 0);
	if (bytes <= link->inline_max) {
		call->payload = bytes ? block->start + call->request.offset : NULL;
		call->payload_bytes = bytes;
		return 0;
	}
	if (call->request.access == ACCESS_INLINE)
		return kvi_fail(-EPROTO, "it wants %" PRIu64 " bytes inline", bytes);
	if (!(call->request.flags & OBJECT_CAN_FETCH) ||
	    !link_has_registered(link, &block->zone->region) ||
	    !kvi_link_expose(link, &block->zone->region, block->start + call->request.offset, false,
			     &remote) ||
	    kvi_object_lease_grant(peers, call, call->blob, true))
		return start_task(engine, call, bytes);
	call->reply.flags |= OBJECT_LOCATED;
	call->reply.address = remote.address;
	call->reply.rkey = remote.rkey;
	return 0;
}
