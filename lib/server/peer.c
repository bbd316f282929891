#include "server/peer.h"

#include <unistd.h>

#define INLINE_BUDGET (16 * MiB) /* for all of a lane's links */
#define MIN_INLINE_CREDIT (64 * KiB)
#define MAX_INLINE_CREDIT (2 * MiB)

void kvi_peer_expect(struct peers *peers, unsigned rank, uint32_t incarnation, bool observer)
{
	struct peer *peer = &peers->items[rank];

	*peer = (struct peer){
		.peers = peers,
		.state = incarnation ? PEER_EXPECTED : PEER_VACANT,
		.rank = rank,
		.incarnation = incarnation,
		.observer = observer,
	};
	list_init(&peer->staged);
	list_init(&peer->replies);
	list_init(&peer->marked);
	list_init(&peer->segments);
}

int kvi_peers_open(struct peers *peers, struct control_client *control, struct messenger *messenger)
{
	unsigned count = control->assign.max_workers;

	*peers = (struct peers){
		.control = control,
		.messenger = messenger,
		.items = calloc(count, sizeof(struct peer)),
		.inline_credit =
			clamp_u64(INLINE_BUDGET / count, MIN_INLINE_CREDIT, MAX_INLINE_CREDIT),
	};
	kvi_slab_init(&peers->requests, sizeof(struct request));
	if (!peers->items)
		return kvi_fail_memory("a lane");
	for (; peers->count < count; peers->count++) {
		bool taken = (int)peers->count < control->options->workers;

		kvi_peer_expect(peers, peers->count, taken,
				taken && control->workers[peers->count].observer);
	}
	return 0;
}

static void free_request(struct peers *peers, struct request *request)
{
	if (request->payload && request->record.kind == OP_SEND_SEGMENT)
		free(request->payload);
	else if (request->payload)
		kvi_buffer_cache_give(&peers->payloads, request->payload, request->body.sizes.held);
	if (request->message)
		free(request->message);
	if (request->record.flags & REQUEST_MARKS_SOURCE)
		list_remove(&request->marked_node);
	if (request->held)
		kvi_link_release(request->held);
	request->state = REQUEST_FREE;
	slab_give(&peers->requests, request);
}

static void disconnect(struct peer *peer)
{
	kvi_link_close(peer->endpoint.link);
	peer->endpoint.link = NULL;
}

void kvi_peers_disconnect(struct peers *peers)
{
	for (unsigned rank = 0; rank < peers->count; rank++)
		disconnect(&peers->items[rank]);
}

void kvi_peers_close(struct peers *peers)
{
	slab_for_each(struct request, request, &peers->requests)
		free_request(peers, request);
	kvi_slab_destroy(&peers->requests);
	kvi_buffer_cache_destroy(&peers->payloads);
	free(peers->items);
}

/* A latecomer may have taken the link for good, and would wait on it for ever. */
static void hang_up_on_latecomer(const struct peer *peer, const struct link *link)
{
	if (link->failure.status != -ECONNRESET)
		kvi_log(peer->peers->control->logger, LOG_WARN, "hangs up on worker %u: %s",
			peer->rank, link->failure.message);
	shutdown(link->socket, SHUT_RDWR);
}

void kvi_peer_link_failed(struct link *link)
{
	const struct peer *peer = link->owner;
	struct control_client *control = peer->peers->control;

	if (peer->state != PEER_EXPECTED) /* until then, the worker falls back or reports it */
		kvi_control_suspect(control, KVL_ROLE_WORKER, peer->rank, link->failure.message);
	else if (link->failure.status == -EMFILE && !peer->peers->started) /* only we can know */
		kvi_control_abort(control, -EMFILE, link->failure.message);
	else if (peer->peers->started && link->proven)
		hang_up_on_latecomer(peer, link);
}

void kvi_peers_start(struct peers *peers)
{
	peers->started = true;
	for (struct peer *peer = peers->items; peer < peers->items + peers->count; peer++) {
		if (peer->state == PEER_EXPECTED)
			peer->state = PEER_PRESENT;
		if (peer->endpoint.link && peer->endpoint.link->failure.status)
			kvi_peer_link_failed(peer->endpoint.link);
	}
}

static bool is_own_process(const struct peers *peers, int socket, uint32_t worker)
{
	struct ucred caller;
	socklen_t size = sizeof(caller);

	return (int)worker == peers->control->assign.worker &&
	       getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &caller, &size) == 0 &&
	       caller.pid == getpid();
}

