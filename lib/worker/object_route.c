#include "worker/object_route.h"

static uint64_t id_of(const struct object_piece *piece)
{
	return slab_handle(piece) | OBJECT_ID_BIT;
}

struct object_piece *kvi_object_piece_new(struct object_routes *routes, void *owner)
{
	struct object_piece *piece = slab_take(&routes->pieces);

	if (!piece)
		return NULL;
	piece->state = OBJECT_PIECE_IDLE;
	list_init(&piece->node);
	piece->owner = owner;
	piece->name = piece->after = piece->payload = NULL;
	piece->buffer = (struct piece_buffer){0};
	piece->give_up = NULL;
	piece->outcome = (struct outcome){0};
	return piece;
}

void kvi_object_piece_free(struct object_routes *routes, struct object_piece *piece)
{
	if (piece->state == OBJECT_PIECE_AWAITS_REPLY && piece->to->route->link) {
		piece->owner = NULL;
		return;
	}
	list_remove(&piece->node);
	outcome_clear(&piece->outcome);
	if (piece->payload)
		free(piece->payload);
	slab_give(&routes->pieces, piece);
}

static void move_to(struct object_piece *piece, enum object_piece_state state, struct list *list)
{
	piece->state = state;
	list_remove(&piece->node);
	if (list)
		list_append(list, &piece->node);
}

/* No event on a link comes with such an answer, so a thread that sleeps on them must be told. */
static void answer_unprompted(struct object_routes *routes, struct object_piece *piece)
{
	move_to(piece, OBJECT_PIECE_ANSWERED, &routes->answered);
	if (routes->routes->group.reactor.armed)
		poll_group_wake(&routes->routes->group);
}

void kvi_object_piece_skip(struct object_routes *routes, struct object_piece *piece)
{
	piece->request.step = 0;
	piece->reply = (struct object_reply){0};
	answer_unprompted(routes, piece);
}

/* ---- Requests ------------------------------------------------------------------------------- */

static bool can_stage(const struct object_routes *routes, const struct route *route)
{
	return route_can_read_into(route, routes->staging.region);
}

static void offer_buffer(const struct object_routes *routes, struct object_piece *piece)
{
	const struct route *route = piece->to->route;
	struct object_request *request = &piece->request;
	bool is_source = step_has_source(request->step);
	size_t head = is_source ? sizeof(*request) + request->name_bytes : 0;
	struct remote_buffer remote = {0};

	if (!request->bytes || !(is_source || step_has_destination(request->step)))
		request->access = ACCESS_NONE;
	else if (request->bytes <= route->link->inline_max &&
		 head + request->bytes <= link_max_record(route->link))
		request->access = ACCESS_INLINE;
	else
		request->access = route_offer(route, piece->buffer, !is_source, &remote);
	request->address = remote.address;
	request->rkey = remote.rkey;
	if (request->access > ACCESS_INLINE && !is_source &&
	    (route_can_read_into(route, piece->buffer.region) || can_stage(routes, route)))
		request->flags |= OBJECT_CAN_FETCH;
}

/* These two are false if the link is out of credit. */
static bool write_request(const struct object_routes *routes, struct object_piece *piece)
{
	struct object_request *request = &piece->request;
	char head[sizeof(*request) + 2 * (size_t)KVL_OBJECT_NAME_MAX];

	request->type = RECORD_OBJECT_REQUEST;
	request->id = id_of(piece);
	offer_buffer(routes, piece);

	char *end = mempcpy(head, request, sizeof(*request));
	bool has_payload = request->access == ACCESS_INLINE && step_has_source(request->step);

	if (request->name_bytes)
		end = mempcpy(end, piece->name, request->name_bytes);
	if (request->after_bytes)
		end = mempcpy(end, piece->after, request->after_bytes);
	return kvi_link_send(piece->to->route->link, head, (size_t)(end - head),
			     piece->buffer.start, has_payload ? request->bytes : 0);
}

