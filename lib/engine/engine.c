/*
 * A task that lacks something waits in that resource's heap. A release wakes one waiter, which
 * wakes the next when it leaves the runnable heap, so no release has to scan them all.
 */
#include "engine/engine.h"

#include "base/dtype.h"

#define WINDOW_BYTES (2 * MiB)
#define MIN_WINDOW_CHARGE (16 * KiB) /* bounds the number of small transfers */
/* From this size on, results go around the cache, where they would only push the inputs out. */
#define LARGE_TASK_BYTES (512 * KiB)
/* A chunk shrinks no further for the sake of fetching more inputs at once. */
#define MIN_FETCH_BYTES (16 * KiB)
/* Of one chunk in a row, so that the links don't run dry meanwhile. */
#define FOLD_BYTES (1 * MiB)
#ifndef DELIVERY_STEP /* between calls of `delivered`. Tests build with less. */
#define DELIVERY_STEP (1 * MiB)
#endif

void kvi_engine_init(struct engine *engine, struct poll_group *group,
		     const struct sum_kernels *kernels)
{
	*engine = (struct engine){.space.kernels = kernels, .group = group};
	list_init(&engine->folding);
	kvi_slab_init(&engine->chunks, sizeof(struct chunk));
	kvi_slab_init(&engine->space.transfers, sizeof(struct chunk_transfer));
	kvi_slab_init(&engine->space.rooms, sizeof(struct room));
}

void kvi_engine_close(struct engine *engine)
{
	kvi_pool_close(&engine->space.pool);
	kvi_slab_destroy(&engine->chunks);
	kvi_slab_destroy(&engine->space.transfers);
	kvi_slab_destroy(&engine->space.rooms);
}

static struct task *task_of(struct heap_entry *entry)
{
	return container_of(entry, struct task, order);
}

/* A link's two shares add up to half the pool. A chunk of many links needs a slot for each. */
static unsigned share_slots(const struct pool *pool, const struct task *task)
{
	return pool->slot_count * (task->many_links ? 3 : 1) / 8;
}

/* NULL unless the participant's input can be summed in its link's bounce buffer. */
static struct bounce *bounce_of(const struct participant *participant)
{
	struct link *link = participant->endpoint->link;

	return participant->src.reach == REACH_STREAMED && link && link->maps ? &link->bounce
									      : NULL;
}

static bool is_fetched_by_device(const struct pool *pool, const struct participant *participant)
{
	const struct link *link = participant->endpoint->link;

	return needs_transfer(participant->src) && link && link_has_registered(link, &pool->region);
}

/* Buffers for so many inputs share the slots. A copy of the result takes the place of the first. */
static void lay_out_slots(const struct pool *pool, struct task *task, unsigned buffers)
{
	const struct sink *sink = &task->sink;
	size_t bytes = round_up(min_u64(task->chunk_bytes, task->bytes), CACHE_LINE);

	task->buffer_bytes = round_up(packed_bytes(sink->compression, bytes), CACHE_LINE);
	task->buffers_per_slot = pool->slot_bytes / task->buffer_bytes;
	task->slots = div_up(buffers, task->buffers_per_slot);
	if (task->inputs <= SUM_MAX_INPUTS)
		return;

	size_t last_used = ((buffers - 1) % task->buffers_per_slot + 1) * task->buffer_bytes;

	task->carry_bytes =
		dtype_count(sink->dtype, bytes) * kvi_sum_carry_size(sink->dtype, sink->mean);
	task->slots += max_u64(last_used, bytes) + task->carry_bytes > pool->slot_bytes;
}

/*
 * All the inputs in one batch, if two such chunks can fit: one is fetched while one is folded. To
 * that end they shrink, if devices fetch them. On sockets the system calls would cost too much.
 */
static void plan_wide_batch(const struct pool *pool, struct task *task, unsigned fetches,
			    bool shrinks)
{
	unsigned most = min_u64(share_slots(pool, task) / 2, MAX_CHUNK_SLOTS);

	task->batch = min_u64(task->inputs, MAX_BATCH);
	lay_out_slots(pool, task, min_u64(fetches, task->batch));
	while (shrinks && task->slots > most && task->buffer_bytes >= 2 * MIN_FETCH_BYTES) {
		task->chunk_bytes /= 2;
		lay_out_slots(pool, task, min_u64(fetches, task->batch));
	}
	if (task->slots <= most)
		return;
	task->batch = (most - 1) * task->buffers_per_slot / SUM_MAX_INPUTS * SUM_MAX_INPUTS;
	lay_out_slots(pool, task, task->batch);
}