static int check_hello(const struct peers *peers, const struct link_hello *hello, bool own_process)
{
	enum transport allowed = peers->control->options->transport;

	if (hello->worker >= peers->count || peers->items[hello->worker].state != PEER_EXPECTED ||
	    hello->incarnation != peers->items[hello->worker].incarnation)
		return kvi_fail(-EINVAL, "the job has no place for worker %u", hello->worker);
	if (allowed != TRANSPORT_AUTO && allowed != hello->transport && !own_process)
		return kvi_fail(-ENODEV, "it has transport=%s", kvi_transport_name(allowed));
	return 0;
}

void kvi_peers_accept(struct peers *peers, struct poll_group *group, struct link_offer offer,
		      int socket, const struct address *from, const struct link_hello *hello)
{
	offer.inline_credit = peers->inline_credit;
	offer.same_process =
		from->any.sa_family == AF_UNIX && is_own_process(peers, socket, hello->worker);

	int status = check_hello(peers, hello, offer.same_process);

	if (status) {
		kvi_link_refuse(socket, status);
		return;
	}

	struct peer *peer = &peers->items[hello->worker];
	struct link **link = &peer->endpoint.link;

	kvi_link_close(*link); /* the worker has given it up, and tries another transport */
	if (kvi_link_accept(group, socket, hello, &offer, link)) {
		kvi_log(peers->control->logger, LOG_INFO, "no link for worker %u: %s", peer->rank,
			kvl_error());
		return;
	}
	(*link)->owner = peer;
	peer->transport = (*link)->transport;
	peer->maps = (*link)->maps;
}

static struct segment *first_segment(const struct peer *peer)
{
	return list_first(&peer->segments, struct segment, node);
}

static void segment_sent(struct peer *peer)
{
	peer->offer = OFFER_NONE;
	kvi_messenger_sent(peer->peers->messenger,
			   container_of(list_shift(&peer->segments), struct segment, node));
}

/* Nothing follows a segment that must be fetched until the reply to that has gone. */
static void send_segments(struct peer *peer)
{
	struct link *link = peer->endpoint.link;

	while (!link && peer->offer != OFFER_TAKEN && !list_empty(&peer->segments))
		segment_sent(peer);
	while (link && !list_empty(&peer->segments) && !peer->offer && list_empty(&peer->replies)) {
		const struct segment *segment = first_segment(peer);
		const struct segment_record record = {.type = RECORD_SEGMENT,
						      .bytes = segment->bytes};
		size_t payload = segment->bytes <= link->inline_max ? segment->bytes : 0;
		char *room = kvi_link_reserve(link, sizeof(record) + payload);

		if (!room)
			return;
		memcpy(room, &record, sizeof(record));
		memcpy(room + sizeof(record), segment->data, payload);
		peer->counters.bytes_sent += payload;
		if (payload)
			segment_sent(peer);
		else
			peer->offer = OFFER_ANNOUNCED;
	}
}

void kvi_peer_post_segment(struct peer *peer, struct segment *segment)
{
	if (segment->incarnation != peer->incarnation) {
		kvi_messenger_sent(peer->peers->messenger, segment);
		return;
	}
	list_append(&peer->segments, &segment->node);
	send_segments(peer);
}

int kvi_peer_apply_segment(struct request *request)
{
	struct peer *peer = request->peer;

	if (request->record.kind == OP_SEND_SEGMENT) {
		kvi_messenger_deliver(peer->peers->messenger, KVL_ROLE_WORKER, peer->rank,
				      peer->incarnation, request->payload, request->record.bytes);
		request->payload = NULL;
		return 0;
	}
	/* A worker that has no memory for a segment fetches only its start. */
	if (peer->offer != OFFER_ANNOUNCED || first_segment(peer)->bytes < request->record.bytes)
		return kvi_fail(-EPROTO, "it collects a segment that there isn't");
	peer->offer = OFFER_TAKEN;
	request->body.result = (char *)first_segment(peer)->data;
	return 0;
}

bool kvi_peer_leave(struct peer *peer)
{
	if (peer->requests)
		return false;
	disconnect(peer);
	peer->state = PEER_LEFT;
	send_segments(peer);
	return true;
}

void kvi_peer_confirm_rank(const struct peer *peer)
{
	kvi_control_post(peer->peers->control,
			 &(struct control_message){.type = CONTROL_RANK, .rank.rank = peer->rank});
}

void kvi_peer_end_request(struct peer *peer)
{
	if (!--peer->requests && peer->state == PEER_LOST)
		kvi_peer_confirm_rank(peer);
}

static void drop_request(struct peer *peer, struct request *request)
{
	free_request(peer->peers, request);
	kvi_peer_end_request(peer);
}

void kvi_peer_lose(struct peer *peer)
{
	peer->state = PEER_LOST;
	send_segments(peer);
	if (!peer->requests)
		kvi_peer_confirm_rank(peer);
	list_drain(struct request, request, &peer->replies, node)
		drop_request(peer, request);
}