static bool write_release(const struct object_piece *piece)
{
	const struct object_request release = {.type = RECORD_OBJECT_REQUEST,
					       .step = OBJECT_RELEASE,
					       .flags = OBJECT_ONE_WAY,
					       .handle = piece->reply.lease};

	return kvi_link_send(piece->to->route->link, &release, sizeof(release), NULL, 0);
}

/* Moves the next piece, if any, from the window's queues to the backlog. */
static void admit_next(struct object_routes *routes, struct object_route *to)
{
	while (to->open < OBJECT_WINDOW) {
		struct list *queue = list_empty(&to->continuing) ? &to->fresh : &to->continuing;

		if (list_empty(queue))
			return;

		struct object_piece *piece = list_first(queue, struct object_piece, node);

		if (piece->give_up && *piece->give_up) {
			kvi_object_piece_skip(routes, piece);
		} else {
			to->open++;
			move_to(piece, OBJECT_PIECE_AWAITS_CREDIT, &to->backlog);
		}
	}
}

static void send_backlog(struct object_routes *routes, struct object_route *to)
{
	for (admit_next(routes, to); !list_empty(&to->backlog); admit_next(routes, to)) {
		struct object_piece *piece = list_first(&to->backlog, struct object_piece, node);
		bool releases = piece->state == OBJECT_PIECE_RELEASES;

		if (!(releases ? write_release(piece) : write_request(routes, piece)))
			return;
		to->open -= releases;
		if (releases || piece->request.flags & OBJECT_ONE_WAY)
			answer_unprompted(routes, piece);
		else
			move_to(piece, OBJECT_PIECE_AWAITS_REPLY, NULL);
	}
}

void kvi_object_piece_send(struct object_routes *routes, struct object_piece *piece, unsigned lane)
{
	struct object_route *to = piece->to = &routes->to[lane];
	bool was_clear = list_empty(&to->backlog);
	bool is_fresh = piece->request.step == OBJECT_BEGIN ||
			(piece->request.name_bytes && piece->request.step != OBJECT_COMMIT);

	piece->reply = (struct object_reply){0};
	piece->bytes = 0;
	if (object_request_takes_window(&piece->request))
		move_to(piece, OBJECT_PIECE_AWAITS_WINDOW, is_fresh ? &to->fresh : &to->continuing);
	else
		move_to(piece, OBJECT_PIECE_AWAITS_CREDIT, &to->backlog);
	if (!was_clear)
		return;
	send_backlog(routes, to);
	to->route->counters.credit_stalls += !list_empty(&to->backlog);
}

/* ---- One-sided reads ------------------------------------------------------------------------ */

static void start_read(struct object_piece *piece, struct transfer *transfer,
		       struct piece_buffer target, uint64_t bytes)
{
	*transfer = (struct transfer){.owner = piece,
				      .direct = true,
				      .priority = piece->request.priority,
				      .local = target.start,
				      .region = target.region,
				      .bytes = bytes,
				      .remote = {piece->reply.address, piece->reply.rkey},
				      .span = {id_of(piece), piece->requested}};
	piece->requested += bytes;
	kvi_link_start(piece->to->route->link, transfer);
}

static void hand_out_slots(struct object_routes *routes)
{
	while (!list_empty(&routes->free_slots) && !list_empty(&routes->slotless)) {
		struct object_piece *piece =
			list_first(&routes->slotless, struct object_piece, node);
		struct transfer *slot =
			container_of(list_shift(&routes->free_slots), struct transfer, node);
		char *room = routes->staging.start + (slot - routes->slots) * READ_SLOT_BYTES;

		start_read(piece, slot, (struct piece_buffer){room, routes->staging.region},
			   min_u64(piece->bytes - piece->requested, READ_SLOT_BYTES));
		move_to(piece, OBJECT_PIECE_READS,
			piece->requested < piece->bytes ? &routes->slotless : NULL);
	}
}

