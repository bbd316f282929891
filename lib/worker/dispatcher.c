#include "worker/dispatcher.h"

#include "worker/device.h"
#include "worker/phase.h"
#include "worker/room.h"

/* This takes a few microseconds to compress: less than to hand the links to another thread. */
#define SHORT_COMPRESSION_BYTES (32 * KiB)

void kvi_dispatcher_init(struct dispatcher *dispatcher, struct buffers *buffers)
{
	kvi_op_pool_init(&dispatcher->pool, buffers);
	list_init(&dispatcher->pending);
	list_init(&dispatcher->to_compress);
	dispatcher->lease.control = dispatcher->control;
	dispatcher->is_observer = dispatcher->control->options->observer;
	dispatcher->outsider = dispatcher->control->assign.late;
}

void kvi_dispatcher_destroy(struct dispatcher *dispatcher)
{
	kvi_op_pool_destroy(&dispatcher->pool);
}

/* A lane takes these in another order than a value's other ops. */
static bool goes_alone(const struct op *op)
{
	return op->args.kind >= OP_SET_UPDATER;
}

/* Each lane keeps the order by itself, so one could write rows that another has yet to read. */
static bool writes_rows_in_use(const struct kvl_key *key, const struct op *op)
{
	uintptr_t dst = (uintptr_t)op->args.dst;

	list_for_each(const struct op, earlier, &key->in_place, node) {
		uintptr_t rows =
			(uintptr_t)(earlier->args.dst ? earlier->args.dst : earlier->args.src);

		if (dst && dst < rows + op_array_bytes(&earlier->args) &&
		    rows < dst + op->args.bytes)
			return true;
	}
	return false;
}

static bool has_turn(const struct kvl_key *key, const struct op *op)
{
	if (!key->active)
		return true;
	if (key->blocker || (key->layout->is_buffered && key->active == MAX_BUFFERED) ||
	    (key->ticketless && (!phase_needs_ticket(op) || room_must_ask(op))) ||
	    writes_rows_in_use(key, op))
		return false;
	/* A first value would pass our earlier ops, if the lane holds those for it. */
	return !goes_alone(op) && !spec_initialises(&key->spec, op->args.kind);
}

/* On an async key. */
static bool could_be_overtaken(const struct kvl_key *key, const struct op *op)
{
	if (goes_alone(op) || op->args.kind == KVL_OP_SET_ONCE || op->state == OP_AWAITS_ROOM ||
	    op->state == OP_AWAITS_WITHDRAWAL || (key->spec.staleness && op_is_push(op->args.kind)))
		return true;
	if (key->layout->is_buffered)
		return false;
	op_for_each_piece(piece, op)
		if (!piece_is_under_way(piece) || !piece->is_inline)
			return true;
	return false;
}

static inline void note_sent(struct kvl_key *key, struct op *op)
{
	key->ticketless += op->state == OP_AWAITS_TICKET;
	key->blocker = key->spec.mode == KVL_MODE_SYNC || could_be_overtaken(key, op) ? op : NULL;
}

static inline void send_op(struct kvl_key *key, struct op *op)
{
	kvi_phase_enter_first(op);
	note_sent(key, op);
}

static void start_op(struct dispatcher *dispatcher, struct kvl_key *key, struct op *op)
{
	if (spec_is_round(&key->spec, op->args.kind))
		op->round = key->next_round++;
	if (op->staging.region && op->layout->compress) {
		if (op->args.bytes > SHORT_COMPRESSION_BYTES) {
			op->state = OP_AWAITS_COMPRESSOR;
			key->blocker = op;
			list_append(&dispatcher->to_compress, &op->node);
			return;
		}
		op->layout->compress(op, dispatcher->kernels);
	}
	send_op(key, op);
}

/* A checkpoint waits for leased writes, so none may wait for a value that is to come after it. */
static bool must_ask_for_value(const struct kvl_key *key, const struct op *op)
{
	return !key->has_value && spec_awaits_value(&key->spec, op->args.kind);
}

static bool needs_lease(const struct dispatcher *dispatcher, const struct op *op)
{
	return dispatcher->is_observer && op_writes(op->args.kind);
}

