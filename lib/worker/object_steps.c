#include "worker/object_steps.h"

#include "worker/object_list.h"

static unsigned lane_of(const struct object_pool *pool, const struct object_op *op, unsigned stripe)
{
	return (op->version.home + stripe) % pool->map.lanes;
}

static unsigned stripe_count(const struct object_pool *pool, const struct object_op *op)
{
	return kvi_object_stripe_count(&pool->map, op->version.bytes);
}

static struct span stripe_of(const struct object_pool *pool, const struct object_op *op,
			     unsigned stripe)
{
	return kvi_object_stripe(&pool->map, op->version.home, op->version.bytes, stripe);
}

static void send_piece(struct object_pool *pool, struct object_op *op, struct object_piece *piece,
		       unsigned lane, struct object_request request)
{
	piece->request = request;
	if (request.step != OBJECT_AWAIT)
		piece->request.priority = op->args.priority;
	if (step_has_name(request.step) || request.step == OBJECT_LIST) {
		piece->name = op->name;
		piece->request.name_bytes = op->name_bytes;
	}
	op->unanswered++;
	kvi_object_piece_send(&pool->routes, piece, lane);
}

static void ask_home(struct object_pool *pool, struct object_op *op, struct object_request request)
{
	send_piece(pool, op, op->piece, op->version.home, request);
}

/* NULL when memory runs out, which fails the op. */
static struct object_piece *add_piece(struct object_pool *pool, struct object_op *op)
{
	struct object_piece *piece = kvi_object_piece_new(&pool->routes, op);

	if (piece)
		piece->give_up = &op->outcome.status;
	else
		kvi_object_op_fail(op, -ENOMEM, "out of memory for its requests");
	return piece;
}

static struct piece_buffer buffer_at(const struct object_part *part, uint64_t offset)
{
	return (struct piece_buffer){part->start + offset, buffer_region(part->buffer)};
}

/* Whether the request that asks for the object can name all of its memory. */
static bool has_one_buffer(const struct object_op *op)
{
	return op->part_count <= 1 && !op->pump;
}

/* ---- What each state sends ------------------------------------------------------------------ */

static void ask_all_lanes(struct object_pool *pool, struct object_op *op)
{
	struct object_request request = {.step = OBJECT_USAGE};
	const char *after = op->listing ? kvi_listing_after(op->listing) : "";

	if (op->listing)
		request = (struct object_request){
			.step = OBJECT_LIST,
			.after_bytes = (uint8_t)strlen(after),
			.bytes = kvi_listing_page_entries(op->listing, pool->map.lanes)};
	for (unsigned lane = 0; lane < pool->map.lanes && (request.bytes || !op->listing); lane++) {
		struct object_piece *piece = add_piece(pool, op);

		if (!piece)
			return;
		piece->after = after;
		send_piece(pool, op, piece, lane, request);
	}
}

static void ask_to_put(struct object_pool *pool, struct object_op *op)
{
	op->version.bytes = op->bytes;

	bool is_simple = has_one_buffer(op) && stripe_count(pool, op) == 1;

	ask_home(pool, op,
		 (struct object_request){.step = is_simple ? OBJECT_PUT : OBJECT_BEGIN,
					 .bytes = op->bytes,
					 .stripe_bytes = is_simple ? op->bytes
								   : stripe_of(pool, op, 0).bytes});
}

static struct object_request describe_get(const struct object_op *op)
{
	return (struct object_request){.step = OBJECT_GET,
				       .flags = op->args.flags & KVL_OP_RANGE ? OBJECT_RANGE : 0,
				       .offset = op->args.offset,
				       .bytes = op->bytes};
}

static void ask(struct object_pool *pool, struct object_op *op)
{
	struct object_request request = {.step = OBJECT_OPEN};
	uint32_t kind = op->args.kind;

	if (op->part_count == 1)
		op->piece->buffer = buffer_at(op->parts, 0);
	if (kind == KVL_OP_GET && has_one_buffer(op))
		request = describe_get(op);
	else if (kind == KVL_OP_STAT || kind == KVL_OP_DELETE)
		request.step = kind == KVL_OP_STAT ? OBJECT_STAT : OBJECT_DELETE;
	else if (kind == KVL_OP_AWAIT_VERSION)
		request = (struct object_request){.step = OBJECT_AWAIT,
						  .version = op->args.version,
						  .timeout_ms = op->args.timeout_ms};

	if (kind == KVL_OP_PUT)
		ask_to_put(pool, op);
	else if (object_op_has_name(op))
		ask_home(pool, op, request);
	else
		ask_all_lanes(pool, op);
}

