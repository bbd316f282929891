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

void kvi_engine_init(struct engine *engine, struct poll_group *group,
		     const struct sum_kernels *kernels)
{
	*engine = (struct engine){.space.kernels = kernels, .group = group};
	kvi_slab_init(&engine->chunks, sizeof(struct chunk));
	kvi_slab_init(&engine->space.transfers, sizeof(struct transfer));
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

/* Works out what each chunk of a task with transfers will need. */
static void plan_transfers(struct task *task)
{
	unsigned fetches = 0, links = 0;

	task->participant_count = 0;
	for_each_participant(at, task) {
		task->participant_count++;
		fetches += needs_transfer(at->src);
		links += participant_moves(at);
		/* The slots are registered, so a copy there beats streaming. */
		task->from_copy |= task->sink_changes
					   ? needs_transfer(at->dst)
					   : at->dst.reach == REACH_DIRECT && !task->sink.region;
	}
	task->many_links = links > 1;
	task->buffers =
		min_u64(fetches, SUM_MAX_INPUTS) + (fetches && task->inputs > SUM_MAX_INPUTS);
	task->buffers = max_u64(task->buffers, task->from_copy);
	if (!task->buffers)
		return;
	/* A whole chunk's buffer is a slot, so a part of one needs that part of a slot. */
	task->buffers_per_slot =
		clamp_u64(task->chunk_bytes / round_up(task->bytes, CACHE_LINE), 1, task->buffers);
	task->slots = div_up(task->buffers, task->buffers_per_slot);
}

/* Returns the furthest reach that the task needs. */
static enum reach plan(const struct pool *pool, struct task *task)
{
	enum reach furthest = REACH_NONE;
	unsigned inputs = 0;

	for_each_participant(at, task) {
		inputs += at->src.reach != REACH_NONE;
		furthest = max_u64(furthest, max_u64(at->src.reach, at->dst.reach));
	}
	task->inputs = inputs;
	task->moves = furthest >= REACH_STREAMED;
	task->bypasses_cache =
		task->bytes >= LARGE_TASK_BYTES || (task->cold && furthest > REACH_LOCAL);
	task->cut_short = task->from_copy = false;
	task->buffers = task->slots = task->chunks = 0;
	task->started = task->sink_offset = 0;
	task->woken_from = NULL;
	task->chunk_bytes = pool->slot_bytes;
	if (inputs > SUM_MAX_INPUTS) /* the sum between passes must fit a slot too */
		task->chunk_bytes = pool->slot_bytes /
				    kvi_sum_carry_size(task->sink.dtype, task->sink.mean) *
				    dtype_size(task->sink.dtype);
	if (task->moves && task->bytes)
		plan_transfers(task);
	return furthest;
}

static struct share *share_of(const struct task *task, const struct participant *participant)
{
	return task->many_links ? &participant->endpoint->with_others
				: &participant->endpoint->alone;
}

/* A link's two shares add up to half the pool. A chunk of many links needs a slot for each. */
static unsigned share_slots(const struct pool *pool, const struct task *task)
{
	return pool->slot_count * (task->many_links ? 3 : 1) / 8;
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

/* NULL unless the participant's input can be summed in its link's bounce buffer. */
static struct bounce *bounce_of(const struct participant *participant)
{
	struct link *link = participant->endpoint->link;

	return participant->src.reach == REACH_STREAMED && link && link->maps ? &link->bounce
									      : NULL;
}

/* Room that the link's other share holds may never come back, so a chunk does without that. */
static bool awaits_room(const struct task *task, const struct participant *participant)
{
	const struct bounce *bounce = bounce_of(participant);

	return bounce && share_of(task, participant)->rooms_held &&
	       !kvi_bounce_has_room(bounce, next_chunk_bytes(task));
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

static void return_slots(struct engine *engine, const struct chunk *chunk)
{
	const struct task *task = chunk->task;
	struct pool *pool = &engine->space.pool;

	if (!task->slots)
		return;
	for (unsigned i = 0; i < task->slots; i++)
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
	chunk->transfers = chunk->folded = chunk->summed = 0;
	task->started += chunk->bytes;
	task->chunks++;
}

/* This and the next three return the task, if it is now done. */
static struct task *end_chunk(struct task *task)
{
	if (--task->chunks || task->started < task->bytes)
		return NULL;
	task->state = TASK_DONE;
	return task;
}

/* Goes on until the chunk has to wait for transfers, or is done. */
static struct task *advance(struct engine *engine, struct chunk *chunk)
{
	struct task *task = chunk->task;

	while (chunk->state == CHUNK_FETCHING && !chunk->transfers) {
		kvi_chunk_fold(&engine->space, chunk);
		if (chunk->state == CHUNK_FETCHING)
			kvi_chunk_fetch(&engine->space, chunk);
	}
	if (chunk->state == CHUNK_REDUCED) {
		if (!task->from_copy)
			return_slots(engine, chunk);
		kvi_chunk_deliver(&engine->space, chunk);
	}
	if (chunk->state != CHUNK_DELIVERING || chunk->transfers)
		return NULL;
	if (task->from_copy)
		return_slots(engine, chunk);
	return_rooms(&engine->space, chunk);
	return_windows(engine, chunk);
	slab_give(&engine->chunks, chunk);
	return end_chunk(task);
}

static struct task *start_moving_chunk(struct engine *engine, struct task *task)
{
	struct chunk *chunk = slab_take(&engine->chunks);

	if (!chunk) {
		engine->space.exhausted = true;
		return NULL;
	}
	begin_chunk(task, chunk);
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
	struct heap *shortage = task->moves ? find_shortage(engine, task) : NULL;
	size_t bytes = next_chunk_bytes(task);

	if (shortage) {
		task->state = shortage == &engine->awaiting_slots ? TASK_AWAITS_SLOTS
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

	while (!done && !list_empty(&engine->group->finished)) {
		struct transfer *transfer =
			container_of(list_shift(&engine->group->finished), struct transfer, node);
		struct chunk *chunk = transfer->owner;

		slab_give(&engine->space.transfers, transfer);
		chunk->transfers--;
		done = advance(engine, chunk);
	}
	while (!done && engine->runnable.top && *budget > 0 && !engine->space.exhausted)
		done = run_first_task(engine, budget);
	return done;
}

/* Once the link is closed nothing can write the slots any more, so its transfers are over. */
void kvi_engine_cut(struct engine *engine, struct endpoint *endpoint)
{
	struct list cancelled;

	list_init(&cancelled);
	slab_for_each(struct transfer, transfer, &engine->space.transfers) {
		if (transfer->link == endpoint->link) {
			list_remove(&transfer->node);
			list_append(&cancelled, &transfer->node);
		}
	}
	kvi_link_close(endpoint->link);
	endpoint->link = NULL;
	endpoint->lost = true;
	list_drain(struct transfer, transfer, &cancelled, node)
		list_append(&engine->group->finished, &transfer->node);
}
