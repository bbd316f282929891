/* A lane's dealings with one worker: its link, its requests as they arrive, and the replies. */
#include <unistd.h>

#include "server/lane.h"

void kvi_peer_init(struct peer *peer, struct lane *lane, unsigned rank, uint32_t tenancy,
		   bool observer)
{
	*peer = (struct peer){.lane = lane,
			      .rank = rank,
			      .tenancy = tenancy,
			      .observer = observer,
			      .expected = tenancy > 0};
	list_init(&peer->replies);
	list_init(&peer->parcels);
	list_init(&peer->mail);
}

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

	if (hello->worker >= lane->membership.workers || !lane->peers[hello->worker].expected ||
	    hello->tenancy != lane->peers[hello->worker].tenancy)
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
	if (kvi_link_accept(&lane->hub, socket, hello, &offer, &peer->link)) {
		kvi_log(lane->logger, LOG_INFO, "no link for worker %u: %s", peer->rank,
			kvl_error());
		return;
	}
	peer->link->owner = peer;
	peer->transport = peer->link->transport;
}

bool kvi_peer_leave(struct peer *peer)
{
	if (peer->requests)
		return false;
	kvi_link_close(peer->link);
	peer->link = NULL;
	kvi_peer_send_mail(peer);
	kvi_stripes_remove_member(peer->lane, peer->rank);
	return true;
}

static void link_failed(struct link *link)
{
	struct peer *peer = link->owner;

	if (!peer->expected) /* until then, the worker falls back or reports it */
		kvi_member_suspect(peer->lane->config.member, KVL_ROLE_WORKER, peer->rank,
				   link->failure.message);
	else if (link->failure.status == -EMFILE &&
		 !peer->lane->started) /* which only we can know */
		kvi_member_abort(peer->lane->config.member, -EMFILE, link->failure.message);
}