/* Leaves the op waiting, in a state that says what for. */
static bool hold_back(struct op *op, enum op_state state)
{
	op->state = state;
	return false;
}

static void begin_turn(struct kvl_key *key, struct op *op)
{
	list_remove(&op->node);
	if (op->flags & REQUEST_IN_PLACE)
		list_append(&key->in_place, &op->node);
	key->active++;
}

/* For an op with none before it on its key's list. */
static bool try_start(struct dispatcher *dispatcher, struct kvl_key *key, struct op *op)
{
	if (!has_turn(key, op))
		return hold_back(op, OP_AWAITS_TURN);
	if (dispatcher->frozen || (op->epoch != dispatcher->checkpoints_ended && !op->passes_pause))
		return hold_back(op, OP_AWAITS_RESUME);
	if (op->needs_lookup)
		return hold_back(op, OP_AWAITS_LOOKUP);
	if (op->awaits_source && !kvi_op_load(op))
		return hold_back(op, OP_AWAITS_SOURCE);
	if (needs_lease(dispatcher, op)) {
		if (must_ask_for_value(key, op)) {
			begin_turn(key, op);
			key->blocker = op;
			kvi_phase_ask_for_value(op);
			return true;
		}
		if (!kvi_lease_acquire(&dispatcher->lease))
			return hold_back(op, OP_AWAITS_LEASE);
	}
	begin_turn(key, op);
	start_op(dispatcher, key, op);
	return true;
}

static inline void start_waiting_ops(struct dispatcher *dispatcher, struct kvl_key *key)
{
	while (!list_empty(&key->waiting))
		if (!try_start(dispatcher, key, list_first(&key->waiting, struct op, node)))
			return;
}

void kvi_dispatcher_start_waiting(struct dispatcher *dispatcher)
{
	list_for_each(struct op, op, &dispatcher->pending, age_node)
		start_waiting_ops(dispatcher, op->args.key);
}

static bool involves_others(const struct op *op)
{
	const struct spec *spec = &op->args.key->spec;

	return spec_is_round(spec, op->args.kind) || (spec->staleness && op_is_push(op->args.kind));
}

bool kvi_dispatcher_is_drained(const void *subject)
{
	const struct dispatcher *dispatcher = subject;

	return !dispatcher->count || list_first(&dispatcher->pending, struct op, age_node)->epoch !=
					     dispatcher->checkpoints_ended;
}

static void take_device_news(struct stage *stage);

/* Rows are taken when they are issued, as a host's are, and a value when its turn has come. */
static void watch_device(struct dispatcher *dispatcher, struct op *op)
{
	op->stage->advance = take_device_news;
	op->stage->owner = op;
	op->stage->context = dispatcher;
	if (op->layout->is_buffered)
		kvi_stage_allow(op->stage, TO_HOST);
}

void kvi_dispatcher_add(struct dispatcher *dispatcher, struct list *ops, uint32_t checkpoints,
			uint64_t now)
{
	const struct stall stall = stall_begin(now, dispatcher->control->options->stall_warning);
	bool may_pass = dispatcher_has_checkpoint(dispatcher) &&
			kvi_messenger_is_own_thread(dispatcher->messenger);

	stuck_note_progress(dispatcher->stuck);
	list_drain(struct op, op, ops, node) {
		struct kvl_key *key = op->args.key;

		op->stall = stall;
		op->passes_pause = may_pass && !op->epoch && !involves_others(op);
		op->epoch += dispatcher->checkpoints_issued;
		if (dispatcher->trace)
			kvi_trace_begin(dispatcher->trace, slab_handle(op), key->spec.name,
					kvi_op_name(op->args.kind), op->args.bytes);
		dispatcher->count++;
		list_append(&dispatcher->pending, &op->age_node);
		op->state = OP_AWAITS_TURN;
		if (op->stage)
			watch_device(dispatcher, op);
		if (!list_empty(&key->waiting) || !try_start(dispatcher, key, op))
			list_append(&key->waiting, &op->node);
	}
	dispatcher->checkpoints_issued += checkpoints;
}