/* Works out what each chunk of a task with transfers will need. */
static void plan_transfers(const struct pool *pool, struct task *task)
{
	unsigned fetches = 0, from_afar = 0, by_device = 0, links = 0;

	task->participant_count = 0;
	for_each_participant(at, task) {
		task->participant_count++;
		fetches += needs_transfer(at->src);
		from_afar += needs_transfer(at->src) && !bounce_of(at);
		by_device += is_fetched_by_device(pool, at);
		links += participant_moves(at);
		/* The slots are registered, so a copy there beats streaming. */
		task->from_copy |= task->sink_changes
					   ? needs_transfer(at->dst)
					   : at->dst.reach == REACH_DIRECT && !task->sink.region;
	}
	task->many_links = links > 1;
	if (!fetches) {
		task->slots = task->from_copy;
	} else if (task->lands_in_sink) {
		task->batch = 1;
	} else if (from_afar > 1 && task->inputs > SUM_MAX_INPUTS) {
		plan_wide_batch(pool, task, fetches, 2 * by_device >= from_afar);
	} else {
		task->batch = SUM_MAX_INPUTS;
		lay_out_slots(pool, task, min_u64(fetches, task->batch));
	}
}

/* Returns the furthest reach that the task needs. */
static enum reach plan(const struct pool *pool, struct task *task)
{
	enum reach furthest = REACH_NONE;
	unsigned inputs = 0;
	uint64_t missing = 0;

	for_each_participant(at, task) {
		missing |= at->missing;
		inputs += at->src.reach != REACH_NONE;
		furthest = max_u64(furthest, max_u64(at->src.reach, at->dst.reach));
	}
	task->inputs = inputs;
	task->lacks_input = missing;
	task->reported = 0;
	list_init(&task->moving);
	task->moves = furthest >= REACH_STREAMED;
	task->bypasses_cache =
		task->bytes >= LARGE_TASK_BYTES || (task->cold && furthest > REACH_LOCAL);
	task->cut_short = task->from_copy = false;
	task->batch = task->slots = task->chunks = task->unacknowledged = 0;
	task->started = task->sink_offset = task->carry_bytes = 0;
	task->woken_from = NULL;
	task->chunk_bytes = pool->slot_bytes;
	if (inputs > SUM_MAX_INPUTS) /* the sum between passes must fit a slot too */
		task->chunk_bytes = pool->slot_bytes /
				    kvi_sum_carry_size(task->sink.dtype, task->sink.mean) *
				    dtype_size(task->sink.dtype);
	if (task->moves && task->bytes)
		plan_transfers(pool, task);
	return furthest;
}

static void wake_one(struct engine *engine, struct heap *waiting)
{
	if (!waiting || !waiting->top)
		return;

	struct task *task = task_of(kvi_heap_pop(waiting));

	task->state = TASK_RUNNABLE;
	task->woken_from = waiting;
	kvi_heap_push(&engine->runnable, &task->order);
}

/* Without this, small tasks could take every slot as it comes free and starve a large one. */
static bool has_waiter_ahead(const struct heap *waiting, const struct task *task)
{
	return waiting->top && heap_precedes(waiting->top, &task->order);
}

static size_t next_chunk_bytes(const struct task *task)
{
	return min_u64(task->chunk_bytes, task->bytes - task->started);
}

/* Room that the link's other share holds may never come back, so a chunk does without that. */
static bool awaits_room(const struct task *task, const struct participant *participant)
{
	const struct bounce *bounce = bounce_of(participant);

	return bounce && share_of(task, participant)->rooms_held &&
	       !kvi_bounce_has_room(bounce, next_chunk_bytes(task));
}

static bool awaits_input(const struct task *task)
{
	uint64_t rest = task->bytes - task->started - next_chunk_bytes(task);

	for_each_participant(at, task)
		if (at->missing > rest && !at->endpoint->lost)
			return true;
	return false;
}

