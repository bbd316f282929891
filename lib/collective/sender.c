#include "collective/sender.h"

#include "collective/call.h"
#include "collective/group.h"
#include "collective/mailbox.h"
#include "collective/reducer.h"

#define TURN_BYTES (256 * KiB)

enum sending { SENT, NO_ROOM, NOTHING_DUE };

static enum sending sent_if(bool had_room)
{
	return had_room ? SENT : NO_ROOM;
}

static bool send_credit(struct member *member)
{
	struct peer_record record;

	record.message_credit = member->message_owed;
	if (!member_send(member, PEER_CREDIT, &record, NULL, 0))
		return false;
	member->message_held -= member->message_owed;
	member->message_owed = 0;
	return true;
}

/* Outputs go before inputs: they are still in the cache, and others wait for them. */
static enum sending send_next(struct member *member)
{
	const kvl_group *group = member->group;

	if (!member->told_open)
		return kvi_group_may_send_open(member) ? sent_if(kvi_group_send_open(member))
						       : NOTHING_DUE;
	if (group_is_over(group))
		return member->told_close ? NOTHING_DUE : sent_if(kvi_group_send_close(member));
	if (member_has_call_due(member))
		return sent_if(kvi_call_send(member));
	if (member->handle && !list_empty(&member->notices))
		return sent_if(kvi_mailbox_send_notice(member));
	if (!list_empty(&member->outputs))
		return sent_if(kvi_flow_send_output(member));
	if (member_has_input_ready(member))
		return sent_if(kvi_reducer_send_input(member));
	if (member_is_owed_message_credit(member) ||
	    (member->owed && 2 * member->owed >= group->input_window))
		return sent_if(send_credit(member));
	return NOTHING_DUE;
}

void kvi_neighbor_send_some(struct collectives *collectives, struct neighbor *neighbor)
{
	struct peer *peer = neighbor->peer;
	uint64_t limit = peer->counters.bytes_sent + TURN_BYTES;

	neighbor_set_starved(collectives, neighbor, false);
	while (peer_is_linked(peer) && !list_empty(&neighbor->sendable)) {
		struct member *member = list_first(&neighbor->sendable, struct member, send_node);

		if (peer->counters.bytes_sent >= limit) {
			list_append(&neighbor->sendable, list_shift(&neighbor->sendable));
			neighbor_wake(collectives, neighbor);
			return;
		}

		enum sending outcome = send_next(member);

		if (outcome == NOTHING_DUE)
			list_remove(&member->send_node);
		if (outcome == NO_ROOM) { /* another group goes first next time */
			list_append(&neighbor->sendable, list_shift(&neighbor->sendable));
			neighbor_set_starved(collectives, neighbor, true);
			return;
		}
	}
	if (collectives->mesh.is_leaving && peer_is_linked(peer))
		kvi_mesh_say_goodbye(peer);
}
