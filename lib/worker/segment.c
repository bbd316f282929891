/*
 * Carries the segments of messages between this worker and a server, as ops of a key that stands
 * for the link, so they get the same credits, bulk paths and fencing as a push or a pull.
 */
#include "mem/budget.h"
#include "worker/state.h"

static struct kvl_key *message_key(struct route *route)
{
	struct worker *worker = route->worker;

	if (route->message_key)
		return route->message_key;

	struct key_stripe *stripe = calloc(1, sizeof(*stripe));
	struct kvl_key *key = stripe ? slab_take(&worker->keys) : NULL;

	if (!key) {
		free(stripe);
		return NULL;
	}
	*stripe = (struct key_stripe){.route = route, .span = {0, MAX_VALUE_BYTES}};
	*key = (struct kvl_key){
		.worker = worker,
		.spec = {.dtype = KVL_U8,
			 .mode = KVL_MODE_ASYNC,
			 .compression = KVL_COMPRESS_NONE,
			 .name = "(messages)"},
		.stripe_count = 1,
		.stripes = stripe,
		.is_for_messages = true,
	};
	list_init(&key->waiting);
	return route->message_key = key;
}

/* With no segment, collects the first `bytes` of one that has `whole`; the lane drops the rest. */
static int start(struct route *route, struct segment *segment, size_t bytes, size_t whole)
{
	struct worker *worker = route->worker;
	struct kvl_key *key = message_key(route);
	struct op *op = key ? kvi_op_new(worker) : NULL;
	struct buffer staged = {0};
	int status = 0;

	if (!op)
		return kvi_fail_memory("a message");
	op->args = KVL_OP(.kind = segment ? OP_SEND_SEGMENT : OP_RECV_SEGMENT, .key = key,
			  .bytes = bytes, .user = whole);
	op->segment = segment;
	if (segment) {
		op->args.src = segment->data;
		kvi_buffer_find(worker, segment->data, bytes, &op->src_buffer);
	} else {
		status = kvi_arena_alloc(&worker->staging, bytes, &op->staging);
		op->args.dst = op->staging.start;
		staged.block = op->staging;
		op->dst_buffer = &staged;
	}
	if (!status)
		status = kvi_op_plan(worker, op);
	op->dst_buffer = NULL;
	if (status)
		kvi_op_free(worker, op);
	else
		kvi_op_begin(worker, op, clock_now());
	return status;
}

/* Both sides pick the same lane, so a pair's messages stay in order. */
static struct route *route_to(const struct worker *worker, unsigned server)
{
	size_t lane = 0;

	while (worker->routes[lane].server != server)
		lane++;
	return &worker->routes[lane + (unsigned)worker->control->assign.worker %
					      worker->control->lanes[lane].count];
}

void kvi_worker_carry(struct worker *worker, struct segment *segment)
{
	kvi_worker_lock(worker);
	if (worker->failure.status || worker->retired) {
		kvi_messenger_sent(worker->messenger, segment);
	} else if (start(route_to(worker, segment->rank), segment, segment->bytes,
			 segment->bytes)) {
		kvi_control_abort(worker->control, -ENOMEM, "ran out of memory for a message");
	} else {
		kvi_poll_group_flush(&worker->group);
		kvi_progress_hand_over(worker);
	}
	worker_unlock(worker);
}

void kvi_worker_listen(struct worker *worker)
{
	kvi_worker_lock(worker);
	worker->listening = true;
	kvi_progress_hand_over(worker);
	worker_unlock(worker);
}

static void deliver(const struct route *route, const void *data, size_t bytes)
{
	char *copy = data ? malloc(bytes) : NULL;

	if (copy)
		memcpy(copy, data, bytes);
	kvi_messenger_deliver(route->worker->messenger, KVL_ROLE_SERVER, route->server, 0, copy,
			      bytes);
}

/* A segment is staged and then copied. With no room for that, one byte stands for it. */
static int collect(struct route *route, size_t bytes)
{
	if (kvi_memory_can_hold(2 * bytes) && !start(route, NULL, bytes, bytes))
		return 0;
	return start(route, NULL, 1, bytes);
}

int kvi_segment_receive(struct route *route, const struct record *record)
{
	uint64_t bytes = record->segment.bytes;

	if (bytes - 1 >= MAX_VALUE_BYTES ||
	    (record->payload_bytes && record->payload_bytes != bytes))
		return kvi_fail(-EPROTO, "a segment has an impossible length");
	route->counters.bytes_received += record->payload_bytes;
	if (record->payload_bytes)
		deliver(route, record->payload, bytes);
	else if (!route->worker->retired && collect(route, bytes))
		kvi_control_abort(route->worker->control, -ENOMEM,
				  "ran out of memory for a message");
	return 0;
}

void kvi_segment_done(struct worker *worker, struct op *op)
{
	if (op->segment)
		kvi_messenger_sent(worker->messenger, op->segment);
	else if (!op->outcome.status)
		deliver(op->args.key->stripes->route,
			op->args.bytes == op->args.user ? op->args.dst : NULL, op->args.user);
}
