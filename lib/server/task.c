/*
 * Decides which task's chunk starts next: higher priority first, then older.
 *
 * A chunk takes everything it will need when it starts, so a started chunk waits only for its own
 * transfers and nothing can deadlock. The lane sets the pace: each link has a window of bytes, and
 * the chunks that involve one link hold at most half the slots, so a stalled link stalls only
 * what needs it.
 *
 * A task that lacks something waits in that resource's heap. A release wakes one waiter, which
 * wakes the next when it leaves the runnable heap, so no release has to scan them all.
 */
#include "server/lane.h"

#define WINDOW_BYTES (2 * MiB)
#define MIN_WINDOW_CHARGE (16 * KiB) /* bounds the number of small transfers */
#define TURN_BYTES_PER_MEMBER (512 * KiB)
#define MIN_TURN_BYTES (1 * MiB)
#define MAX_TURN_BYTES (8 * MiB)

/* Takes the requests, and works out what their chunks will need. */
static struct task *new_task(struct lane *lane, struct list *requests, struct span part,
			     unsigned *inputs)
{
	struct task *task = slab_take(&lane->tasks);
	unsigned fetches = 0, links = 0;

	if (!task)
		return NULL;
	*task = (struct task){
		.order = {.priority = INT32_MIN, .sequence = lane->task_sequence++},
		.kind = list_first(requests, struct request, seat.node)->record.kind,
		.part = part,
		.value_offset = part.offset,
		.next = part.offset,
		.is_inline = true,
	};
	list_init(&task->node);
	list_move_all(&task->requests, requests);
	*inputs = 0;
	for_each_request(request, task) {
		*inputs += request->record.src_access != ACCESS_NONE;
		fetches += needs_transfer(request, request->record.src_access);
		links += request_moves(request);
		task->is_inline &= request->record.src_access <= ACCESS_INLINE &&
				   request->record.dst_access <= ACCESS_INLINE;
		if (request->record.priority > task->order.priority)
			task->order.priority = request->record.priority;
	}
	task->moves = links > 0;
	task->many_links = links > 1;
	task->buffers = min_u64(fetches, SUM_MAX_INPUTS) + (fetches && *inputs > SUM_MAX_INPUTS);
	return task;
}

static void send_from_copy(struct task *task, const struct request *only)
{
	task->from_copy = needs_transfer(only, only->record.dst_access);
	if (task->from_copy)
		task->buffers = 1;
}

static void size_chunks(const struct pool *pool, struct task *task)
{
	task->chunk_bytes = kvi_reduction_reach(&task->reduction, pool->slot_bytes);
	if (!task->buffers)
		return;
	/* A whole chunk's buffer is a slot, so a part of one needs that part of a slot. */
	task->buffers_per_slot =
		clamp_u64(task->chunk_bytes / round_up(max_u64(task->part.bytes, 1), CACHE_LINE), 1,
			  task->buffers);
	task->slots = div_up(task->buffers, task->buffers_per_slot);
}

static void read_ordering(struct task *task, const struct request_record *record)
{
	task->purpose = record->flags & REQUEST_ASKS_TICKET  ? PURPOSE_TICKET
			: record->flags & REQUEST_ASKS_FENCE ? PURPOSE_FENCE
			: record->flags & REQUEST_ASKS_VALUE ? PURPOSE_VALUE
							     : PURPOSE_OP;
	task->has_ticket = record->flags & REQUEST_HAS_TICKET;
	task->ticket = request_ticket(record);
}

/* A change of updater has none: it leaves the value as it is. */
static unsigned count_parcel_inputs(const struct task *task)
{
	unsigned inputs = 0;

	if (task->kind >= OP_SET_UPDATER)
		return task->kind != OP_SET_UPDATER && op_writes(task->kind);
	for_each_request(request, task)
		inputs += !!(request->record.flags & REQUEST_VALUES);
	return inputs;
}

struct task *kvi_task_create(struct lane *lane, struct stripe *stripe, struct list *requests)
{
	const struct request *first = list_first(requests, struct request, seat.node);
	const struct tensor *tensor = &stripe->tensor;
	unsigned inputs;
	struct task *task = new_task(lane, requests, first->part, &inputs);

