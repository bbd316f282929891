#include "worker/route.h"

#include <stdio.h>

/* Above this, a lane that can map the buffers does better without the two copies. */
enum { MAPPED_INLINE_BYTES = 256 };

/* A question that puts a write in order has no buffers, though its piece does. */
static bool moves_data(const struct piece *piece)
{
	return !(piece->request.flags & REQUEST_ASKS);
}

static bool is_shared(struct piece_buffer buffer)
{
	return !buffer.start || (buffer.region && buffer.region->id);
}

static bool goes_inline(const struct piece *piece)
{
	const struct route *route = piece->route;
	size_t bytes = piece->sizes.held;

	if (piece->request.flags & REQUEST_IN_PLACE)
		return false;
	if (bytes > MAPPED_INLINE_BYTES && piece->prefers_mapping && route->link->maps &&
	    is_shared(piece->src) && is_shared(piece->dst))
		return false;
	/* With no credit we send an address: waiting could deadlock rounds in another order. */
	return (piece->src.start || piece->dst.start) && piece->request.kind != OP_RECV_SEGMENT &&
	       moves_data(piece) && bytes <= route->link->inline_max &&
	       route->inline_used + inline_charge(bytes) <= route->link->inline_credit;
}

static inline enum access offer(const struct piece *piece, struct piece_buffer buffer, bool write,
				struct remote_buffer *remote)
{
	if (!buffer.start || !moves_data(piece))
		return ACCESS_NONE;
	return piece->is_inline ? ACCESS_INLINE : route_offer(piece->route, buffer, write, remote);
}

/* A mark waits for no request: its own is at the lane, where others may be waiting for it. */
static void send_marks(struct route *route)
{
	list_for_each(struct piece, piece, &route->marks, mark_node) {
		const struct mark_record mark = {RECORD_MARK, .id = slab_handle(piece),
						 .bytes = piece->sizes.src - piece->pacing.missing};

		if (!kvi_link_send(route->link, &mark, sizeof(mark), NULL, 0))
			return;
		piece_drop_mark(piece);
	}
}

static void mark(struct piece *piece)
{
	if (!piece->pacing.is_mark_due)
		list_append(&piece->route->marks, &piece->mark_node);
	piece->pacing.is_mark_due = true;
	send_marks(piece->route);
}

void kvi_piece_mark_source(struct piece *piece, uint64_t missing)
{
	if (missing == piece->pacing.missing)
		return;
	piece->pacing.missing = missing;
	if (piece->state == PIECE_AWAITS_REPLY && moves_data(piece))
		mark(piece);
}

/* False if the link is out of credit. */
static bool write_request(struct piece *piece)
{
	size_t payload = piece->is_inline && piece->src.start ? piece->sizes.src : 0;
	struct remote_buffer src = {0}, dst = {0};
	enum access src_access = offer(piece, piece->src, false, &src);
	enum access dst_access = offer(piece, piece->dst, true, &dst);
	struct request_record *record =
		kvi_link_reserve(piece->route->link, sizeof(*record) + payload);

	if (!record)
		return false;
	memcpy(record, &piece->request, offsetof(struct request_record, src_key));
	record->type = RECORD_REQUEST;
	record->src_access = src_access;
	record->dst_access = dst_access;
	record->id = slab_handle(piece);
	record->src_key = src.rkey;
	record->dst_key = dst.rkey;
	record->src_address = src.address;
	record->dst_address = dst.address;
	if (payload)
		memcpy(record + 1, piece->src.start, payload);
	piece->state = PIECE_AWAITS_REPLY;
	if (piece->pacing.take_mark && dst_access)
		record->flags |= REQUEST_WANTS_MARKS;
	if (piece->pacing.missing && src_access) {
		record->flags |= REQUEST_MARKS_SOURCE;
		mark(piece);
	}
	return true;
}

static void send_backlog(struct link *link)
{
	struct route *route = link->owner;

	route->routes->object_handler->writable(route->routes->object_owner, route);
	send_marks(route);
	list_for_each(struct piece, piece, &route->backlog, node) {
		if (!write_request(piece))
			return;
		list_remove(&piece->node);
	}
}

void kvi_piece_send(struct piece *piece)
{
	struct route *route = piece->route;

	piece->is_inline = goes_inline(piece);
	if (piece->is_inline)
		route->inline_used += inline_charge(piece->sizes.held);
	if (list_empty(&route->backlog)) {
		if (write_request(piece))
			return;
		route->counters.credit_stalls++;
	}
	piece->state = PIECE_AWAITS_CREDIT;
	list_append(&route->backlog, &piece->node);
}

