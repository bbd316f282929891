/* Segments by way of the scheduler: in small pieces, so that heartbeats never wait behind one. */
#include "mem/budget.h"
#include "message/state.h"

#define RELAY_WINDOW (256 * KiB) /* of one stream, in the scheduler and the receiver's inbox */

static void post(const struct messenger *messenger, const struct message_channel *peer,
		 struct control_message *message)
{
	const struct control_assign *assign = &messenger->control->assign;
	int own_rank = peer->own_role == KVL_ROLE_WORKER ? assign->worker : assign->server;

	message->type = CONTROL_RELAY;
	message->relay.from_role = peer->own_role;
	message->relay.from_rank = peer->own_role == KVL_ROLE_SCHEDULER ? 0 : (uint32_t)own_rank;
	message->relay.to_role = peer->role;
	message->relay.to_rank = peer->rank;
	message->relay.to_incarnation = peer->incarnation;
	message->relay.system = peer->system;
	kvi_control_post(messenger->control, message);
}

/* A piece counts as a whole one, which is what it takes in an inbox. */
void kvi_relay_send(struct messenger *messenger, struct message_channel *peer)
{
	while (!list_empty(&peer->relay_queue) && peer->relay_out < RELAY_WINDOW) {
		struct segment *segment = list_first(&peer->relay_queue, struct segment, node);
		struct control_message message = {
			.relay = {.bytes = min_u64(segment->bytes - peer->relay_sent, RELAY_BYTES),
				  .segment_bytes = segment->bytes}};

		memcpy(message.relay.data, segment->data + peer->relay_sent, message.relay.bytes);
		post(messenger, peer, &message);
		peer->relay_out += RELAY_BYTES;
		peer->relay_sent += message.relay.bytes;
		if (peer->relay_sent < segment->bytes)
			continue;
		peer->relay_sent = 0;
		list_remove(&segment->node);
		kvi_outgoing_segment_sent(messenger, segment);
	}
}

static int take_piece(struct messenger *messenger, struct message_channel *peer,
		      const struct control_relay *relay)
{
	if (peer->relay_received == peer->relay_bytes) {
		if (relay->segment_bytes - 1 >= MAX_VALUE_BYTES)
			return kvi_fail(-EPROTO, "a segment has an impossible length");
		peer->relay_bytes = relay->segment_bytes;
		peer->relay_received = 0;
		peer->relay_segment = kvi_memory_allocate(peer->relay_bytes);
	}
	if (!range_fits(peer->relay_received, relay->bytes, peer->relay_bytes))
		return kvi_fail(-EPROTO, "a piece overruns its segment");
	if (peer->relay_segment)
		memcpy(peer->relay_segment + peer->relay_received, relay->data, relay->bytes);
	peer->relay_received += relay->bytes;
	peer->relay_owed += RELAY_BYTES;
	if (peer->relay_owed >= RELAY_WINDOW / 2) {
		post(messenger, peer,
		     &(struct control_message){.relay.received = peer->relay_owed});
		peer->relay_owed = 0;
	}
	if (peer->relay_received == peer->relay_bytes) {
		char *segment = peer->relay_segment;

		peer->relay_segment = NULL;
		kvi_incoming_segment(messenger, peer, segment, peer->relay_bytes);
	}
	return 0;
}

void kvi_relay_receive(struct messenger *messenger, const struct control_relay *relay)
{
	struct message_channel *peer = NULL;
	int status = 0;

	if (relay->from_rank < kvi_messenger_role_size(messenger, relay->from_role))
		peer = kvi_messenger_channel(messenger, relay->to_role, relay->from_role,
					     relay->from_rank, relay->system);
	if (!peer) {
		kvi_messenger_break(messenger,
				    kvi_fail(-EPROTO, "there is no place for %s %u",
					     kvi_role_name(relay->from_role), relay->from_rank));
		return;
	}
	peer->relay_out -= min_u64(relay->received, peer->relay_out);
	if (relay->bytes)
		status = take_piece(messenger, peer, relay);
	if (status)
		kvi_messenger_break(messenger, kvi_fail(status, "from %s: %s",
							kvi_messenger_name(messenger, peer).text,
							kvl_error()));
	kvi_relay_send(messenger, peer);
}