struct op *kvi_dispatcher_claim_compression(struct dispatcher *dispatcher)
{
	struct op *op = container_of(list_shift(&dispatcher->to_compress), struct op, node);

	op->state = OP_COMPRESSING;
	dispatcher->compressing++;
	return op;
}

/* The op blocks its key, so no other touches the residual; and nothing ends it meanwhile. */
void kvi_dispatcher_compress(struct dispatcher *dispatcher, struct op *op)
{
	lock_release(dispatcher->lock);
	op->layout->compress(op, dispatcher->kernels);
	kvi_lock(dispatcher->lock);
	if (!--dispatcher->compressing && dispatcher->is_ending)
		kvi_lock_notify(dispatcher->lock);
	send_op(op->args.key, op);
	start_waiting_ops(dispatcher, op->args.key);
}

void kvi_dispatcher_stop_compression(struct dispatcher *dispatcher)
{
	dispatcher->is_ending = true;
	while (dispatcher->compressing)
		kvi_lock_sleep(dispatcher->lock, NEVER);
}

/* The awaited ops, and those that are before them on their keys. */
void kvi_dispatcher_let_pass(struct dispatcher *dispatcher, const struct waitable *awaited)
{
	list_for_each(struct op, op, &dispatcher->pending, age_node)
		if (op->completion.target == awaited)
			op->args.key->last_awaited = op;
	list_for_each(struct op, op, &dispatcher->pending, age_node) {
		struct kvl_key *key = op->args.key;

		if (!key->last_awaited)
			continue;
		dispatcher->handler_moved |= !op->passes_pause && involves_others(op);
		op->passes_pause = true;
		if (op == key->last_awaited)
			key->last_awaited = NULL;
	}
	kvi_dispatcher_start_waiting(dispatcher);
}

void kvi_dispatcher_confirm_paused(struct dispatcher *dispatcher,
				   const struct control_message *echo)
{
	if (dispatcher_has_checkpoint(dispatcher) && !dispatcher->frozen &&
	    !dispatcher->handler_moved && !stager_is_busy(dispatcher->pool.buffers->stager) &&
	    (dispatcher->handler_waits || !kvi_messenger_is_busy(dispatcher->messenger)))
		kvi_control_post(dispatcher->control, echo);
	dispatcher->handler_moved = false;
}

static inline void finish_layout(struct op *op)
{
	if (op->needs_finish && !op->outcome.status && op->layout->finish)
		op->layout->finish(op);
	op->needs_finish = false;
}

/* Gives the op's result to the caller, and frees it. */
static inline void complete(struct dispatcher *dispatcher, struct op *op)
{
	list_remove(&op->age_node);
	if (dispatcher->trace)
		kvi_trace_end(dispatcher->trace, slab_handle(op), op->args.key->spec.name,
			      op->outcome.status);
	finish_layout(op);
	if (!--dispatcher->count || (dispatcher_has_checkpoint(dispatcher) &&
				     (op->passes_pause || kvi_dispatcher_is_drained(dispatcher))))
		kvi_lock_notify(dispatcher->lock);
	kvi_completion_finish(&op->completion, op->outcome.status, outcome_message(&op->outcome),
			      op->contributors);
	kvi_op_free(&dispatcher->pool, op);
}

static void end_turn(struct kvl_key *key, struct op *op)
{
	if (op->flags & REQUEST_IN_PLACE)
		list_remove(&op->node);
	key->active--;
	if (key->blocker == op)
		key->blocker = NULL;
}

static inline void finish(struct dispatcher *dispatcher, struct op *op)
{
	struct kvl_key *key = op->args.key;
	bool had_lease = needs_lease(dispatcher, op) && op->state != OP_AWAITS_FIRST_VALUE;

	end_turn(key, op);
	complete(dispatcher, op);
	/* Writes that have waited since the recall ask for the next lease. */
	if (had_lease && kvi_lease_release(&dispatcher->lease))
		kvi_dispatcher_start_waiting(dispatcher);
	if (key->is_dropped && !key->active)
		kvi_keys_let_go(dispatcher->keys, key->id);
}

