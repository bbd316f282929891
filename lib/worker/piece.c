/* What a worker says to a lane about one stripe's part of an op, and what it makes of the answer.
 */
#include "worker/state.h"

/* Above this, a lane that can map the buffers does better without the two copies. */
enum { MAPPED_INLINE_BYTES = 256 };

static enum access offer(const struct piece *piece, bool dst, struct handle *handle)
{
	const char *start = dst ? piece->dst : piece->src;

	*handle = (struct handle){0};
	if (!start || piece->op->phase < PHASE_DECIDE)
		return ACCESS_NONE;
	if (piece->is_inline)
		return ACCESS_INLINE;
	return kvi_link_expose(piece->stripe->route->link,
			       dst ? piece->dst_region : piece->src_region, start, dst, handle)
		       ? ACCESS_DIRECT
		       : ACCESS_STREAMED;
}

static uint32_t question(const struct op *op)
{
	if (op->phase == PHASE_FENCE)
		return (op->ordering & ~REQUEST_FENCED) | REQUEST_ASKS_FENCE;
	return op->phase == PHASE_TICKET ? REQUEST_ASKS_TICKET : REQUEST_ASKS_VALUE;
}

/* Sets the request's flags, and gives its range. */
static struct span describe(const struct piece *piece, uint32_t *flags)
{
	const struct op *op = piece->op;

	if (op->phase < PHASE_DECIDE) {
		*flags = question(op) | (uint32_t)op->args.flags;
		return (struct span){0};
	}
	*flags = op_flags(op) | op->ordering;
	if (*flags & REQUEST_ROWS)
		return (struct span){0, piece->rows};
	return op->args.kind == OP_SCAN_ROWS ? piece->part : op_range(&op->args);
}

static bool send_request(struct piece *piece)
{
	const struct kvl_op *args = &piece->op->args;
	size_t payload = piece->is_inline && piece->src ? piece->sizes.src : 0;
	uint32_t flags;
	const struct span range = describe(piece, &flags);
	bool has_won = args->kind == KVL_OP_SET_ONCE && piece->op->contributors;
	struct handle src, dst;
	enum access src_access = offer(piece, false, &src), dst_access = offer(piece, true, &dst);
	struct request_record *record =
		kvi_link_reserve(piece->stripe->route->link, sizeof(*record) + payload);

	if (!record)
		return false;
	record->type = RECORD_REQUEST;
	record->kind = (uint8_t)(has_won ? KVL_OP_SET : args->kind);
	record->src_access = src_access;
	record->dst_access = dst_access;
	record->key = args->key->id;
	record->id = slab_handle(piece);
	record->offset = range.offset;
	record->bytes = range.bytes;
	record->round = piece->op->round;
	if (flags & REQUEST_FENCED)
		record->admissions = piece->op->admissions;
	else if (flags & REQUEST_HAS_TICKET)
		record->exclusives = piece->op->ticket.exclusives;
	else
		record->root = args->root;
	record->priority = args->priority;
	record->flags = flags;
	record->epoch = piece->op->ticket.epoch;
	record->after = piece->op->ticket.after;
	record->src_key = src.key;
	record->dst_key = dst.key;
	record->src_address = src.address;
	record->dst_address = dst.address;
	if (payload)
		memcpy(record + 1, piece->src, payload);
	return true;
}

static void send_backlog(struct link *link)
{
	struct route *route = link->owner;

	while (!list_empty(&route->backlog)) {
		struct piece *piece = list_first(&route->backlog, struct piece, backlog_node);

		if (!send_request(piece))
			return;
		piece->state = PIECE_SENT;
		list_remove(&piece->backlog_node);
	}
}

static void send_in_turn(struct piece *piece)
{
	struct route *route = piece->stripe->route;
	bool first = list_empty(&route->backlog);

	piece->state = PIECE_UNSENT;
	list_append(&route->backlog, &piece->backlog_node);
	if (!first)
		return;
	send_backlog(route->link);
	route->counters.credit_stalls += !list_empty(&route->backlog);
}

static bool is_shared(const void *start, const struct region *region)
{
	return !start || (region && region->id);
}

static bool goes_inline(const struct piece *piece)
{
	const struct kvl_op *args = &piece->op->args;
	const struct route *route = piece->stripe->route;
	size_t bytes = piece->sizes.held;

	/* With no credit we send an address: waiting could deadlock rounds in another order. */
	if ((!piece->src && !piece->dst) || args->kind == OP_RECV_SEGMENT ||
	    piece->op->phase < PHASE_DECIDE || bytes > route->link->inline_max ||
	    route->inline_used + inline_charge(bytes) > route->link->inline_credit)
		return false;
	return bytes <= MAPPED_INLINE_BYTES || !route->link->maps ||
	       args->key->spec.mode == KVL_MODE_ASYNC ||
	       !is_shared(piece->src, piece->src_region) ||
	       !is_shared(piece->dst, piece->dst_region);
}

static bool reads_by_itself(const struct piece *piece)
{
	const struct link *link = piece->stripe->route->link;

	return piece->op->args.kind == KVL_OP_PULL && piece->stripe->version && !piece->op->tries &&
	       piece->part.bytes > link->inline_max &&
	       link_has_registered(link, piece->dst_region) &&
	       piece->dst_region->access & REGION_LOCAL_WRITE;
}