static inline void answer(struct piece *piece)
{
	if (!piece->outcome.status && moves_data(piece))
		count_request(&piece->route->counters, piece->src.start ? piece->sizes.src : 0,
			      piece->dst.start ? piece->sizes.dst : 0);
	piece->state = PIECE_ANSWERED;
	list_append(piece->answered, &piece->node);
}

void kvi_piece_read(struct piece *piece, const struct reply_record *last, uint64_t offset)
{
	struct link *link = piece->route->link;

	if (piece->sizes.dst <= link->inline_max || piece->pacing.take_mark ||
	    !route_can_read_into(piece->route, piece->dst.region)) {
		kvi_piece_send(piece);
		return;
	}
	piece->state = PIECE_AWAITS_VALUE;
	piece->is_inline = false;
	piece->reply = *last;
	piece->reply.contributors = 0;
	piece->transfer = (struct transfer){.owner = piece,
					    .direct = true,
					    .priority = piece->request.priority,
					    .local = piece->dst.start,
					    .region = piece->dst.region,
					    .bytes = piece->sizes.dst,
					    .remote = {last->value_address, last->value_key},
					    .span.offset = offset};
	kvi_link_start(link, &piece->transfer);
}

static void read_version(struct piece *piece)
{
	piece->state = PIECE_AWAITS_VERSION;
	piece->transfer = (struct transfer){
		.owner = piece,
		.direct = true,
		.priority = INT32_MAX,
		.bytes = sizeof(uint64_t),
		.remote = {piece->reply.value_address - VERSION_OFFSET, piece->reply.value_key}};
	kvi_link_start(piece->route->link, &piece->transfer);
}

/*
 * The version is read only after the value's read has completed, since a device may fetch two
 * reads in either order. If it is still that of the last reply, no write began in between.
 */
void kvi_routes_finish_reads(struct routes *routes)
{
	list_drain(struct transfer, transfer, &routes->group.finished, node) {
		struct piece *piece = transfer->owner;

		if (transfer->span.request & OBJECT_ID_BIT)
			routes->object_handler->has_read(routes->object_owner, transfer);
		else if (piece->state == PIECE_AWAITS_VALUE)
			read_version(piece);
		else if (transfer->word == piece->reply.version)
			answer(piece);
		else
			kvi_piece_send(piece);
	}
}

/* A lane may speak only of pieces that were sent to it and that it hasn't answered. */
static inline struct piece *find_sent(const struct route *route, uint64_t id)
{
	struct piece *piece = slab_find(&route->routes->pieces, id);

	return piece && piece->state == PIECE_AWAITS_REPLY && piece->route == route ? piece : NULL;
}

static char *locate(struct link *link, const struct frame_span *span, size_t bytes, bool store)
{
	struct route *route = link->owner;

	if (span->request & OBJECT_ID_BIT)
		return route->routes->object_handler->locate(route->routes->object_owner, route,
							     span, bytes, store);

	const struct piece *piece = find_sent(route, span->request);
	char *start = !piece ? NULL : store ? piece->dst.start : piece->src.start;

	if (!start || !moves_data(piece) ||
	    !range_fits(span->offset, bytes, store ? piece->sizes.dst : piece->sizes.src))
		return NULL;
	return start + span->offset;
}

void kvi_route_read_refusal(const struct route *route, const struct record *record,
			    char message[REASON_MAX])
{
	memcpy(message, record->payload, record->payload_bytes);
	kvi_text_sanitize(message, record->payload_bytes + 1);
	if (!message[0])
		snprintf(message, REASON_MAX,
			 "server %u refused it, with no memory left to say why", route->server);
}

COLD static void take_refusal(struct piece *piece, const struct record *record)
{
	struct control_client *control = piece->route->routes->control;
	int status = wire_status(record->reply.status);
	char message[REASON_MAX];

	kvi_route_read_refusal(piece->route, record, message);
	if (status == -ENOTCONN && !control->assign.elastic)
		kvi_control_report_refused_sum(control, message);
	outcome_record(&piece->outcome, status, message);
}

