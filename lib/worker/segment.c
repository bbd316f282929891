#include "worker/segment.h"

#include "mem/budget.h"

/* A lane takes segments in the order sent, and at most MAX_BUFFERED at a time. */
struct window {
	struct list waiting;
	unsigned open;
};

int kvi_segments_open(struct segments *segments)
{
	kvi_slab_init(&segments->ops, sizeof(struct segment_op));
	list_init(&segments->pending);
	list_init(&segments->answered);
	segments->windows = calloc(segments->routes->count, sizeof(*segments->windows));
	if (!segments->windows)
		return kvi_fail_memory("the links");
	for (size_t lane = 0; lane < segments->routes->count; lane++)
		list_init(&segments->windows[lane].waiting);
	return 0;
}

void kvi_segments_close(struct segments *segments)
{
	kvi_slab_destroy(&segments->ops);
	free(segments->windows);
}

static struct window *window_of(const struct segments *segments, const struct segment_op *op)
{
	return &segments->windows[op->piece->route - segments->routes->to];
}

static void fill_window(struct window *window)
{
	list_for_each(struct segment_op, op, &window->waiting, node) {
		if (window->open == MAX_BUFFERED || op->state != SEGMENT_AWAITS_WINDOW)
			return;
		list_remove(&op->node);
		window->open++;
		op->state = SEGMENT_AWAITS_REPLY;
		kvi_piece_send(op->piece);
	}
}

static void abort_for_memory(const struct segments *segments)
{
	kvi_control_abort(segments->routes->control, -ENOMEM, "ran out of memory for a message");
}

/* Unlike any op's. */
static uint64_t trace_id(const struct segment_op *op)
{
	return slab_handle(op) | UINT64_C(1) << 31;
}

/* With no memory it aborts the job, and gives NULL. */
static struct segment_op *add_op(struct segments *segments, struct route *route, size_t bytes)
{
	const struct options *options = segments->routes->control->options;
	struct segment_op *op = slab_take(&segments->ops);
	struct piece *piece = op ? piece_new(route, op, &segments->answered) : NULL;

	if (!piece) {
		if (op)
			slab_give(&segments->ops, op);
		abort_for_memory(segments);
		return NULL;
	}
	*op = (struct segment_op){.stall = stall_begin(clock_now(), options->stall_warning),
				  .piece = piece,
				  .bytes = bytes};
	list_append(&segments->pending, &op->age_node);
	list_append(&window_of(segments, op)->waiting, &op->node);
	if (segments->trace)
		kvi_trace_begin(segments->trace, trace_id(op), MESSAGES_NAME,
				kvi_op_name(OP_SEND_SEGMENT), bytes);
	return op;
}

/* The piece has its buffer. */
static void start(struct segments *segments, struct segment_op *op, uint8_t kind, size_t bytes)
{
	op->piece->sizes = (struct request_sizes){bytes, bytes, bytes};
	op->piece->prefers_mapping = false;
	op->piece->request = (struct request_record){.kind = kind, .bytes = bytes};
	op->state = SEGMENT_AWAITS_WINDOW;
	fill_window(window_of(segments, op));
}

/* Both sides pick the same lane, so a pair's messages stay in order. */
static struct route *route_to(const struct routes *routes, unsigned server)
{
	const struct control_client *control = routes->control;
	size_t lane = 0;

	while (routes->to[lane].server != server)
		lane++;
	return &routes->to[lane + (unsigned)control->assign.worker % control->lanes[lane].count];
}

void kvi_segments_send(struct segments *segments, struct segment *segment)
{
	if (!routes_are_open(segments->routes)) {
		kvi_messenger_sent(segments->messenger, segment);
		return;
	}

	struct segment_op *op =
		add_op(segments, route_to(segments->routes, segment->rank), segment->bytes);

	if (!op)
		return;
	op->outgoing = segment;
	buffers_hold(segments->buffers, segment->data, segment->bytes, &op->buffer);
	op->piece->src = (struct piece_buffer){(char *)segment->data, buffer_region(op->buffer)};
	start(segments, op, OP_SEND_SEGMENT, segment->bytes);
}