static void read_stripe(struct piece *piece, enum piece_state state)
{
	const struct key_stripe *stripe = piece->stripe;
	struct transfer *transfer = &piece->transfer;

	piece->state = state;
	*transfer = (struct transfer){.owner = piece, .direct = true, .remote = stripe->value};
	if (state == PIECE_READING) {
		transfer->priority = piece->op->args.priority;
		transfer->local = piece->dst;
		transfer->region = piece->dst_region;
		transfer->bytes = piece->part.bytes;
		transfer->span.offset = piece->part.offset - stripe->span.offset;
	} else {
		transfer->priority = INT32_MAX;
		transfer->bytes = sizeof(uint64_t);
		transfer->remote.address -= VERSION_OFFSET;
	}
	kvi_link_start(stripe->route->link, transfer);
}

void kvi_piece_start(struct piece *piece)
{
	piece->is_inline = goes_inline(piece);
	if (piece->is_inline)
		piece->stripe->route->inline_used += inline_charge(piece->sizes.held);
	if (reads_by_itself(piece))
		read_stripe(piece, PIECE_READING);
	else
		send_in_turn(piece);
}

/*
 * The version is read only after the value's read has completed, since a device may fetch two
 * reads in either order. If it is still that of the last reply, no write began in between.
 */
void kvi_piece_transfer_done(struct worker *worker, struct piece *piece)
{
	if (piece->state == PIECE_READING) {
		read_stripe(piece, PIECE_CHECKING);
	} else if (piece->transfer.word == piece->stripe->version) {
		kvi_op_piece_done(worker, piece, 0, NULL);
	} else {
		piece->stripe->version = 0;
		send_in_turn(piece);
	}
}

/* A lane may speak only of pieces that were sent to it and that it hasn't answered. */
static struct piece *find_sent(const struct link *link, uint64_t id)
{
	const struct route *route = link->owner;
	struct piece *piece = slab_find(&route->worker->pieces, id);

	return piece && piece->state == PIECE_SENT && piece->stripe->route == route ? piece : NULL;
}

static char *locate(struct link *link, const struct frame_span *span, size_t bytes, bool store)
{
	const struct piece *piece = find_sent(link, span->request);
	char *start = !piece ? NULL : store ? piece->dst : piece->src;

	if (!start || piece->op->phase < PHASE_DECIDE ||
	    !range_fits(span->offset, bytes, store ? piece->sizes.dst : piece->sizes.src))
		return NULL;
	return start + span->offset;
}

static int take_reply(struct link *link, const struct record *record)
{
	struct worker *worker = ((struct route *)link->owner)->worker;
	const struct reply_record *reply = &record->reply;
	struct piece *piece = record->type == RECORD_REPLY ? find_sent(link, reply->id) : NULL;
	char message[REASON_MAX];

	if (!piece || kvi_link_is_sending(link, reply->id))
		return kvi_fail(-EPROTO, "a record answers no request");

	size_t expected = piece->is_inline && piece->dst ? piece->sizes.dst : 0;

	if (reply->status ? record->payload_bytes >= sizeof(message)
			  : record->payload_bytes != expected)
		return kvi_fail(-EPROTO, "a reply has %zu bytes too", record->payload_bytes);
	if (piece->is_inline)
		piece->stripe->route->inline_used -= inline_charge(piece->sizes.held);
	if (reply->status) {
		memcpy(message, record->payload, record->payload_bytes);
		kvi_text_sanitize(message, record->payload_bytes + 1);
		if (wire_status(reply->status) == -ENOTCONN && !worker->control->assign.elastic)
			kvi_control_report_refused_sum(worker->control, message);
		kvi_op_piece_done(worker, piece, wire_status(reply->status), message);
		return 0;
	}
	if (expected)
		memcpy(piece->dst, record->payload, expected);
	piece->stripe->version = reply->version;
	piece->stripe->value = (struct handle){reply->value_address, reply->value_key};
	piece->stripe->stamp = reply->position;
	piece->stripe->cut_short = reply->flags & REPLY_CUT_SHORT;
	kvi_op_take_reply(piece->op, reply);
	kvi_op_piece_done(worker, piece, 0, NULL);
	return 0;
}

static void receive_record(struct link *link, const void *data, size_t bytes)
{
	struct record record;
	int status = kvi_record_decode(data, bytes, &record);

	if (!status)
		status = record.type == RECORD_SEGMENT ? kvi_segment_receive(link->owner, &record)
						       : take_reply(link, &record);
	if (status)
		kvi_link_fail(link, status, "it broke the protocol: %s", kvl_error());
}

/* The ops stay pending until the scheduler has said whose fault it is. */
static void link_failed(struct link *link)
{
	struct route *route = link->owner;
	struct control_client *control = route->worker->control;

	if (link->failure.status == -EFAULT)
		kvi_control_abort(control, -EFAULT,
				  "failed: a request's buffer is not valid memory");
	else if (!route->worker->retired)
		kvi_control_suspect(control, KVL_ROLE_SERVER, route->server, link->failure.message);
}

const struct link_handler kvi_piece_link_handler = {
	.record = receive_record,
	.writable = send_backlog,
	.failed = link_failed,
	.locate = locate,
};