	if (!task)
		return NULL;
	task->stripe = stripe;
	task->takes_turns = tensor->spec.mode == KVL_MODE_SYNC;
	if (first->record.flags & REQUEST_ORDERING)
		read_ordering(task, &first->record);
	if (task->takes_turns && op_is_pull(task->kind))
		task->period = first->record.round;
	if (is_parcel(&first->record)) {
		inputs = count_parcel_inputs(task);
	} else if (task->purpose == PURPOSE_OP) {
		task->value = tensor_at(tensor, task->part.offset);
		task->region = tensor->block.region;
		task->observes =
			task->takes_turns && first->peer->observer && task->kind == KVL_OP_PULL;
		if (!task->takes_turns || task->observes)
			send_from_copy(task, first);
	}
	task->reduction = kvi_tensor_reduction(tensor, task->kind, inputs);
	size_chunks(&lane->pool, task);
	return task;
}

void kvi_task_start_errand(struct lane *lane, struct request *request, enum errand errand)
{
	bool load = errand == ERRAND_LOAD;
	struct list alone;
	unsigned inputs;

	list_init(&alone);
	list_append(&alone, &request->seat.node);

	struct task *task =
		new_task(lane, &alone,
			 (struct span){0, load ? request->sizes.src : request->sizes.dst}, &inputs);

	if (!task) {
		kvi_lane_exhausted(lane);
		return;
	}
	task->errand = errand;
	task->value = load ? request->input : request->result;
	task->reduction = copy_reduction(inputs);
	if (request->record.dst_access == ACCESS_DIRECT) /* a parcel isn't pinned, but a slot is */
		send_from_copy(task, request);
	size_chunks(&lane->pool, task);
	kvi_task_start(lane, task);
}

static void finish(struct lane *lane, struct task *task)
{
	if (task->errand == ERRAND_OP)
		kvi_turn_task_done(lane, task);
	else
		kvi_parcel_moved(lane, task);
}

static struct task *task_of(struct heap_entry *entry)
{
	return container_of(entry, struct task, order);
}

static struct share *share_of(const struct task *task, const struct request *request)
{
	return task->many_links ? &request->peer->with_others : &request->peer->alone;
}

/* A link's two shares add up to half the pool. A chunk of many links needs a slot for each. */
static unsigned share_slots(const struct pool *pool, const struct task *task)
{
	return pool->slot_count * (task->many_links ? 3 : 1) / 8;
}

static void wake_one(struct lane *lane, struct heap *waiting)
{
	if (!waiting || !waiting->top)
		return;

	struct task *task = task_of(kvi_heap_pop(waiting));

	task->woken_from = waiting;
	kvi_heap_push(&lane->runnable, &task->order);
}

/* Without this, small tasks could take every slot as it comes free and starve a large one. */
static bool has_waiter_ahead(const struct heap *waiting, const struct task *task)
{
	return waiting->top && heap_precedes(waiting->top, &task->order);
}

/* The heap to wait in, or NULL if the task's next chunk can start. */
static struct heap *find_shortage(struct lane *lane, const struct task *task)
{
	struct pool *pool = &lane->pool;

	if (!task->moves)
		return NULL;
	for_each_request(request, task) {
		struct share *share = share_of(task, request);

		if (request_moves(request) &&
		    (share->window_used >= WINDOW_BYTES ||
		     share->slots_held + task->slots > share_slots(pool, task) ||
		     has_waiter_ahead(&share->waiting, task)))
			return &share->waiting;
	}
	if (task->slots &&
	    (pool->free_count < task->slots || has_waiter_ahead(&pool->waiting, task)))
		return &pool->waiting;
	return NULL;
}

static bool all_started(const struct task *task)
{
	return task->next == task->part.offset + task->part.bytes;
}

static struct span next_span(struct task *task)
{
	struct span span = {task->next, min_u64(task->chunk_bytes,
						task->part.offset + task->part.bytes - task->next)};

