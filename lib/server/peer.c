/* A lane's dealings with one worker: its link, its requests as they arrive, and the replies. */
#include <unistd.h>

#include "server/lane.h"

static bool is_own_process(const struct lane *lane, int socket, uint32_t worker)
{
	struct ucred caller;
	socklen_t size = sizeof(caller);

	return (int)worker == lane->config.member->assign.worker &&
	       getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &caller, &size) == 0 &&
	       caller.pid == getpid();
}

static int check_hello(const struct lane *lane, const struct link_hello *hello, bool own_process)
{
	enum transport allowed = lane->hub.options->transport;

	if (lane->started || hello->worker >= lane->membership.workers)
		return kvi_fail(-EINVAL, "the job has no place for worker %u", hello->worker);
	if (allowed != TRANSPORT_AUTO && allowed != hello->transport && !own_process)
		return kvi_fail(-ENODEV, "it has transport=%s", kvi_transport_name(allowed));
	return 0;
}

void kvi_peer_admit(void *owner, int socket, const struct address *from, const void *greeting)
{
	struct lane *lane = owner;
	const struct link_hello *hello = greeting;
	int nic = lane->config.place->nic;
	const struct link_offer offer = {
		.device = nic < 0 ? NULL : &lane->config.devices->items[nic],
		.no_device = &lane->config.devices->absence,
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
	if (kvi_link_accept(&lane->hub, socket, hello, &offer, &peer->link))
		kvi_log(lane->logger, LOG_INFO, "no link for worker %u: %s", peer->rank,
			kvl_error());
	else
		peer->link->owner = peer;
}

bool kvi_peer_leave(struct peer *peer)
{
	if (peer->requests)
		return false;
	kvi_link_close(peer->link);
	peer->link = NULL;
	kvi_membership_set(&peer->lane->membership, peer->rank, false);
	kvi_stripes_members_changed(peer->lane);
	return true;
}

static void link_failed(struct link *link)
{
	struct peer *peer = link->owner;

	if (peer->lane->started) /* before that, the worker falls back or reports it */
		kvi_member_suspect(peer->lane->config.member, KVL_ROLE_WORKER, peer->rank,
				   link->failure.message);
}

static void free_request(struct lane *lane, struct request *request)
{
	if (request->payload)
		kvi_payload_give(&lane->payloads, request->payload,
				 inline_charge(request->part.bytes));
	free(request->message);
	kvi_slab_give(&lane->requests, request);
}

void kvi_peers_free_requests(struct lane *lane)
{
	for (uint32_t index = 0; index < lane->requests.capacity; index++) {
		struct request *request = kvi_slab_at(&lane->requests, index);

		if (request)
			free_request(lane, request);
	}
}

static bool send_reply(struct peer *peer, struct request *request)
{
	bool has_result = !request->reply.status && request->record.dst_access == ACCESS_INLINE;
	size_t extra = has_result         ? request->part.bytes
		       : request->message ? strlen(request->message)
					  : 0;
	char *room = kvi_link_reserve(peer->link, sizeof(request->reply) + extra);

	if (!room)
		return false;
	memcpy(room, &request->reply, sizeof(request->reply));
	if (extra)
		memcpy(room + sizeof(request->reply),
		       has_result ? request->payload : request->message, extra);
	if (request->payload)
		peer->inline_used -= inline_charge(request->part.bytes);
	else
		peer->bulk_requests--;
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
	request->stripe->requests--;
	list_append(&peer->replies, &request->seat.node);
	if (first)
		send_reply(peer, request);
}

static int check_meaning(const struct peer *peer, const struct spec *spec,
			 const struct request_record *record)
{
	bool is_round = spec_is_round(spec, record->kind);
	bool has_src = record->src_access != ACCESS_NONE;

	if (!spec_has_range(spec, (struct span){record->offset, record->bytes}))
		return kvi_fail(-EPROTO, "its range is not within the value");
	if (is_round && !peer->lane->membership.is_member[peer->rank])
		return kvi_fail(-EPROTO, "it is no member");
	if (record->kind == KVL_OP_BROADCAST &&
	    (!is_round || (uint32_t)record->root >= peer->lane->membership.workers ||
	     has_src != ((uint32_t)record->root == peer->rank)))
		return kvi_fail(-EPROTO, "its broadcast makes no sense");
	if (!is_round && record->kind != KVL_OP_PULL && !has_src)
		return kvi_fail(-EPROTO, "it has no value");
	return 0;
}

/* What a worker has parked here is bounded: inline bytes by credit, and the rest by one a key. */
static int check_room(const struct peer *peer, const struct record *record, size_t bytes)
{
	const struct request_record *request = &record->request;

	if (!request_is_inline(request))
		return peer->bulk_requests < peer->lane->stripe_count
			       ? 0
			       : kvi_fail(-EPROTO, "it has more requests open than there are keys");
	if (bytes > peer->link->inline_max ||
	    peer->inline_used + inline_charge(bytes) > peer->lane->inline_credit)
		return kvi_fail(-EPROTO, "it is beyond its inline credit");
	if (request->src_access == ACCESS_INLINE && record->payload_bytes != bytes)
		return kvi_fail(-EPROTO, "it has %zu bytes for %zu", record->payload_bytes, bytes);
	return 0;
}

static struct request *new_request(struct peer *peer, struct stripe *stripe,
				   const struct record *record, struct span part)
{
	struct lane *lane = peer->lane;
	struct request *request = kvi_slab_take(&lane->requests);

	if (!request)
		return NULL;
	*request = (struct request){
		.seat = {.rank = peer->rank,
			 .number = record->request.round,
			 .root = record->request.kind == KVL_OP_BROADCAST ? record->request.root
									  : -1,
			 .range = {record->request.offset, record->request.bytes}},
		.peer = peer,
		.stripe = stripe,
		.record = record->request,
		.part = part,
	};
	if (request_is_inline(&record->request)) {
		request->payload = kvi_payload_take(&lane->payloads, inline_charge(part.bytes));
		if (!request->payload)
			return NULL;
		memcpy(request->payload, record->payload, record->payload_bytes);
		peer->inline_used += inline_charge(part.bytes);
	} else {
		peer->bulk_requests++;
	}
	peer->requests++;
	stripe->requests++;
	return request;
}

static int take_request(struct peer *peer, struct stripe *stripe, const struct record *record)
{
	const struct spec *spec = &stripe->tensor.spec;
	struct span part = span_clip((struct span){record->request.offset, record->request.bytes},
				     stripe->tensor.span);
	int status = check_meaning(peer, spec, &record->request);

	if (!status)
		status = check_room(peer, record, part.bytes);
	if (status)
		return kvi_fail(status, "a %s of key \"%s\" is wrong: %s",
				kvi_op_name(record->request.kind), spec->name, kvl_error());

	struct request *request = new_request(peer, stripe, record, part);

	if (request)
		kvi_stripe_admit(peer->lane, request);
	else
		kvi_lane_exhausted(peer->lane);
	return 0;
}

static int take_record(struct peer *peer, const struct record *record)
{
	struct lane *lane = peer->lane;

	if (record->type == RECORD_REPLY)
		return kvi_fail(-EPROTO, "a worker sent a reply");

	uint32_t key = record->type == RECORD_REQUEST ? record->request.key : record->cancel.key;
	struct stripe *stripe = key < lane->stripe_capacity ? lane->stripes[key] : NULL;

	if (record->type == RECORD_REQUEST)
		return stripe ? take_request(peer, stripe, record)
			      : kvi_fail(-EPROTO, "this lane has no key number %u", key);
	if (stripe) /* its reply may have crossed the cancel, and the key be gone since */
		kvi_stripe_cancel(lane, stripe, peer, record->cancel.id);
	return 0;
}

static void receive_record(struct link *link, const void *data, size_t bytes)
{
	struct record record;
	int status = kvi_record_decode(data, bytes, &record);

	if (!status)
		status = take_record(link->owner, &record);
	if (status)
		kvi_link_fail(link, status, "it broke the protocol: %s", kvl_error());
}

const struct link_handler kvi_peer_link_handler = {
	.record = receive_record,
	.writable = send_replies,
	.failed = link_failed,
};
