/*
 * Requests that must be here whole before they mean anything: rows of a table, a change of updater,
 * a segment of a message. One that isn't inline is copied in, and its result out, by the same
 * chunks and windows as a value. A worker's parcels load side by side and take effect in order.
 */
#include "server/lane.h"

static struct segment *first_segment(const struct peer *peer)
{
	return list_first(&peer->segments, struct segment, node);
}

static void segment_sent(struct peer *peer)
{
	kvi_messenger_sent(peer->lane->config.messenger,
			   container_of(list_shift(&peer->segments), struct segment, node));
}

/* Nothing follows a segment that must be collected until the reply to that has gone. */
void kvi_peer_send_segments(struct peer *peer)
{
	while (!peer->link && !peer->segment_collected && !list_empty(&peer->segments))
		segment_sent(peer);
	while (peer->link && !list_empty(&peer->segments) && !peer->segment_announced &&
	       list_empty(&peer->replies)) {
		const struct segment *segment = first_segment(peer);
		const struct segment_record record = {.type = RECORD_SEGMENT,
						      .bytes = segment->bytes};
		size_t payload = segment->bytes <= peer->link->inline_max ? segment->bytes : 0;
		char *room = kvi_link_reserve(peer->link, sizeof(record) + payload);

		if (!room)
			return;
		memcpy(room, &record, sizeof(record));
		memcpy(room + sizeof(record), segment->data, payload);
		peer->counters.bytes_sent += payload;
		if (payload)
			segment_sent(peer);
		else
			peer->segment_announced = true;
	}
}

static void refuse(struct request *request)
{
	kvi_link_fail(request->peer->link, -EPROTO, "it broke the protocol: %s", kvl_error());
}

/* A worker that has no memory for a segment collects only its start. */
static void collect(struct lane *lane, struct request *request)
{
	struct peer *peer = request->peer;

	if (!peer->segment_announced || peer->segment_collected ||
	    first_segment(peer)->bytes < request->sizes.dst) {
		kvi_error_set("it collects a segment that there isn't");
		refuse(request);
		return;
	}
	peer->segment_collected = true;
	request->result = (char *)first_segment(peer)->data;
	kvi_parcel_answer(lane, request);
}

static void take_effect(struct lane *lane, struct request *request)
{
	if (request->peer->lost) { /* it may not have been loaded whole */
		kvi_peer_reply(request, 0, NULL);
	} else if (request->record.kind == OP_RECV_SEGMENT) {
		collect(lane, request);
	} else if (request->record.kind == OP_SEND_SEGMENT) {
		kvi_messenger_deliver(lane->config.messenger, KVL_ROLE_WORKER, request->peer->rank,
				      request->peer->incarnation, request->payload,
				      request->sizes.src);
		request->payload = NULL;
		kvi_peer_reply(request, 0, NULL);
	} else if (request->record.kind != OP_SET_UPDATER) {
		kvi_stripe_admit(lane, request);
	} else {
		request->seat.updater = (const struct updater *)request->input;
		if (kvi_updater_check(request->seat.updater, request->stripe->tensor.spec.dtype))
			refuse(request);
		else
			kvi_stripe_admit(lane, request);
	}
}

static void loaded(struct lane *lane, struct request *request)
{
	struct list *parcels = &request->peer->parcels;

	request->loaded = true;
	while (!list_empty(parcels) && list_first(parcels, struct request, parcel_node)->loaded)
		take_effect(lane, container_of(list_shift(parcels), struct request, parcel_node));
}

void kvi_parcel_admit(struct lane *lane, struct request *request)
{
	list_append(&request->peer->parcels, &request->parcel_node);
	if (!lane->started)
		return;
	if (!request->charge) {
		request->result_access = request->record.dst_access;
		request->record.dst_access = ACCESS_NONE;
	}
	if (request->charge || request->record.src_access == ACCESS_NONE)
		loaded(lane, request);
	else
		kvi_task_start_errand(lane, request, ERRAND_LOAD);
}

void kvi_parcels_admit_early(struct peer *peer)
{
	struct list early;

	list_move_all(&early, &peer->parcels);
	list_drain(struct request, request, &early, parcel_node)
		kvi_parcel_admit(peer->lane, request);
}

void kvi_parcel_answer(struct lane *lane, struct request *request)
{
	if (request->result_access == ACCESS_NONE) {
		kvi_peer_reply(request, 0, NULL);
		return;
	}
	request->record.dst_access = request->result_access;
	kvi_task_start_errand(lane, request, ERRAND_UNLOAD);
}

void kvi_parcel_moved(struct lane *lane, struct task *task)
{
	struct request *request =
		container_of(list_shift(&task->requests), struct request, seat.node);
	struct peer *peer = request->peer;
	bool load = task->errand == ERRAND_LOAD, collected = task->kind == OP_RECV_SEGMENT;

	slab_give(&lane->tasks, task);
	if (load) {
		request->record.src_access = ACCESS_NONE;
		loaded(lane, request);
		return;
	}
	kvi_peer_reply(request, 0, NULL);
	if (collected) {
		segment_sent(peer);
		peer->segment_announced = peer->segment_collected = false;
		kvi_peer_send_segments(peer);
	}
}