	task->next += span.bytes;
	task->chunks++;
	return span;
}

static void start_chunk(struct lane *lane, struct task *task, struct span span)
{
	struct pool *pool = &lane->pool;

	for_each_request(request, task) {
		if (!task->moves)
			break;
		if (request_moves(request)) {
			share_of(task, request)->window_used +=
				max_u64(span.bytes, MIN_WINDOW_CHARGE);
			share_of(task, request)->slots_held += task->slots;
		}
	}
	pool->free_count -= task->slots;
	kvi_chunk_start(lane, task, span, &pool->free[pool->free_count]);
}

void kvi_task_return_slots(struct lane *lane, struct task *task, char *const *slots)
{
	struct pool *pool = &lane->pool;

	if (!task->slots)
		return;
	for (unsigned i = 0; i < task->slots; i++)
		pool->free[pool->free_count++] = slots[i];
	wake_one(lane, &pool->waiting);
	for_each_request(request, task) {
		if (request_moves(request)) {
			share_of(task, request)->slots_held -= task->slots;
			wake_one(lane, &share_of(task, request)->waiting);
		}
	}
}

void kvi_task_chunk_done(struct lane *lane, struct task *task, size_t bytes)
{
	for_each_request(request, task) {
		if (!task->moves)
			break;
		if (request_moves(request)) {
			share_of(task, request)->window_used -= max_u64(bytes, MIN_WINDOW_CHARGE);
			wake_one(lane, &share_of(task, request)->waiting);
		}
	}
	if (!--task->chunks && all_started(task))
		finish(lane, task);
}

void kvi_task_start(struct lane *lane, struct task *task)
{
	bool is_op = task->stripe; /* an errand has none */

	if (lane->exhausted)
		return;
	if (is_op && op_is_push(task->kind) && task->reduction.inputs)
		task->step = ++task->stripe->tensor.step;
	if (!task->part.bytes) {
		if (!is_op || task->value || kvi_parcels_apply(lane, task))
			finish(lane, task);
		return;
	}
	if (!task->is_inline) {
		kvi_heap_push(&lane->runnable, &task->order);
		return;
	}
	for (bool last = false; !last;) { /* the last chunk frees the task */
		struct span span = next_span(task);

		last = all_started(task);
		start_chunk(lane, task, span);
	}
}

/* Returns how many bytes it has folded, at most. */
static size_t run_first_task(struct lane *lane)
{
	struct task *task = task_of(lane->runnable.top);
	struct heap *woken_from = task->woken_from;
	struct heap *shortage = find_shortage(lane, task);

	if (shortage) {
		kvi_heap_push(shortage, kvi_heap_pop(&lane->runnable));
		if (shortage != woken_from)
			wake_one(lane, woken_from);
		return 0;
	}

	struct span span = next_span(task);
	size_t work = span.bytes * max_u64(task->reduction.inputs, 1);

	if (all_started(task)) {
		kvi_heap_pop(&lane->runnable);
		wake_one(lane, woken_from);
		if (lane->runnable.top)
			kvi_chunk_look_ahead(task_of(lane->runnable.top));
	}
	if (task->moves && !task->from_copy)
		work = 0; /* it only starts transfers */
	start_chunk(lane, task, span);
	return work;
}

/*
 * How much is folded before the links are served again. The replies of a turn may wake every
 * member, so with turns of one size the wake-ups would grow as the square of their number.
 */
static size_t turn_bytes(const struct lane *lane)
{
	return clamp_u64(TURN_BYTES_PER_MEMBER * lane->membership.count, MIN_TURN_BYTES,
			 MAX_TURN_BYTES);
}

bool kvi_tasks_run(struct lane *lane)
{
	bool worked = lane->runnable.top || !list_empty(&lane->group.finished);

	list_drain(struct transfer, transfer, &lane->group.finished, node)
		kvi_chunk_transfer_done(lane, transfer);
	for (size_t work = 0; lane->runnable.top && work < turn_bytes(lane);)
		work += run_first_task(lane);
	return worked;
}