static void move_run(struct object_pool *pool, struct object_op *op, struct object_request request,
		     unsigned lane, const struct object_part *part, uint64_t offset)
{
	struct object_piece *piece = part->is_on_device ? NULL : add_piece(pool, op);

	if (part->is_on_device) {
		kvi_object_pump_add(op->pump, request, lane, part->start + offset);
	} else if (piece) {
		piece->buffer = buffer_at(part, offset);
		send_piece(pool, op, piece, lane, request);
	}
}

/* A request for each run of bytes that lies in one part and in one stripe. */
static void move_data(struct object_pool *pool, struct object_op *op)
{
	const struct object_part *part = op->parts;
	uint64_t at = op->args.offset, end = at + op->bytes, part_offset = at;
	struct span stripe = stripe_of(pool, op, 0);

	for (unsigned index = 0; at < end && !op->outcome.status;) {
		while (at >= stripe.offset + stripe.bytes)
			stripe = stripe_of(pool, op, ++index);
		if (at == part_offset + part->bytes)
			part_offset += part++->bytes;

		uint64_t stop = min_u64(part_offset + part->bytes, stripe.offset + stripe.bytes);
		const struct object_request request = {
			.step = op->args.kind == KVL_OP_PUT ? OBJECT_WRITE : OBJECT_READ,
			.flags = index ? 0 : OBJECT_AT_HOME,
			.handle = index ? op->version.stripes_id : op->version.lease,
			.offset = at - stripe.offset,
			.bytes = min_u64(stop, end) - at,
			.stripe_bytes = stripe.bytes,
			.priority = op->args.priority,
		};

		move_run(pool, op, request, lane_of(pool, op, index), part, at - part_offset);
		at += request.bytes;
	}
	if (op->pump) {
		op->unanswered++;
		kvi_object_pump_start(op->pump, op->piece, &op->outcome.status);
	}
}

/* Only a version with other stripes can leave its last holder anything to do. */
static void end_lease(struct object_pool *pool, struct object_op *op)
{
	bool commits = op->args.kind == KVL_OP_PUT && !op->outcome.status;

	ask_home(pool, op,
		 (struct object_request){
			 .step = commits ? OBJECT_COMMIT : OBJECT_RELEASE,
			 .flags = commits || stripe_count(pool, op) > 1 ? 0 : OBJECT_ONE_WAY,
			 .handle = op->version.lease});
}

/* With no memory for that, `must_drop` stays set, and the home lane sees to it. */
static void drop_stripes(struct object_pool *pool, struct object_op *op)
{
	for (unsigned index = 1; index < stripe_count(pool, op); index++) {
		struct object_piece *piece = kvi_object_piece_new(&pool->routes, op);

		if (!piece)
			return;
		send_piece(pool, op, piece, lane_of(pool, op, index),
			   (struct object_request){.step = OBJECT_DROP,
						   .handle = op->version.stripes_id});
	}
	op->must_drop = false;
}

static void end_drop(struct object_pool *pool, struct object_op *op)
{
	ask_home(pool, op,
		 (struct object_request){.step = OBJECT_RELEASE,
					 .flags = OBJECT_ONE_WAY |
						  (op->must_drop ? 0 : OBJECT_DROPPED),
					 .handle = op->version.lease});
}

static void enter(struct object_pool *pool, struct object_op *op, enum object_op_state state)
{
	static void (*const senders[])(struct object_pool *, struct object_op *) = {
		[OBJECT_OP_ASKS] = ask,
		[OBJECT_OP_MOVES_DATA] = move_data,
		[OBJECT_OP_ENDS_LEASE] = end_lease,
		[OBJECT_OP_DROPS] = drop_stripes,
		[OBJECT_OP_ENDS_DROP] = end_drop,
	};

	op->state = state;
	senders[state](pool, op);
	if (!op->unanswered) {
		op->unanswered++;
		kvi_object_piece_skip(&pool->routes, op->piece);
	}
}

void kvi_object_op_start(struct object_pool *pool, struct object_op *op)
{
	enter(pool, op,
	      op->args.kind == KVL_OP_OBJECT_READ    ? OBJECT_OP_MOVES_DATA
	      : op->args.kind == KVL_OP_OBJECT_CLOSE ? OBJECT_OP_ENDS_LEASE
						     : OBJECT_OP_ASKS);
}

/* ---- Answers -------------------------------------------------------------------------------- */