/* The heap to wait in, or NULL if the task's next chunk can start. */
static struct heap *find_shortage(struct engine *engine, const struct task *task)
{
	const struct pool *pool = &engine->space.pool;

	for_each_participant(at, task) {
		struct share *share = share_of(task, at);

		if (participant_moves(at) &&
		    (share->window_used >= WINDOW_BYTES ||
		     share->slots_held + task->slots > share_slots(pool, task) ||
		     awaits_room(task, at) || has_waiter_ahead(&share->waiting, task)))
			return &share->waiting;
	}
	if (task->slots &&
	    (pool->free_count < task->slots || has_waiter_ahead(&engine->awaiting_slots, task)))
		return &engine->awaiting_slots;
	return NULL;
}

static void take_resources(struct pool *pool, struct chunk *chunk)
{
	const struct task *task = chunk->task;

	for_each_participant(at, task) {
		if (participant_moves(at)) {
			share_of(task, at)->window_used += max_u64(chunk->bytes, MIN_WINDOW_CHARGE);
			share_of(task, at)->slots_held += task->slots;
		}
	}
	pool->free_count -= task->slots;
	for (unsigned i = 0; i < task->slots; i++)
		chunk->slots[i] = pool->free[pool->free_count + i];
}

/* The first `kept` stay out of the pool, though no longer on the account of the task's links. */
static void return_slots(struct engine *engine, const struct chunk *chunk, unsigned kept)
{
	const struct task *task = chunk->task;
	struct pool *pool = &engine->space.pool;

	if (!task->slots)
		return;
	for (unsigned i = kept; i < task->slots; i++)
		pool->free[pool->free_count++] = chunk->slots[i];
	wake_one(engine, &engine->awaiting_slots);
	for_each_participant(at, task) {
		if (participant_moves(at)) {
			share_of(task, at)->slots_held -= task->slots;
			wake_one(engine, &share_of(task, at)->waiting);
		}
	}
}

static void return_windows(struct engine *engine, const struct chunk *chunk)
{
	const struct task *task = chunk->task;

	for_each_participant(at, task) {
		if (participant_moves(at)) {
			share_of(task, at)->window_used -= max_u64(chunk->bytes, MIN_WINDOW_CHARGE);
			wake_one(engine, &share_of(task, at)->waiting);
		}
	}
}

static struct room *take_room(struct workspace *space, const struct participant *participant,
			      size_t bytes)
{
	struct bounce *bounce = bounce_of(participant);
	struct room *room = bounce ? slab_take(&space->rooms) : NULL;

	if (!room)
		return NULL;
	*room = (struct room){.participant = participant};
	if (kvi_bounce_take(bounce, bytes, &room->place))
		return room;
	slab_give(&space->rooms, room);
	return NULL;
}

static void take_rooms(struct workspace *space, struct chunk *chunk)
{
	struct room **last = &chunk->rooms;

	for_each_participant(at, chunk->task) {
		struct room *room = take_room(space, at, chunk->bytes);

		chunk->sends |= !room && needs_transfer(at->dst);
		if (!room)
			continue;
		share_of(chunk->task, at)->rooms_held++;
		*last = room;
		last = &room->next;
	}
	chunk->room_cursor = chunk->rooms;
}

/* Before the windows, whose return wakes those that wait. */
static void return_rooms(struct workspace *space, const struct chunk *chunk)
{
	for (struct room *room = chunk->rooms, *next; room; room = next) {
		struct bounce *bounce = bounce_of(room->participant);

		next = room->next;
		if (bounce)
			kvi_bounce_give(bounce, room->place);
		share_of(chunk->task, room->participant)->rooms_held--;
		slab_give(&space->rooms, room);
	}
}

static void begin_chunk(struct task *task, struct chunk *chunk)
{
	chunk->task = task;
	chunk->state = CHUNK_FETCHING;
	chunk->offset = task->started;
	chunk->bytes = next_chunk_bytes(task);
	chunk->cursor = task->participants;
	chunk->room_cursor = chunk->rooms = NULL;
	chunk->sends = false;
	chunk->transfers = chunk->unacknowledged = 0;
	chunk->fetched = chunk->folded = chunk->summed = 0;
	task->started += chunk->bytes;
	task->chunks++;
}

