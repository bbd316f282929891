/* A lane's dealings with one worker: its link, and the replies to its requests. */
#include <unistd.h>

#include "server/lane.h"

void kvi_peer_init(struct peer *peer, struct lane *lane, unsigned rank, uint32_t incarnation,
		   bool observer)
{
	*peer = (struct peer){.lane = lane,
			      .rank = rank,
			      .incarnation = incarnation,
			      .observer = observer,
			      .expected = incarnation > 0};
	list_init(&peer->replies);
	list_init(&peer->parcels);
	list_init(&peer->segments);
}

static bool is_own_process(const struct lane *lane, int socket, uint32_t worker)
{
	struct ucred caller;
	socklen_t size = sizeof(caller);

	return (int)worker == lane->config.control->assign.worker &&
	       getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &caller, &size) == 0 &&
	       caller.pid == getpid();
}

static int check_hello(const struct lane *lane, const struct link_hello *hello, bool own_process)
{
	enum transport allowed = lane->group.options->transport;

	if (hello->worker >= lane->membership.workers || !lane->peers[hello->worker].expected ||
	    hello->incarnation != lane->peers[hello->worker].incarnation)
		return kvi_fail(-EINVAL, "the job has no place for worker %u", hello->worker);
	if (allowed != TRANSPORT_AUTO && allowed != hello->transport && !own_process)
		return kvi_fail(-ENODEV, "it has transport=%s", kvi_transport_name(allowed));
	return 0;
}

void kvi_peer_admit(void *owner, int socket, const struct address *from, const void *greeting)
{
	struct lane *lane = owner;
	const struct link_hello *hello = greeting;
	const struct link_offer offer = {
		.devices = lane->config.devices,
		.device = lane->config.place->nic,
		.inline_credit = lane->inline_credit,
		.same_process = from->any.sa_family == AF_UNIX &&
				is_own_process(lane, socket, hello->worker),
	};
	int status = check_hello(lane, hello, offer.same_process);

	if (status) {
		kvi_link_refuse(socket, status);
		return;
	}

	struct peer *peer = &lane->peers[hello->worker];

	kvi_link_close(peer->link); /* the worker has given it up, and tries another transport */
	if (kvi_link_accept(&lane->group, socket, hello, &offer, &peer->link)) {
		kvi_log(lane->logger, LOG_INFO, "no link for worker %u: %s", peer->rank,
			kvl_error());
		return;
	}
	peer->link->owner = peer;
	peer->transport = peer->link->transport;
	peer->maps = peer->link->maps;
}

bool kvi_peer_leave(struct peer *peer)
{
	if (peer->requests)
		return false;
	kvi_link_close(peer->link);
	peer->link = NULL;
	peer->left = true;
	kvi_peer_send_segments(peer);
	if (!peer->lane->config.control->assign.elastic)
		kvi_membership_note_closed(&peer->lane->membership, peer->rank);
	kvi_stripes_stop_waiting_for(peer->lane, peer->rank);
	return true;
}

static void link_failed(struct link *link)
{
	struct peer *peer = link->owner;

	if (!peer->expected) /* until then, the worker falls back or reports it */
		kvi_control_suspect(peer->lane->config.control, KVL_ROLE_WORKER, peer->rank,
				    link->failure.message);
	else if (link->failure.status == -EMFILE &&
		 !peer->lane->started) /* which only we can know */
		kvi_control_abort(peer->lane->config.control, -EMFILE, link->failure.message);
}

static void free_request(struct lane *lane, struct request *request)
{
	if (request->record.kind == OP_SEND_SEGMENT)
		free(request->payload);
	else if (request->payload)
		kvi_buffer_cache_give(&lane->payloads, request->payload, request->sizes.held);
	free(request->message);
	request->payload = request->message = NULL;
	slab_give(&lane->requests, request);
}

void kvi_peers_free_requests(struct lane *lane)
{
	for (uint32_t index = 0; index < lane->requests.capacity; index++) {
		struct request *request = slab_at(&lane->requests, index);

		if (request)
			free_request(lane, request);
	}
}

void kvi_peer_drop_request(struct request *request)
{
	struct peer *peer = request->peer;

	free_request(peer->lane, request);
	kvi_rank_request_dropped(peer);
}

static bool has_inline_result(const struct request *request)
{
	return !request->reply.status && request->record.dst_access == ACCESS_INLINE;
}

static bool send_reply(struct peer *peer, struct request *request)
{
	bool has_result = has_inline_result(request);
	size_t extra = has_result         ? request->sizes.dst
		       : request->message ? strlen(request->message)
					  : 0;
	char *room = kvi_link_reserve(peer->link, sizeof(request->reply) + extra);

	if (!room)
		return false;
	memcpy(room, &request->reply, sizeof(request->reply));
	if (extra)
		memcpy(room + sizeof(request->reply),
		       has_result ? request->result : request->message, extra);
	if (!request->reply.status && !(request->record.flags & REQUEST_ASKS))
		count_request(&peer->counters, request->record.dst_access ? request->sizes.dst : 0,
			      request->has_source ? request->sizes.src : 0);
	peer->inline_used -= request->charge;
	peer->bulk_requests -= !request->charge;
	peer->requests--;
	list_remove(&request->seat.node);
	free_request(peer->lane, request);
	return true;
}

static void send_replies(struct link *link)
{
	struct peer *peer = link->owner;

	while (!list_empty(&peer->replies) &&
	       send_reply(peer, list_first(&peer->replies, struct request, seat.node)))
		continue;
	kvi_peer_send_segments(peer);
}

void kvi_peer_reply(struct request *request, int status, const char *message)
{
	struct peer *peer = request->peer;
	bool first = list_empty(&peer->replies);

	request->reply.type = RECORD_REPLY;
	request->reply.id = request->record.id;
	request->reply.status = (int16_t)status;
	if (status)
		request->message = strndup(message, REASON_MAX - 1);
	if (request->stripe)
		request->stripe->requests--;
	if (peer->lane->borrower == request)
		peer->lane->borrower = NULL;
	if (peer->lost) {
		kvi_peer_drop_request(request);
		return;
	}
	list_append(&peer->replies, &request->seat.node);
	if (first && send_reply(peer, request))
		return;
	peer->counters.credit_stalls += first;
	/* The result is still the value itself, which may change before there is room. */
	if (has_inline_result(request) && !is_parcel(&request->record))
		request->result = memcpy(request->payload, request->result, request->sizes.dst);
}

const struct link_handler kvi_peer_link_handler = {
	.record = kvi_intake_record,
	.writable = send_replies,
	.failed = link_failed,
};
