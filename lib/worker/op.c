/*
 * An op, from its turn on its key to its end.
 *
 * Ops on one key go one at a time, which keeps their order over stripes, chunks and one-sided
 * reads, and bounds what a lane must park. The exceptions are on async keys: a lane applies an
 * inline op, and a table's ops, in the order sent, so the next may follow at once.
 */
#include "worker/state.h"

static void record_failure(struct outcome *outcome, int status, const char *message)
{
	if (status && !outcome->status)
		*outcome = (struct outcome){status, strdup(message)};
}

const char *kvi_outcome_message(const struct outcome *outcome)
{
	if (!outcome->status)
		return "";
	return outcome->message ? outcome->message
				: "the op failed, with no memory left to say why";
}

struct op *kvi_op_new(struct worker *worker)
{
	struct op *op = slab_take(&worker->ops);

	if (op) {
		*op = (struct op){0};
		list_init(&op->pieces);
	}
	return op;
}

static void free_piece(struct worker *worker, struct piece *piece)
{
	list_remove(&piece->op_node);
	list_remove(&piece->backlog_node);
	slab_give(&worker->pieces, piece);
}

static void free_pieces(struct worker *worker, struct op *op)
{
	list_drain(struct piece, piece, &op->pieces, op_node)
		free_piece(worker, piece);
}

static void free_staging(struct worker *worker, struct op *op)
{
	if (op->staging.region)
		kvi_arena_free(&worker->staging, &op->staging);
	if (op->row_map)
		kvi_buffer_cache_give(&worker->row_maps, op->row_map, op->row_map->size);
	op->staging.region = NULL;
	op->row_map = NULL;
}

void kvi_op_free(struct worker *worker, struct op *op)
{
	free_pieces(worker, op);
	free_staging(worker, op);
	free(op->outcome.message);
	slab_give(&worker->ops, op);
}

static bool sends_buffered(const struct kvl_key *key)
{
	return key->is_for_messages || spec_is_table(&key->spec);
}

/* A lane takes a value's parcels in another order than its other ops. */
static bool goes_alone(const struct kvl_key *key, const struct op *op)
{
	return op->args.kind >= OP_SET_UPDATER && !key->is_for_messages;
}

static bool may_start(const struct kvl_key *key, const struct op *op)
{
	if (key->barred ||
	    (key->worker->frozen && !key->is_for_messages &&
	     !(key->worker->gathering && op->passes_pause)) ||
	    (sends_buffered(key) && key->active == MAX_BUFFERED) ||
	    (key->ticketless && !kvi_op_needs_ticket(op)))
		return false;
	/* A first value would pass our earlier ops, if the lane holds those for it. */
	return !key->active ||
	       !(goes_alone(key, op) || spec_initialises(&key->spec, op->args.kind));
}

static void start_op(struct kvl_key *key, struct op *op)
{
	uint32_t kind = op->args.kind;

	key->active++;
	if (spec_is_round(&key->spec, kind))
		op->round = key->next_round++;
	kvi_op_compress(op);
	kvi_op_enter_first_phase(op);
	key->ticketless += op->phase == PHASE_TICKET;
	op->bars = key->spec.mode == KVL_MODE_SYNC || goes_alone(key, op) ||
		   kind == KVL_OP_SET_ONCE || (key->spec.staleness && op_is_push(kind));
	if (!op->bars && !sends_buffered(key))
		list_for_each(struct piece, piece, &op->pieces, op_node)
			op->bars |= !piece->is_inline;
	key->barred = op->bars;
}

static bool needs_lease(const struct op *op)
{
	return op->args.key->worker->control->options->observer && op_writes(op->args.kind);
}

/* A checkpoint waits for leased writes, so none may wait for a value that is to come after it. */
static bool must_ask_for_value(const struct kvl_key *key, const struct op *op)
{
	return needs_lease(op) && !key->has_value && spec_awaits_value(&key->spec, op->args.kind);
}

static void ask_for_value(struct kvl_key *key, struct op *op)
{
	key->active++;
	key->barred = op->bars = true;
	kvi_op_ask_for_value(op);
}

static void start_waiting_ops(struct kvl_key *key)
{
	while (!list_empty(&key->waiting)) {
		struct op *op = list_first(&key->waiting, struct op, node);
		bool asks = must_ask_for_value(key, op);

		if (!may_start(key, op) ||
		    (!asks && needs_lease(op) && !kvi_lease_acquire(key->worker)))
			return;
		list_remove(&op->node);
		if (asks)
			ask_for_value(key, op);
		else
			start_op(key, op);
	}
}

void kvi_ops_start_waiting(struct worker *worker)
{
	list_for_each(struct op, op, &worker->pending, age_node)
		start_waiting_ops(op->args.key);
}

static void count_users(const struct op *op, int change)
{
	if (op->src_buffer)
		op->src_buffer->users += change;
	if (op->dst_buffer)
		op->dst_buffer->users += change;
}

static bool involves_others(const struct op *op)
{
	const struct spec *spec = &op->args.key->spec;

	return spec_is_round(spec, op->args.kind) || (spec->staleness && op_is_push(op->args.kind));
}

static bool may_pass_pause(const struct worker *worker, const struct op *op)
{
	const struct kvl_key *key = op->args.key;

	return !key->is_for_messages && !involves_others(op) &&
	       kvi_messenger_is_own_thread(worker->messenger);
}