static int take_reply(struct route *route, const struct record *record)
{
	const struct reply_record *reply = &record->reply;
	struct piece *piece = record->type == RECORD_REPLY ? find_sent(route, reply->id) : NULL;

	if (!piece || kvi_link_is_sending(route->link, reply->id))
		return kvi_fail(-EPROTO, "a record answers no request");

	size_t expected = piece->is_inline && piece->dst.start ? piece->sizes.dst : 0;

	if (reply->status ? record->payload_bytes >= REASON_MAX : record->payload_bytes != expected)
		return kvi_fail(-EPROTO, "a reply has %zu bytes too", record->payload_bytes);
	if (piece->is_inline)
		route->inline_used -= inline_charge(piece->sizes.held);
	if (reply->status)
		take_refusal(piece, record);
	else if (expected)
		memcpy(piece->dst.start, record->payload, expected);
	piece->reply = *reply;
	piece_drop_mark(piece);
	answer(piece);
	return 0;
}

static int take_mark(const struct route *route, const struct mark_record *mark)
{
	struct piece *piece = find_sent(route, mark->id);

	if (!piece || !piece->pacing.take_mark || !moves_data(piece) ||
	    mark->bytes > piece->sizes.dst)
		return kvi_fail(-EPROTO, "it marked a result that no request awaits");
	piece->pacing.take_mark(piece, mark->bytes);
	return 0;
}

static void receive_record(struct link *link, const void *data, size_t bytes)
{
	struct route *route = link->owner;
	struct record record;
	int status = kvi_record_decode(data, bytes, &record);

	if (!status && record.type == RECORD_SEGMENT)
		status = route->routes->handler->segment(route->routes->owner, route, &record);
	else if (!status && record.type == RECORD_MARK)
		status = take_mark(route, &record.mark);
	else if (!status && record.type == RECORD_OBJECT_REPLY)
		status = route->routes->object_handler->reply(route->routes->object_owner, route,
							      &record);
	else if (!status)
		status = take_reply(route, &record);
	if (status)
		kvi_link_fail(link, status, "it broke the protocol: %s", kvl_error());
}

/* The pieces stay under way until the scheduler has said whose fault it is. */
static void link_failed(struct link *link)
{
	const struct route *route = link->owner;
	struct control_client *control = route->routes->control;

	if (link->failure.status == -EFAULT)
		kvi_control_abort(control, -EFAULT,
				  "failed: a request's buffer is not valid memory");
	else if (!route->routes->retired)
		kvi_control_suspect(control, KVL_ROLE_SERVER, route->server, link->failure.message);
}

int kvi_routes_open(struct routes *routes, struct control_client *control,
		    const struct route_handler *handler, void *owner)
{
	static const struct link_handler link_handler = {
		.record = receive_record,
		.writable = send_backlog,
		.failed = link_failed,
		.locate = locate,
	};

	*routes = (struct routes){.control = control, .handler = handler, .owner = owner};
	routes->group = (struct poll_group){
		.options = control->options,
		.logger = control->logger,
		.handler = &link_handler,
		.link_count = (unsigned)control->lane_count,
		.peer_count = control->assign.max_workers - 1,
		.peer_timeout = control->assign.peer_timeout,
	};
	kvi_slab_init(&routes->pieces, sizeof(struct piece));

	int status = kvi_poll_group_open(&routes->group);

	if (status)
		return status;
	routes->to = calloc(control->lane_count, sizeof(*routes->to));
	if (!routes->to)
		return kvi_fail_memory("the links");
	routes->count = control->lane_count;
	for (size_t lane = 0; lane < routes->count; lane++) {
		routes->to[lane].routes = routes;
		routes->to[lane].server = control->lanes[lane].server;
		list_init(&routes->to[lane].backlog);
		list_init(&routes->to[lane].marks);
	}
	return 0;
}

void kvi_routes_withdraw(struct routes *routes, const struct region *region)
{
	for (size_t lane = 0; lane < routes->count; lane++)
		if (routes->to[lane].link)
			kvi_link_withdraw(routes->to[lane].link, region);
}

void kvi_routes_disconnect(struct routes *routes)
{
	for (size_t lane = 0; lane < routes->count; lane++) {
		kvi_link_close(routes->to[lane].link);
		routes->to[lane].link = NULL;
	}
	list_init(&routes->group.finished);
}

void kvi_routes_close(struct routes *routes)
{
	kvi_poll_group_close(&routes->group);
	kvi_slab_destroy(&routes->pieces);
	free(routes->to);
}