static void fail_for_range(struct object_op *op)
{
	if (op->args.flags & KVL_OP_RANGE)
		kvi_object_op_fail(op, -ERANGE,
				   "offset %" PRIu64 " is beyond its %" PRIu64 " bytes",
				   op->args.offset, op->info.bytes);
	else
		kvi_object_op_fail(op, -ERANGE,
				   "it has %" PRIu64 " bytes, and there is room for %" PRIu64,
				   op->info.bytes, op->bytes);
}

static void take_failure(struct object_op *op, const struct outcome *outcome)
{
	if (outcome->status == -ENOENT)
		kvi_object_op_fail(op, -ENOENT, "no object has that name");
	else if (outcome->status == -ERANGE)
		fail_for_range(op);
	else if (outcome->status == -ETIME)
		kvi_object_op_fail(op, -ETIME, "no version after %" PRIu64 " came within %d ms",
				   op->args.version, op->args.timeout_ms);
	else
		kvi_object_op_fail(op, outcome->status, "%s", outcome_message(outcome));
}

static void add_usage(struct kvl_object_usage *total, const char *payload)
{
	struct kvl_object_usage usage;

	memcpy(&usage, payload, sizeof(usage));
	add_object_usage(total, usage);
}

static void take_reply(struct object_op *op, const struct object_piece *piece)
{
	const struct object_reply *reply = &piece->reply;
	int status = 0;

	if (piece->request.step == OBJECT_USAGE)
		add_usage(&op->usage, piece->payload);
	else if (piece->request.step == OBJECT_LIST)
		status = kvi_listing_add_page(op->listing, piece->payload, piece->payload_bytes,
					      reply->flags & OBJECT_LISTS_MORE);
	if (status)
		kvi_object_op_fail(op, status, "%s", kvl_error());
	if (!(reply->flags & (OBJECT_LEASED | OBJECT_MUST_DROP)))
		return;
	op->is_leased = true;
	op->must_drop = reply->flags & OBJECT_MUST_DROP;
	op->version.lease = reply->lease;
	op->version.stripes_id = reply->stripes_id;
	if (piece->request.step != OBJECT_BEGIN)
		op->version.bytes = op->must_drop ? reply->dropped_bytes : reply->bytes;
}

/* The state that follows OBJECT_OP_ASKS, if the op isn't over. */
static bool goes_on_from_asking(struct object_op *op, enum object_op_state *next)
{
	if (op->listing && !op->outcome.status) {
		kvi_listing_end_round(op->listing);
		*next = OBJECT_OP_ASKS;
		return kvi_listing_page_entries(op->listing, 1) > 0;
	}
	if (op->args.kind == KVL_OP_GET && !op->outcome.status) {
		const struct object_request get = describe_get(op);
		uint64_t bytes;

		if (object_get_fits(&get, op->info.bytes, &bytes))
			op->bytes = bytes;
		else
			fail_for_range(op);
	}
	*next = op->must_drop        ? OBJECT_OP_DROPS
		: op->outcome.status ? OBJECT_OP_ENDS_LEASE
				     : OBJECT_OP_MOVES_DATA;
	return op->is_leased && op->args.kind != KVL_OP_OBJECT_OPEN;
}

static bool goes_on(struct object_op *op, enum object_op_state *next)
{
	*next = op->state + 1;
	switch (op->state) {
	case OBJECT_OP_ASKS:
		return goes_on_from_asking(op, next);
	case OBJECT_OP_MOVES_DATA:
		return op->args.kind != KVL_OP_OBJECT_READ;
	case OBJECT_OP_ENDS_LEASE:
		return op->must_drop;
	default:
		return op->state == OBJECT_OP_DROPS;
	}
}

bool kvi_object_op_take_answer(struct object_pool *pool, struct object_op *op,
			       struct object_piece *piece)
{
	enum object_op_state next;

	if (step_has_name(piece->request.step))
		op->info = (struct kvl_object_info){piece->reply.version, piece->reply.bytes};
	if (piece->outcome.status)
		take_failure(op, &piece->outcome);
	else
		take_reply(op, piece);
	piece->state = OBJECT_PIECE_IDLE;
	outcome_clear(&piece->outcome);
	if (op->pump && kvi_object_pump_take(op->pump, piece))
		return false;
	if (piece != op->piece)
		kvi_object_piece_free(&pool->routes, piece);
	if (--op->unanswered)
		return false;
	if (!goes_on(op, &next))
		return true;
	enter(pool, op, next);
	return false;
}