static void begin_reading(struct object_routes *routes, struct object_piece *piece)
{
	piece->requested = piece->landed = 0;
	if (route_can_read_into(piece->to->route, piece->buffer.region)) {
		move_to(piece, OBJECT_PIECE_READS, NULL);
		start_read(piece, &piece->transfer, piece->buffer, piece->bytes);
	} else {
		move_to(piece, OBJECT_PIECE_READS, &routes->slotless);
		hand_out_slots(routes);
	}
}

/* The release must follow the last completion: a device may let a write pass an earlier read. */
static void take_read(void *owner, struct transfer *transfer)
{
	struct object_routes *routes = owner;
	struct object_piece *piece = transfer->owner;

	piece->landed += transfer->bytes;
	if (transfer != &piece->transfer) {
		memcpy(piece->buffer.start + transfer->span.offset, transfer->local,
		       transfer->bytes);
		list_append(&routes->free_slots, &transfer->node);
		hand_out_slots(routes);
	}
	if (piece->landed < piece->bytes)
		return;
	move_to(piece, OBJECT_PIECE_RELEASES, &piece->to->backlog);
	send_backlog(routes, piece->to);
}

/* ---- Replies -------------------------------------------------------------------------------- */

static struct object_piece *find_sent(const struct object_routes *routes, const struct route *route,
				      uint64_t id)
{
	struct object_piece *piece = slab_find(&routes->pieces, id ^ OBJECT_ID_BIT);

	return piece && piece->state == OBJECT_PIECE_AWAITS_REPLY && piece->to->route == route
		       ? piece
		       : NULL;
}

static char *locate(void *owner, struct route *route, const struct frame_span *span, size_t bytes,
		    bool store)
{
	const struct object_piece *piece = find_sent(owner, route, span->request);

	if (!piece || piece->request.access <= ACCESS_INLINE ||
	    store != step_has_destination(piece->request.step) ||
	    !range_fits(span->offset, bytes, piece->request.bytes))
		return NULL;
	return piece->buffer.start + span->offset;
}

static unsigned allowed_flags(const struct object_request *request)
{
	unsigned located = request->flags & OBJECT_CAN_FETCH ? OBJECT_LOCATED : 0;

	switch (request->step) {
	case OBJECT_BEGIN:
	case OBJECT_OPEN:
		return OBJECT_LEASED;
	case OBJECT_GET:
		return OBJECT_LEASED | located;
	case OBJECT_READ:
		return located;
	case OBJECT_PUT:
	case OBJECT_COMMIT:
	case OBJECT_DELETE:
	case OBJECT_RELEASE:
		return OBJECT_MUST_DROP;
	default:
		return request->step == OBJECT_LIST ? OBJECT_LISTS_MORE : 0;
	}
}

/* Also works out how many bytes the piece gets. */
static bool makes_sense(struct object_piece *piece, const struct record *record)
{
	const struct object_request *request = &piece->request;
	const struct object_reply *reply = &record->object_reply;
	bool must_lease = request->step == OBJECT_BEGIN || request->step == OBJECT_OPEN;
	unsigned flags = reply->flags;

	if (reply->status)
		return !flags && record->payload_bytes < REASON_MAX;
	if (flags & ~allowed_flags(request) || flags & (flags - 1) || (must_lease && !flags) ||
	    reply->bytes > MAX_VALUE_BYTES ||
	    (flags & OBJECT_MUST_DROP && reply->dropped_bytes > MAX_VALUE_BYTES))
		return false;
	if (request->step == OBJECT_LIST || request->step == OBJECT_USAGE)
		return request->step == OBJECT_LIST ||
		       record->payload_bytes == sizeof(struct kvl_object_usage);
	if (request->step == OBJECT_READ)
		piece->bytes = request->bytes;
	if (request->step == OBJECT_GET && !object_get_fits(request, reply->bytes, &piece->bytes))
		return false;
	if (flags & OBJECT_LEASED)
		piece->bytes = 0;
	if (flags & OBJECT_LOCATED)
		return piece->bytes && !record->payload_bytes;
	return record->payload_bytes == piece->bytes ||
	       (!record->payload_bytes && request->access > ACCESS_INLINE);
}