static void report(struct task *task)
{
	uint64_t bytes = list_empty(&task->moving)
				 ? task->started
				 : list_first(&task->moving, struct chunk, task_node)->offset;

	if (bytes / DELIVERY_STEP > task->reported / DELIVERY_STEP && bytes < task->bytes)
		task->delivered(task, task->reported = bytes);
}

/* This and the functions below return the task, if the caller is to get it back now. */
static struct task *end_chunk(struct task *task)
{
	if (task->delivered)
		report(task);
	if (--task->chunks || task->started < task->bytes)
		return NULL;
	task->state = task->unacknowledged ? TASK_AWAITS_ACKS : TASK_DONE;
	return task;
}

/* From here on the chunk has no use for the participants. */
static struct task *end_delivery(struct engine *engine, struct chunk *chunk)
{
	struct task *task = chunk->task;

	if (task->from_copy)
		return_slots(engine, chunk, chunk->unacknowledged > 0);
	return_rooms(&engine->space, chunk);
	return_windows(engine, chunk);
	list_remove(&chunk->task_node);
	chunk->state = CHUNK_AWAITS_ACKS;
	if (chunk->unacknowledged)
		task->unacknowledged++;
	else
		slab_give(&engine->chunks, chunk);
	return end_chunk(task);
}

/* Goes on until the chunk has to wait for transfers or for its next turn, or is done. */
static struct task *advance(struct engine *engine, struct chunk *chunk)
{
	struct task *task = chunk->task;

	for (size_t folded = 0; chunk->state == CHUNK_FETCHING && !chunk->transfers;
	     folded += SUM_MAX_INPUTS * chunk->bytes) {
		if (folded >= FOLD_BYTES && task->carry_bytes) {
			if (list_empty(&chunk->node))
				list_append(&engine->folding, &chunk->node);
			return NULL;
		}
		kvi_chunk_fold(&engine->space, chunk);
		if (chunk->state == CHUNK_FETCHING && chunk->folded == chunk->fetched)
			kvi_chunk_fetch(&engine->space, chunk);
	}
	list_remove(&chunk->node);
	if (chunk->state == CHUNK_REDUCED) {
		if (!task->from_copy)
			return_slots(engine, chunk, 0);
		kvi_chunk_deliver(&engine->space, chunk);
	}
	return chunk->state == CHUNK_DELIVERING && !chunk->transfers ? end_delivery(engine, chunk)
								     : NULL;
}

static struct task *take_ack(struct engine *engine, struct chunk *chunk, struct share *share)
{
	struct task *task = chunk->task;
	struct pool *pool = &engine->space.pool;

	if (task->from_copy) {
		share->slots_held--;
		wake_one(engine, &share->waiting);
	}
	if (--chunk->unacknowledged || chunk->state != CHUNK_AWAITS_ACKS)
		return NULL;
	if (task->from_copy) {
		pool->free[pool->free_count++] = chunk->slots[0];
		wake_one(engine, &engine->awaiting_slots);
	}
	slab_give(&engine->chunks, chunk);
	if (--task->unacknowledged || task->state != TASK_AWAITS_ACKS)
		return NULL;
	task->state = TASK_DONE;
	return task;
}

/* The slot that an unacknowledged write leaves from is on the account of its link alone. */
static struct task *take_transfer(struct engine *engine, struct chunk_transfer *own)
{
	struct chunk *chunk = own->transfer.owner;
	struct share *share = own->share;
	bool is_ack = own->awaits_ack;

	own->awaits_ack = own->transfer.unacknowledged;
	if (own->awaits_ack) {
		chunk->unacknowledged++;
		share->slots_held += chunk->task->from_copy;
	} else {
		slab_give(&engine->space.transfers, own);
	}
	if (is_ack)
		return take_ack(engine, chunk, share);
	return --chunk->transfers ? NULL : advance(engine, chunk);
}

static struct task *start_moving_chunk(struct engine *engine, struct task *task)
{
	struct chunk *chunk = slab_take(&engine->chunks);