/* The owner's ops, and those that are before them on their keys. */
static void let_pass_pause(struct worker *worker, const void *owner)
{
	list_for_each(struct op, op, &worker->pending, age_node)
		if (op->request == owner || op->queue == owner)
			op->args.key->last_awaited = op;
	list_for_each(struct op, op, &worker->pending, age_node) {
		struct kvl_key *key = op->args.key;

		if (!key->last_awaited)
			continue;
		worker->handler_moved |= !op->passes_pause && involves_others(op);
		op->passes_pause = true;
		if (op == key->last_awaited)
			key->last_awaited = NULL;
	}
	kvi_ops_start_waiting(worker);
	kvi_poll_group_flush(&worker->group);
}

bool kvi_ops_await(struct worker *worker, bool (*done)(const void *), const void *owner,
		   int timeout_ms)
{
	if (!worker->frozen || !kvi_messenger_is_own_thread(worker->messenger))
		return kvi_progress_await(worker, done, owner, timeout_ms);
	let_pass_pause(worker, owner);
	worker->handler_waits = true;

	bool is_done = kvi_progress_await(worker, done, owner, timeout_ms);

	worker->handler_waits = false;
	return is_done;
}

void kvi_op_begin(struct worker *worker, struct op *op, uint64_t now)
{
	op->stall = stall_begin(now, worker->group.options->stall_warning);
	worker_note_progress(worker);
	op->passes_pause = worker->gathering && may_pass_pause(worker, op);
	count_users(op, 1);
	if (worker->trace)
		kvi_trace_begin(worker->trace, slab_handle(op), op->args.key->spec.name,
				kvi_op_name(op->args.kind), op->args.bytes);
	worker->program_ops += !op->args.key->is_for_messages;
	list_append(&worker->pending, &op->age_node);
	list_append(&op->args.key->waiting, &op->node);
	start_waiting_ops(op->args.key);
}

static void report(struct worker *worker, struct op *op)
{
	struct request *request = op->request;

	list_remove(&op->age_node);
	count_users(op, -1);
	if (worker->trace)
		kvi_trace_end(worker->trace, slab_handle(op), op->args.key->spec.name,
			      op->outcome.status);
	if (op->args.key->is_for_messages) {
		kvi_segment_done(worker, op);
		kvi_op_free(worker, op);
		kvi_progress_notify(worker);
		return;
	}
	if (!op->outcome.status)
		kvi_op_keep_results(op);
	if (!--worker->program_ops || op->passes_pause)
		kvi_progress_notify(worker);
	if (!request) {
		free_pieces(worker, op);
		free_staging(worker, op);
		kvi_queue_add_event(op->queue, op);
		kvi_progress_notify(worker);
		return;
	}
	record_failure(&request->outcome, op->outcome.status, kvi_outcome_message(&op->outcome));
	kvi_op_free(worker, op);
	if (!--request->ops_left && request->awaited)
		kvi_progress_notify(worker);
}

static void finish(struct worker *worker, struct op *op)
{
	struct kvl_key *key = op->args.key;
	bool had_lease = needs_lease(op) && op->phase != PHASE_VALUE;

	key->active--;
	key->barred &= !op->bars;
	report(worker, op);
	if (had_lease)
		kvi_lease_release(worker);
	if (key->is_dropped && !key->active)
		kvi_key_let_go(key);
	start_waiting_ops(key);
}

/* The op has only asked for the key's first value, and is next again. */
static void start_over(struct worker *worker, struct op *op)
{
	struct kvl_key *key = op->args.key;
	int status = kvi_key_check_not_dropped(key);

	record_failure(&op->outcome, status, kvl_error());
	if (op->outcome.status) {
		finish(worker, op);
		return;
	}
	key->has_value = true;
	key->active--;
	key->barred = false;
	list_append(key->waiting.next, &op->node);
	start_waiting_ops(key);
}

void kvi_op_piece_done(struct worker *worker, struct piece *piece, int status, const char *message)
{
	struct op *op = piece->op;
	struct kvl_key *key = op->args.key;
	bool had_no_ticket = op->phase == PHASE_TICKET;

	worker_note_progress(worker);
	if (!status && op->phase >= PHASE_DECIDE)
		count_request(&piece->stripe->route->counters, piece->src ? piece->sizes.src : 0,
			      piece->dst ? piece->sizes.dst : 0);
	piece->state = op->phase >= PHASE_DECIDE ? PIECE_DONE : PIECE_NEW;
	record_failure(&op->outcome, status, message);
	if (--op->open)
		return;
	if (op->phase == PHASE_VALUE) {
		start_over(worker, op);
		return;
	}
	key->ticketless -= had_no_ticket;
	if (!op->outcome.status && kvi_op_enter_next_phase(op)) {
		start_waiting_ops(key);
		return;
	}
	finish(worker, op);
}

void kvi_ops_refuse_waiting(struct kvl_key *key, int status)
{
	list_drain(struct op, op, &key->waiting, node) {
		record_failure(&op->outcome, status, kvl_error());
		report(key->worker, op);
	}
}

void kvi_ops_fail_all(struct worker *worker)
{
	list_drain(struct op, op, &worker->pending, age_node) {
		struct kvl_key *key = op->args.key;

		list_remove(&op->node);
		free_pieces(worker, op);
		key->active = key->ticketless = 0;
		key->barred = false;
		kvi_error_set("%s of key \"%s\" failed: %s", kvi_op_name(op->args.kind),
			      key->spec.name, worker->failure.message);
		record_failure(&op->outcome, worker->failure.status, kvl_error());
		report(worker, op);
	}
}