static void take_payload(struct object_piece *piece, const struct record *record)
{
	char message[REASON_MAX];

	if (record->object_reply.status) {
		piece->outcome.status = wire_status(record->object_reply.status);
		kvi_route_read_refusal(piece->to->route, record, message);
		piece->outcome.message = record->payload_bytes ? strdup(message) : NULL;
	} else if (piece->bytes) {
		memcpy(piece->buffer.start, record->payload, record->payload_bytes);
	} else if (record->payload_bytes && (piece->payload = malloc(record->payload_bytes))) {
		memcpy(piece->payload, record->payload, record->payload_bytes);
	} else if (record->payload_bytes) {
		outcome_record(&piece->outcome, -ENOMEM, "out of memory for a reply");
	}
	piece->payload_bytes = record->payload_bytes;
}

static int take_reply(void *owner, struct route *route, const struct record *record)
{
	struct object_routes *routes = owner;
	const struct object_reply *reply = &record->object_reply;
	struct object_piece *piece = find_sent(routes, route, reply->id);

	if (!piece || kvi_link_is_sending(route->link, reply->id))
		return kvi_fail(-EPROTO, "a record answers no request");
	if (!makes_sense(piece, record))
		return kvi_fail(-EPROTO, "a reply to step %u of an object has impossible fields",
				piece->request.step);
	piece->reply = *reply;
	take_payload(piece, record);
	if (!reply->status && (piece->bytes || step_has_source(piece->request.step)))
		count_request(&route->counters, piece->bytes ? 0 : piece->request.bytes,
			      piece->bytes);
	if (reply->flags & OBJECT_LOCATED) {
		begin_reading(routes, piece);
		return 0;
	}
	piece->to->open -= object_request_takes_window(&piece->request);
	move_to(piece, OBJECT_PIECE_ANSWERED, &routes->answered);
	send_backlog(routes, piece->to);
	return 0;
}

static void take_credit(void *owner, struct route *route)
{
	struct object_routes *routes = owner;

	send_backlog(routes, &routes->to[route - routes->routes->to]);
}

/* ---- The routes ----------------------------------------------------------------------------- */

void kvi_object_routes_init(struct object_routes *routes)
{
	kvi_slab_init(&routes->pieces, sizeof(struct object_piece));
	list_init(&routes->answered);
	list_init(&routes->slotless);
	list_init(&routes->free_slots);
	for (unsigned i = 0; i < READ_SLOTS; i++)
		list_append(&routes->free_slots, &routes->slots[i].node);
}

int kvi_object_routes_open(struct object_routes *routes, struct routes *links)
{
	static const struct object_handler handler = {take_reply, take_credit, locate, take_read};

	routes->routes = links;
	routes->to = calloc(links->count, sizeof(*routes->to));
	if (!routes->to)
		return kvi_fail_memory("the links");
	links->object_handler = &handler;
	links->object_owner = routes;
	for (size_t lane = 0; lane < links->count; lane++) {
		routes->to[lane].route = &links->to[lane];
		list_init(&routes->to[lane].continuing);
		list_init(&routes->to[lane].fresh);
		list_init(&routes->to[lane].backlog);
	}
	return 0;
}

void kvi_object_routes_clear(struct object_routes *routes)
{
	slab_for_each(struct object_piece, piece, &routes->pieces)
		kvi_object_piece_free(routes, piece);
}

void kvi_object_routes_close(struct object_routes *routes)
{
	kvi_object_routes_clear(routes);
	kvi_slab_destroy(&routes->pieces);
	free(routes->to);
}