	if (!chunk) {
		engine->space.exhausted = true;
		return NULL;
	}
	begin_chunk(task, chunk);
	list_init(&chunk->node);
	list_append(&task->moving, &chunk->task_node);
	take_resources(&engine->space.pool, chunk);
	take_rooms(&engine->space, chunk);
	kvi_chunk_fetch(&engine->space, chunk);
	return advance(engine, chunk);
}

static struct task *run_chunk_in_place(struct engine *engine, struct task *task)
{
	struct chunk chunk;

	begin_chunk(task, &chunk);
	while (chunk.state == CHUNK_FETCHING)
		kvi_chunk_fold(&engine->space, &chunk);
	return chunk.state == CHUNK_REDUCED ? end_chunk(task) : NULL;
}

bool kvi_engine_start(struct engine *engine, struct task *task)
{
	if (plan(&engine->space.pool, task) <= REACH_LOCAL || !task->bytes) {
		while (task->started < task->bytes)
			run_chunk_in_place(engine, task);
		return true;
	}
	task->state = TASK_RUNNABLE;
	task->order.priority = task->priority;
	task->order.sequence = engine->sequence++;
	kvi_heap_push(&engine->runnable, &task->order);
	return false;
}

static struct task *run_first_task(struct engine *engine, int64_t *budget)
{
	struct task *task = task_of(engine->runnable.top);
	struct heap *shortage = task->lacks_input && awaits_input(task) ? &engine->awaiting_input
				: task->moves ? find_shortage(engine, task)
					      : NULL;
	size_t bytes = next_chunk_bytes(task);

	if (shortage) {
		task->state = shortage == &engine->awaiting_slots   ? TASK_AWAITS_SLOTS
			      : shortage == &engine->awaiting_input ? TASK_AWAITS_INPUT
								    : TASK_AWAITS_WINDOW;
		kvi_heap_push(shortage, kvi_heap_pop(&engine->runnable));
		if (shortage != task->woken_from)
			wake_one(engine, task->woken_from);
		return NULL;
	}
	if (task->started + bytes == task->bytes) {
		task->state = TASK_AWAITS_TRANSFERS;
		kvi_heap_pop(&engine->runnable);
		wake_one(engine, task->woken_from);
		if (engine->runnable.top)
			kvi_chunk_look_ahead(task_of(engine->runnable.top));
	}
	if (!task->moves || task->from_copy) /* or else it only starts transfers */
		*budget -= (int64_t)(bytes * max_u64(task->inputs, 1));
	return task->moves ? start_moving_chunk(engine, task) : run_chunk_in_place(engine, task);
}

struct task *kvi_engine_run(struct engine *engine, int64_t *budget)
{
	struct task *done = NULL;

	while (!done && !list_empty(&engine->group->finished))
		done = take_transfer(engine, container_of(list_shift(&engine->group->finished),
							  struct chunk_transfer, transfer.node));
	if (!done && !list_empty(&engine->folding))
		done = advance(engine, list_first(&engine->folding, struct chunk, node));
	while (!done && engine->runnable.top && *budget > 0 && !engine->space.exhausted)
		done = run_first_task(engine, budget);
	return done;
}

/* These are few, as a worker fills its inputs one after another. */
void kvi_engine_note_input(struct engine *engine)
{
	while (engine->awaiting_input.top) {
		struct task *task = task_of(kvi_heap_pop(&engine->awaiting_input));

		task->state = TASK_RUNNABLE;
		task->woken_from = NULL;
		kvi_heap_push(&engine->runnable, &task->order);
	}
}

/* Once the link is closed nothing can write the slots any more, so its transfers are over. */
void kvi_engine_cut(struct engine *engine, struct endpoint *endpoint)
{
	struct list cancelled;

	list_init(&cancelled);
	slab_for_each(struct chunk_transfer, own, &engine->space.transfers) {
		struct transfer *transfer = &own->transfer;

		if (transfer->link == endpoint->link) {
			transfer->unacknowledged = false;
			list_remove(&transfer->node);
			list_append(&cancelled, &transfer->node);
		}
	}
	kvi_link_close(endpoint->link);
	endpoint->link = NULL;
	endpoint->lost = true;
	kvi_engine_note_input(engine);
	list_drain(struct transfer, transfer, &cancelled, node)
		list_append(&engine->group->finished, &transfer->node);
}