static void free_request(struct lane *lane, struct request *request)
{
	if (request->record.kind == OP_MAIL)
		free(request->payload);
	else if (request->payload)
		kvi_stock_give(&lane->payloads, request->payload, request->sizes.held);
	if (request->message)
		free(request->message);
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
	kvi_seat_request_dropped(peer);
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
	if (!request->reply.status)
		tally_request(&peer->tally, request->record.dst_access ? request->sizes.dst : 0,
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
	kvi_peer_send_mail(peer);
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
	peer->tally.credit_stalls += first;
	/* The result is still the value itself, which may change before there is room. */
	if (has_inline_result(request) && !is_parcel(&request->record))
		request->result = memcpy(request->payload, request->result, request->sizes.dst);
}

static int check_shape(const struct spec *spec, const struct request_record *record)
{
	bool rows = record->flags & REQUEST_ROWS;

	if (record->kind == OP_RULE)
		return record->offset || record->bytes ? kvi_fail(-EPROTO, "it has a range") : 0;
	if (rows != spec_is_table(spec))
		return kvi_fail(-EPROTO, "it mistakes a table for a value, or a value for a table");
	if (rows ? record->offset || record->bytes > MAX_OP_ROWS
		 : !spec_has_range(spec, (struct span){record->offset, record->bytes}))
		return kvi_fail(-EPROTO, "its range is not within the value");
	if (rows ? record->bytes && record->kind != KVL_OP_PULL && !(record->flags & REQUEST_VALUES)
		 : !spec_is_round(spec, record->kind) && record->kind != KVL_OP_PULL &&
			    !record->src_access)
		return kvi_fail(-EPROTO, "it has no value");
	return 0;
}

static int check_meaning(const struct peer *peer, const struct spec *spec,
			 const struct request_record *record)
{
	bool is_round = spec_is_round(spec, record->kind);

	if (is_round && !peer->lane->membership.is_member[peer->rank])
		return kvi_fail(-EPROTO, "it is no member");
	if (record->kind == KVL_OP_BROADCAST &&
	    (!is_round || (uint32_t)record->root >= peer->lane->membership.workers ||
	     (record->src_access != ACCESS_NONE) != ((uint32_t)record->root == peer->rank)))
		return kvi_fail(-EPROTO, "its broadcast makes no sense");
	return check_shape(spec, record);
}

/* What a worker has parked here is bounded: inline bytes by credit, and the rest by a few a key. */
static int check_room(const struct peer *peer, const struct record *record,
		      struct request_sizes sizes)
{
	const struct request_record *request = &record->request;

	if (!request_is_inline(request))
		return peer->bulk_requests < (peer->lane->stripe_count + 1) * MAX_PARCELS
			       ? 0
			       : kvi_fail(-EPROTO, "it has more requests open than its keys allow");
	if (sizes.held > peer->link->inline_max || request->kind == OP_COLLECT ||
	    peer->inline_used + inline_charge(sizes.held) > peer->lane->inline_credit)
		return kvi_fail(-EPROTO, "it is beyond its inline credit");
	if (request->src_access == ACCESS_INLINE && record->payload_bytes != sizes.src)
		return kvi_fail(-EPROTO, "it has %zu bytes for %" PRIu64, record->payload_bytes,
				sizes.src);
	return 0;
}

static bool give_memory(struct lane *lane, struct request *request)
{
	const struct request_sizes *sizes = &request->sizes;
	bool parcel = is_parcel(&request->record);

	if (request->record.kind == OP_COLLECT || !(parcel || request->charge))
		return true;
	/* A segment is passed on as it is, to be freed. */
	request->payload = request->record.kind == OP_MAIL
				   ? malloc(sizes->held)
				   : kvi_stock_take(&lane->payloads, sizes->held);
	if (!request->payload)
		return false;
	request->input = request->payload;
	request->result = request->payload + (sizes->held - sizes->dst);
	return true;
}

/*
 * A value's inline input is folded from the link's own buffer if the request can be answered at
 * once, which it is if it completes its round. Only one that has to wait is copied.
 */
static void admit_with_borrowed_input(struct lane *lane, struct request *request,
				      const struct record *record)
{
	request->input = (char *)record->payload;
	lane->borrower = request;
	kvi_stripe_admit(lane, request);
	if (lane->borrower)
		request->input = memcpy(request->payload, record->payload, record->payload_bytes);
	lane->borrower = NULL;
}

static void admit_request(struct lane *lane, struct request *request, const struct record *record)
{
	struct peer *peer = request->peer;

	if (request_is_inline(&record->request))
		request->charge = inline_charge(request->sizes.held);
	if (!give_memory(lane, request)) {
		kvi_lane_exhausted(lane);
		return;
	}
	peer->inline_used += request->charge;
	peer->bulk_requests += !request->charge;
	peer->requests++;
	if (request->stripe)
		request->stripe->requests++;
	if (is_parcel(&request->record)) {
		if (record->payload_bytes)
			memcpy(request->input, record->payload, record->payload_bytes);
		kvi_parcel_admit(lane, request);
	} else if (record->payload_bytes) {
		admit_with_borrowed_input(lane, request, record);
	} else {
		kvi_stripe_admit(lane, request);
	}
}

static int check_segment(struct request *request, const struct record *record)
{
	uint64_t bytes = record->request.bytes;

	if (bytes - 1 >= MAX_VALUE_BYTES)
		return kvi_fail(-EPROTO, "a segment has an impossible length");
	request->sizes = (struct request_sizes){bytes, bytes, bytes};
	return check_room(request->peer, record, request->sizes);
}

/* Finds the request's stripe, and its part of that. */
static int check_op(const struct lane *lane, struct request *request, const struct record *record)
{
	const struct request_record *asked = &record->request;

	request->stripe = asked->key < lane->stripe_capacity ? lane->stripes[asked->key] : NULL;
	if (!request->stripe)
		return kvi_fail(-EPROTO, "this lane has no key number %u", asked->key);

	const struct tensor *tensor = &request->stripe->tensor;
	int status = check_meaning(request->peer, &tensor->spec, asked);

	if (!status && !is_parcel(asked)) {
		request->seat.range = (struct span){asked->offset, asked->bytes};
		request->part = span_clip(request->seat.range, tensor->span);
	}
	request->sizes = request_sizes(&tensor->spec, asked->kind, asked->flags,
				       is_parcel(asked) ? asked->bytes : request->part.bytes);
	if (!status)
		status = check_room(request->peer, record, request->sizes);
	if (status)
		return kvi_fail(status, "a %s of key \"%s\" is wrong: %s", kvi_op_name(asked->kind),
				tensor->spec.name, kvl_error());
	return 0;
}

static int take_request(struct peer *peer, const struct record *record)
{
	const struct request_record *asked = &record->request;
	struct lane *lane = peer->lane;
	struct request *request = slab_take(&lane->requests);

	if (!request) {
		kvi_lane_exhausted(lane);
		return 0;
	}
	/* A literal would be built on the stack and copied, with a stall on each mixed word. */
	memset(request, 0, sizeof(*request));
	request->seat.rank = peer->rank;
	request->seat.number = asked->round;
	request->seat.root = asked->kind == KVL_OP_BROADCAST ? asked->root : -1;
	request->peer = peer;
	request->record = *asked;
	request->has_source = asked->src_access != ACCESS_NONE;

	int status = asked->kind == OP_MAIL || asked->kind == OP_COLLECT
			     ? check_segment(request, record)
			     : check_op(lane, request, record);

	if (status)
		slab_give(&lane->requests, request);
	else
		admit_request(lane, request, record);
	return status;
}

static int take_record(struct peer *peer, const struct record *record)
{
	if (record->type != RECORD_REQUEST)
		return kvi_fail(-EPROTO, "a worker sent a lane's record");
	peer->expected = false;
	return peer->lane->exhausted ? 0 : take_request(peer, record);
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