static bool give_memory(struct peers *peers, struct request *request)
{
	struct store_request *body = &request->body;

	if (request->record.kind == OP_RECV_SEGMENT)
		return true;
	if (request->record.kind == OP_SEND_SEGMENT) {
		/* The messenger frees it. With no memory, a long one fails only its send. */
		body->input = request->payload = kvi_memory_allocate(body->sizes.held);
		return request->payload || !request->charge;
	}
	if (op_is_pull(request->record.kind) && !kvi_memory_can_hold(body->sizes.held))
		return false;
	body->input = request->payload = kvi_buffer_cache_take(&peers->payloads, body->sizes.held);
	if (body->input)
		body->result = body->input + (body->sizes.held - body->sizes.dst);
	return body->input;
}

bool kvi_peer_take(struct request *request)
{
	struct peer *peer = request->peer;

	peer->inline_used += request->charge;
	peer->bulk_requests += !request->charge;
	peer->requests++;
	request->participant.missing = 0;
	if (request->record.flags & REQUEST_MARKS_SOURCE) {
		request->participant.missing = request->body.sizes.src;
		list_append(&peer->marked, &request->marked_node);
	}
	return !(request->charge || request->body.buffered) || give_memory(peer->peers, request);
}

/* It may have crossed with its request's refusal. */
bool kvi_peer_take_mark(struct peer *peer, const struct mark_record *mark)
{
	list_for_each(struct request, request, &peer->marked, marked_node) {
		uint64_t bytes = request->body.sizes.src;

		if (request->record.id != mark->id)
			continue;
		if (mark->bytes > bytes || bytes - mark->bytes > request->participant.missing)
			return false;
		request->participant.missing = bytes - mark->bytes;
		if (mark->bytes == bytes)
			list_remove(&request->marked_node);
		break;
	}
	return true;
}

void kvi_peer_mark_result(const struct request *request, uint64_t bytes)
{
	const struct mark_record mark = {RECORD_MARK, .id = request->record.id, .bytes = bytes};
	struct link *link = request->peer->endpoint.link;

	if (link)
		kvi_link_send(link, &mark, sizeof(mark), NULL, 0);
}

static bool has_inline_result(const struct request *request)
{
	return !request->reply.status && request->record.dst_access == ACCESS_INLINE;
}

static bool send_reply(struct peer *peer, struct request *request)
{
	const struct request_record *record = &request->record;
	const struct store_request *body = &request->body;
	bool has_result = has_inline_result(request);
	size_t extra = has_result         ? body->sizes.dst
		       : request->message ? strlen(request->message)
					  : 0;
	char *room = kvi_link_reserve(peer->endpoint.link, sizeof(request->reply) + extra);

	if (!room)
		return false;
	memcpy(room, &request->reply, sizeof(request->reply));
	if (extra)
		memcpy(room + sizeof(request->reply), has_result ? body->result : request->message,
		       extra);
	if (!request->reply.status && !(record->flags & REQUEST_ASKS))
		count_request(&peer->counters, record->dst_access ? body->sizes.dst : 0,
			      record->src_access ? body->sizes.src : 0);
	peer->inline_used -= request->charge;
	peer->bulk_requests -= !request->charge;
	peer->requests--;
	return true;
}

void kvi_peer_link_writable(struct link *link)
{
	struct peer *peer = link->owner;

	while (!list_empty(&peer->replies) && send_reply(peer, first_request(&peer->replies)))
		free_request(peer->peers,
			     container_of(list_shift(&peer->replies), struct request, node));
	send_segments(peer);
}

static void await_credit(struct peer *peer, struct request *request)
{
	struct store_request *body = &request->body;

	peer->counters.credit_stalls += list_empty(&peer->replies);
	request->state = REQUEST_AWAITS_CREDIT;
	list_append(&peer->replies, &request->node);
	/* The result is still the store's own memory, which may change before there is room. */
	if (has_inline_result(request) && !body->buffered)
		body->result = memcpy(request->payload, body->result, body->sizes.dst);
}

void kvi_peer_reply(struct request *request)
{
	struct peer *peer = request->peer;
	bool ends_offer = request->record.kind == OP_RECV_SEGMENT && request->body.result;

	request->reply.type = RECORD_REPLY;
	request->reply.id = request->record.id;
	if (peer->state == PEER_LOST)
		drop_request(peer, request);
	else if (list_empty(&peer->replies) && send_reply(peer, request))
		free_request(peer->peers, request);
	else
		await_credit(peer, request);
	if (ends_offer) {
		segment_sent(peer);
		send_segments(peer);
	}
}