static void collect(struct segments *segments, struct segment_op *op)
{
	op->piece->dst = (struct piece_buffer){op->staging.start, op->staging.region};
	start(segments, op, OP_RECV_SEGMENT, op->bytes);
}

/* With no room for a segment, only its first byte is collected, and the lane drops the rest. */
static void skip(struct segments *segments, struct segment_op *op)
{
	op->piece->dst.start = &op->first_byte;
	start(segments, op, OP_RECV_SEGMENT, 1);
}

void kvi_segments_stage(struct segments *segments)
{
	struct segment_op *op = list_first(&segments->pending, struct segment_op, age_node);
	struct block staging;

	while (op->state != SEGMENT_AWAITS_STAGING)
		op = list_first(&op->age_node, struct segment_op, age_node);
	op->state = SEGMENT_GROWS_STAGING;
	segments->unstaged--;

	int status = kvi_staging_alloc(segments->buffers, op->bytes, &staging);

	if (segments->routes->failure.status) { /* which has freed the op */
		if (!status)
			kvi_staging_free(segments->buffers, &staging);
	} else if (status) {
		skip(segments, op);
	} else {
		op->staging = staging;
		collect(segments, op);
	}
}

static void deliver(const struct segments *segments, const struct route *route, const void *data,
		    size_t bytes)
{
	char *copy = data ? malloc(bytes) : NULL;

	if (copy)
		memcpy(copy, data, bytes);
	kvi_messenger_deliver(segments->messenger, KVL_ROLE_SERVER, route->server, 0, copy, bytes);
}

static void finish(struct segments *segments, struct segment_op *op, int status)
{
	if (segments->trace)
		kvi_trace_end(segments->trace, trace_id(op), MESSAGES_NAME, status);
	buffer_let_go(op->buffer);
	if (op->outgoing)
		kvi_messenger_sent(segments->messenger, op->outgoing);
	else if (!status)
		deliver(segments, op->piece->route, op->staging.start, op->bytes);
	if (op->staging.region)
		kvi_staging_free(segments->buffers, &op->staging);
	list_remove(&op->node);
	list_remove(&op->age_node);
	piece_free(op->piece);
	slab_give(&segments->ops, op);
	if (list_empty(&segments->pending))
		kvi_lock_notify(segments->buffers->lock);
}

void kvi_segments_advance(struct segments *segments)
{
	list_drain(struct piece, piece, &segments->answered, node) {
		struct window *window = window_of(segments, piece->owner);

		finish(segments, piece->owner, piece->outcome.status);
		window->open--;
		fill_window(window);
	}
}

void kvi_segments_fail(struct segments *segments)
{
	list_drain(struct segment_op, op, &segments->pending, age_node) {
		kvi_buffers_fence(segments->buffers, buffer_region(op->buffer), NULL, 0);
		kvi_buffers_fence(segments->buffers, op->staging.region, NULL, 0);
		finish(segments, op, segments->routes->failure.status);
	}
	segments->unstaged = 0;
}

static void take_announcement(struct segments *segments, struct route *route, size_t bytes)
{
	struct segment_op *op = add_op(segments, route, bytes);

	if (!op)
		return;
	if (!kvi_memory_can_hold(2 * bytes)) { /* it is staged and then copied */
		skip(segments, op);
	} else if (kvi_staging_take(segments->buffers, bytes, &op->staging) == 0) {
		collect(segments, op);
	} else {
		op->state = SEGMENT_AWAITS_STAGING;
		segments->unstaged++;
	}
}

static int receive(void *owner, struct route *route, const struct record *record)
{
	struct segments *segments = owner;
	uint64_t bytes = record->segment.bytes;

	if (bytes - 1 >= MAX_VALUE_BYTES ||
	    (record->payload_bytes && record->payload_bytes != bytes))
		return kvi_fail(-EPROTO, "a segment has an impossible length");
	/* The segment before this one may have been collected in the same poll. */
	kvi_segments_advance(segments);
	route->counters.bytes_received += record->payload_bytes;
	if (record->payload_bytes)
		deliver(segments, route, record->payload, bytes);
	else if (!segments->routes->retired)
		take_announcement(segments, route, bytes);
	return 0;
}

const struct route_handler kvi_segments_route_handler = {.segment = receive};
