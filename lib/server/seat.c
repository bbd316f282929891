/*
 * Workers that come and go in an elastic job, as a lane sees them.
 *
 * A lost worker's requests that wait are dropped at once. Those in tasks run to their end without
 * it: from here on each chunk leaves out its input and its copy of the result. A chunk is summed
 * once and sent to all, so the others' results are identical, whichever chunks it is in.
 */
#include "server/lane.h"

static void answer(const struct peer *peer)
{
	kvi_control_post(peer->lane->config.control,
			 &(struct control_message){.type = CONTROL_RANK, .rank.rank = peer->rank});
}

void kvi_rank_request_dropped(struct peer *peer)
{
	if (!--peer->requests)
		answer(peer);
}

/* Once the link is closed nothing can write the slots any more, so its transfers are over. */
static void cut_link(struct lane *lane, struct peer *peer)
{
	struct list cancelled;

	list_init(&cancelled);
	for (uint32_t index = 0; peer->link && index < lane->transfers.capacity; index++) {
		struct transfer *transfer = slab_at(&lane->transfers, index);

		if (transfer && transfer->link == peer->link) {
			list_remove(&transfer->node);
			list_append(&cancelled, &transfer->node);
		}
	}
	kvi_link_close(peer->link);
	peer->link = NULL;
	list_drain(struct transfer, transfer, &cancelled, node)
		list_append(&lane->group.finished, &transfer->node);
}

static void clear(struct lane *lane, struct peer *peer, bool only_read)
{
	lane->epoch += !peer->left && !only_read;
	peer->lost = true;
	peer->expected = false;
	peer->requests++; /* so that the answer goes once, when all of this is done */
	cut_link(lane, peer);
	list_drain(struct request, request, &peer->replies, seat.node)
		kvi_peer_drop_request(request);
	kvi_peer_send_segments(peer);
	for (size_t key = 0; key < lane->stripe_capacity; key++)
		if (lane->stripes[key])
			kvi_stripe_evict(lane, lane->stripes[key], peer);
	kvi_stripes_stop_waiting_for(lane, peer->rank);
	kvi_rank_request_dropped(peer);
}

static void admit(struct lane *lane, const struct peer *peer)
{
	kvi_stripes_restart_rounds(lane);
	if (!peer->observer)
		kvi_stripes_add_member(lane, peer->rank);
}

bool kvi_rank_change(struct lane *lane, const struct control_rank *order)
{
	if (order->rank >= lane->membership.workers)
		return false;

	struct peer *peer = &lane->peers[order->rank];

	if (order->step == RANK_CLEAR) {
		if (peer->lost)
			return false;
		clear(lane, peer, order->observer);
		return true;
	}
	if (order->step == RANK_OPEN ? peer->link || peer->requests : peer->lost)
		return false;
	if (order->step == RANK_OPEN)
		kvi_peer_init(peer, lane, order->rank, order->incarnation, order->observer);
	else if (order->step == RANK_WAIT)
		kvi_stripes_stop_waiting_for(lane, peer->rank);
	else
		admit(lane, peer);
	answer(peer);
	return true;
}