/* For an op that is over at the lanes. It keeps its turn until its result is on the device. */
static bool awaits_copies(struct op *op)
{
	finish_layout(op);
	if (op->outcome.status || !kvi_op_unload(op))
		return false;
	op->state = OP_AWAITS_COPIES;
	return true;
}

static void take_device_news(struct stage *stage)
{
	struct dispatcher *dispatcher = stage->context;
	struct op *op = stage->owner;
	struct kvl_key *key = op->args.key;

	stuck_note_progress(dispatcher->stuck);
	if (op->state != OP_AWAITS_COPIES)
		kvi_op_mark_source(op);
	else if (stage->job.is_idle)
		finish(dispatcher, op);
	start_waiting_ops(dispatcher, key);
}

/* The op has only asked for the key's first value, and is next again. False if it has failed. */
COLD static bool start_over(struct op *op)
{
	struct kvl_key *key = op->args.key;
	int status = key_check_not_dropped(key);

	outcome_record(&op->outcome, status, kvl_error());
	if (op->outcome.status)
		return false;
	key->has_value = true;
	end_turn(key, op);
	op->state = OP_AWAITS_TURN;
	list_append(key->waiting.next, &op->node);
	return true;
}

/* Every piece of its phase has been answered. False if the op is over. */
static bool goes_on(const struct dispatcher *dispatcher, struct op *op)
{
	if (op->state == OP_AWAITS_FIRST_VALUE)
		return start_over(op);
	if (op->state == OP_AWAITS_ROOM) {
		kvi_phase_enter_after_room(op);
		note_sent(op->args.key, op);
		return true;
	}
	op->args.key->ticketless -= op->state == OP_AWAITS_TICKET;
	return !op->outcome.status && kvi_phase_enter_next(op, dispatcher_is_member(dispatcher));
}

void kvi_dispatcher_advance(struct dispatcher *dispatcher)
{
	stuck_note_progress(dispatcher->stuck);
	list_drain(struct piece, piece, &dispatcher->pool.answered, node) {
		struct op *op = piece->owner;
		struct kvl_key *key = op->args.key;

		if (!kvi_phase_take_answer(op, piece))
			continue;
		if ((phase_is_last(op) || !goes_on(dispatcher, op)) &&
		    !(op->stage && awaits_copies(op)))
			finish(dispatcher, op);
		start_waiting_ops(dispatcher, key);
	}
}

/* With this thread's error. */
COLD static void refuse(struct dispatcher *dispatcher, struct op *op, int status)
{
	list_remove(&op->node);
	outcome_record(&op->outcome, status, kvl_error());
	complete(dispatcher, op);
}

void kvi_dispatcher_end_lookup(struct dispatcher *dispatcher, uint64_t op_handle, int status)
{
	struct op *op = slab_find(&dispatcher->pool.ops, op_handle);

	if (!op)
		return;

	struct kvl_key *key = op->args.key;

	op->needs_lookup = false;
	if (status)
		refuse(dispatcher, op,
		       kvi_fail(status, "key \"%s\": %s", key->spec.name, kvl_error()));
	start_waiting_ops(dispatcher, key);
}

void kvi_dispatcher_revoke(struct dispatcher *dispatcher, struct control_revoke order)
{
	struct kvl_key *key = keys_find(dispatcher->keys, order.key);

	if (key) {
		key->is_dropped = true;
		key->dropper = order.dropper;
		list_drain(struct op, op, &key->waiting, node)
			refuse(dispatcher, op, key_check_not_dropped(key));
	}
	if (!key || !key->active)
		kvi_keys_let_go(dispatcher->keys, order.key);
}

void kvi_dispatcher_fail(struct dispatcher *dispatcher, const struct failure *failure)
{
	list_for_each(struct op, op, &dispatcher->pending, age_node)
		kvi_op_fence(&dispatcher->pool, op);
	list_drain(struct op, op, &dispatcher->pending, age_node) {
		struct kvl_key *key = op->args.key;

		key->active = key->ticketless = 0;
		key->blocker = NULL;
		refuse(dispatcher, op,
		       kvi_fail(failure->status, "%s of key \"%s\" failed: %s",
				kvi_op_name(op->args.kind), key->spec.name, failure->message));
	}
}
