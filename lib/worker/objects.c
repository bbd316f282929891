#include "worker/objects.h"

#include <stdio.h>

#include "worker/object_steps.h"

/* The ops on the names that have one hash. */
struct name_turn {
	struct tree_node by_hash;
	struct list waiting;
	unsigned running;
	bool is_writing;
};

#define for_each_op(item, list) list_for_each(struct object_op, item, list, age_node)

void kvi_objects_init(struct objects *objects, struct worker *worker, struct buffers *buffers)
{
	objects->pool.worker = worker;
	objects->pool.buffers = buffers;
	kvi_object_routes_init(&objects->pool.routes);
	kvi_slab_init(&objects->pool.ops, sizeof(struct object_op));
	kvi_slab_init(&objects->pool.handles, sizeof(kvl_object));
	kvi_slab_init(&objects->turns, sizeof(struct name_turn));
	list_init(&objects->pending);
	list_init(&objects->waiting);
	list_init(&objects->paused);
}

int kvi_objects_open(struct objects *objects)
{
	struct routes *routes = objects->pool.buffers->routes;
	uint32_t *weights = calloc(routes->count, sizeof(*weights));

	for (size_t lane = 0; weights && lane < routes->count; lane++)
		weights[lane] = routes->control->lanes[lane].weight;

	bool is_mapped = weights &&
			 kvi_object_map_init(&objects->pool.map, weights, (unsigned)routes->count);

	free(weights);
	return is_mapped ? kvi_object_routes_open(&objects->pool.routes, routes)
			 : kvi_fail_memory("the links");
}

void kvi_objects_close(struct objects *objects)
{
	if (objects->pool.routes.staging.region)
		kvi_staging_free(objects->pool.buffers, &objects->pool.routes.staging);
	kvi_object_routes_close(&objects->pool.routes);
	kvi_object_map_destroy(&objects->pool.map);
	kvi_slab_destroy(&objects->pool.ops);
	kvi_slab_destroy(&objects->pool.handles);
	kvi_slab_destroy(&objects->turns);
}

static bool is_wait(const struct object_op *op)
{
	return op->args.kind == KVL_OP_AWAIT_VERSION;
}

/* Unlike that of any op on a key, or segment. */
static uint64_t trace_id(const struct object_op *op)
{
	return slab_handle(op) | UINT64_C(1) << 30;
}

static const char *shown_name(const struct object_op *op)
{
	return op->args.kind < KVL_OP_LIST ? op->name : "(objects)";
}

static void complete(struct objects *objects, struct object_op *op)
{
	if (objects->trace)
		kvi_trace_end(objects->trace, trace_id(op), shown_name(op), op->outcome.status);
	list_remove(&op->age_node);
	objects->count--;
	if (op->state == OBJECT_OP_PAUSED)
		objects->paused_count--;
	else if (!is_wait(op) && !--objects->active)
		kvi_lock_notify(objects->pool.buffers->lock);
	kvi_object_op_complete(&objects->pool, op);
}

/* ---- Turns ---------------------------------------------------------------------------------- */

/* A wait gives its turn up at once. It is sent outside the window, so nothing overtakes it. */
static void start_waiting_ops(struct objects *objects, struct name_turn *turn)
{
	list_for_each(struct object_op, op, &turn->waiting, node) {
		if (turn->running && (turn->is_writing || object_op_writes(op)))
			break;
		list_remove(&op->node);
		turn->is_writing = object_op_writes(op);
		turn->running += !is_wait(op);
		op->turn = is_wait(op) ? NULL : turn;
		kvi_object_op_start(&objects->pool, op);
	}
	if (turn->running)
		return;
	kvi_tree_remove(&objects->turns_by_hash, &turn->by_hash);
	slab_give(&objects->turns, turn);
}

/* NULL when memory runs out. */
static struct name_turn *turn_of(struct objects *objects, uint64_t hash)
{
	struct tree_node *node = tree_at_least(&objects->turns_by_hash, hash);

	if (node && node->key == hash)
		return container_of(node, struct name_turn, by_hash);

	struct name_turn *turn = slab_take(&objects->turns);

	if (!turn)
		return NULL;
	*turn = (struct name_turn){.by_hash.key = hash};
	list_init(&turn->waiting);
	kvi_tree_insert(&objects->turns_by_hash, &turn->by_hash);
	return turn;
}

static void admit(struct objects *objects, struct object_op *op)
{
	list_remove(&op->node);
	objects->paused_count--;
	objects->active += !is_wait(op);
	op->state = OBJECT_OP_AWAITS_TURN;
	if (!object_op_has_name(op)) {
		kvi_object_op_start(&objects->pool, op);
	} else if ((op->turn = turn_of(objects, op->hash))) {
		list_append(&op->turn->waiting, &op->node);
		start_waiting_ops(objects, op->turn);
	} else {
		kvi_object_op_fail(op, -ENOMEM, "out of memory for an op");
		complete(objects, op);
		poll_group_wake(&objects->pool.buffers->routes->group);
	}
}

void kvi_objects_add(struct objects *objects, struct list *ops, uint32_t checkpoints_issued,
		     uint64_t now)
{
	uint64_t warning = objects->stuck->control->options->stall_warning;

	stuck_note_progress(objects->stuck);
	list_drain(struct object_op, op, ops, node) {
		/* A wait with a time-out ends by itself, and is no stall. */
		op->stall = stall_begin(now, is_wait(op) && op->args.timeout_ms >= 0 ? 0 : warning);
		op->epoch += checkpoints_issued;
		if (objects->trace)
			kvi_trace_begin(objects->trace, trace_id(op), shown_name(op),
					kvi_op_name(op->args.kind), op->bytes);
		list_append(is_wait(op) ? &objects->waiting : &objects->pending, &op->age_node);
		objects->count++;
		objects->paused_count++;
		if (op->epoch == objects->epoch)
			admit(objects, op);
		else
			list_append(&objects->paused, &op->node);
	}
}

void kvi_objects_resume(struct objects *objects, uint32_t checkpoints_ended)
{
	objects->epoch = checkpoints_ended;
	list_for_each(struct object_op, op, &objects->paused, node) {
		if (op->epoch != checkpoints_ended)
			return;
		admit(objects, op);
	}
}

/* The awaited ops, and all that are before them. */
void kvi_objects_let_pass(struct objects *objects, const struct waitable *awaited)
{
	size_t seen = 0, passing = 0;

	list_for_each(const struct object_op, op, &objects->paused, node) {
		seen++;
		if (op->completion.target == awaited)
			passing = seen;
	}
	if (passing)
		stuck_note_progress(objects->stuck);
	while (passing--)
		admit(objects, list_first(&objects->paused, struct object_op, node));
}

void kvi_objects_advance(struct objects *objects)
{
	list_drain(struct object_piece, piece, &objects->pool.routes.answered, node) {
		struct object_op *op = piece->owner;

		if (!op) {
			kvi_object_piece_free(&objects->pool.routes, piece);
		} else if (kvi_object_op_take_answer(&objects->pool, op, piece)) {
			struct name_turn *turn = op->turn;

			complete(objects, op);
			if (turn && !--turn->running)
				start_waiting_ops(objects, turn);
		}
	}
}

/* ---- Stalls --------------------------------------------------------------------------------- */

/* That has started, and that is worth a report. NULL if there is none. */
static struct object_op *find_oldest(const struct objects *objects, bool any_wait)
{
	if (objects->active)
		return list_first(&objects->pending, struct object_op, age_node);
	for_each_op(op, &objects->waiting) if (op->state != OBJECT_OP_PAUSED &&
					       (any_wait || op->args.timeout_ms < 0)) return op;
	return NULL;
}

/* "for server 0 to answer a put" */
static void describe(const struct objects *objects, const struct object_op *op, char *text,
		     size_t size)
{
	const struct control_client *control = objects->stuck->control;
	unsigned server = control->lanes[op->version.home].server;

	if (is_wait(op)) {
		snprintf(text, size, "for some worker to put a version after %" PRIu64,
			 op->args.version);
		return;
	}
	if (op->pump && kvi_object_pump_awaits_stream(op->pump)) {
		snprintf(text, size, "for the work on the CUDA stream of a %s",
			 kvi_op_name(op->args.kind));
		return;
	}
	slab_for_each(const struct object_piece, piece, &objects->pool.routes.pieces)
		if (piece->owner == op && piece->state != OBJECT_PIECE_IDLE &&
		    piece->state != OBJECT_PIECE_ANSWERED)
			server = piece->to->route->server;
	snprintf(text, size, "for %s to answer %s %s",
		 kvi_node_name(KVL_ROLE_SERVER, (int)server, &control->servers[server].identity)
			 .text,
		 op->args.kind == KVL_OP_OBJECT_OPEN ? "an" : "a", kvi_op_name(op->args.kind));
}

uint64_t kvi_objects_watch(struct objects *objects, uint64_t now)
{
	struct object_op *op = find_oldest(objects, false);
	char cause[REASON_MAX];

	if (!op)
		return NEVER;
	if (stall_due(&op->stall, now)) {
		describe(objects, op, cause, sizeof(cause));
		kvi_log(objects->stuck->control->logger, LOG_WARN,
			"has waited %g s %s of object \"%s\"", stall_seconds(&op->stall, now),
			cause, shown_name(op));
		kvi_trace_flush(objects->trace);
	}
	return op->stall.due;
}

bool kvi_objects_describe_oldest(struct objects *objects, struct report_wait *wait, char *text,
				 size_t size)
{
	const struct object_op *op = find_oldest(objects, true);

	if (!op)
		return false;
	*wait = (struct report_wait){WAIT_OBJECT, -1, clock_now() - op->stall.since, ""};
	kvi_text_copy(wait->key, sizeof(wait->key), shown_name(op));
	describe(objects, op, text, size);
	return true;
}

/* ---- Endings -------------------------------------------------------------------------------- */

static void end_all(struct objects *objects, struct list *ops, int status, const char *cause)
{
	for_each_op(op, ops)
	{
		list_remove(&op->node);
		outcome_clear(&op->outcome);
		kvi_object_op_fail(op, status, "%s", cause);
		complete(objects, op);
	}
}

void kvi_objects_cancel_waits(struct objects *objects)
{
	end_all(objects, &objects->waiting, -ECANCELED, "this worker is closing");
}

void kvi_objects_fence(const struct objects *objects)
{
	for_each_op(op, &objects->pending) kvi_object_op_fence(&objects->pool, op);
}

void kvi_objects_fail(struct objects *objects, const struct failure *failure)
{
	end_all(objects, &objects->pending, failure->status, failure->message);
	end_all(objects, &objects->waiting, failure->status, failure->message);
	kvi_object_routes_clear(&objects->pool.routes);
}
