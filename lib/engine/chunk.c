/*
 * Local and mapped buffers are plain memory, so the kernel reads and writes them in place, in the
 * same pass as the sink. So is room in a mapped bounce buffer, which a streamed input is copied to,
 * and the result from. Only the others need a slot.
 */
#include "engine/chunk.h"

#include "base/dtype.h"

static char *sink_of(const struct chunk *chunk)
{
	return chunk->task->sink.memory + (chunk->offset - chunk->task->sink_offset);
}

static char *buffer_of(const struct chunk *chunk, unsigned index)
{
	unsigned per_slot = chunk->task->buffers_per_slot;

	return chunk->slots[index / per_slot] + index % per_slot * chunk->task->buffer_bytes;
}

/* A chunk that fetches nothing runs all its passes at once, so those can share one. */
static char *carry_of(const struct pool *pool, const struct chunk *chunk)
{
	const struct task *task = chunk->task;

	if (!task->carry_bytes)
		return pool->carry;
	return chunk->slots[task->slots - 1] + pool->slot_bytes - task->carry_bytes;
}

static unsigned group_end(const struct chunk *chunk)
{
	return min_u64(chunk->task->inputs, chunk->folded + SUM_MAX_INPUTS);
}

/* Called for each participant in turn. NULL if it has no room. */
static const struct room *next_room(const struct room **cursor, const struct participant *at)
{
	const struct room *room = *cursor;

	if (!room || room->participant != at)
		return NULL;
	*cursor = room->next;
	return room;
}

/* The room, if there is one, stands for `local`. NULL when memory runs out. */
static struct transfer *new_transfer(struct workspace *space, struct chunk *chunk,
				     const struct participant *participant, bool write, char *local,
				     const struct region *region, const struct room *room)
{
	const struct operand *operand = write ? &participant->dst : &participant->src;
	uint32_t compression = write ? 0 : chunk->task->sink.compression;
	struct chunk_transfer *own = slab_take(&space->transfers);

	if (!own) {
		space->exhausted = true;
		chunk->state = CHUNK_STUCK;
		return NULL;
	}
	own->share = share_of(chunk->task, participant);
	own->awaits_ack = false;
	own->transfer = (struct transfer){
		.owner = chunk,
		.write = write,
		.direct = operand->reach == REACH_DIRECT,
		.priority = chunk->task->priority,
		.local = local,
		.region = region,
		.bytes = packed_bytes(compression, chunk->bytes),
		.remote = operand->remote,
		.span = {participant->id, packed_bytes(compression, chunk->offset)},
		.room = room ? room->place : (struct bounce_room){0},
		.link = participant->endpoint->link,
	};
	chunk->transfers++;
	return &own->transfer;
}

static void start(struct transfer *transfer)
{
	if (transfer)
		kvi_link_start(transfer->link, transfer);
}

/*
 * Neighbours in a batch are mostly on one host, and a port reads only a few inputs at a time, in
 * the order of their starts. So that order is the indices with their bits reversed, of which any
 * stretch is spread evenly. Each engine turns it further, by one more than a usual host's workers,
 * so that engines which run in step fill each other's gaps.
 */
static void start_scattered(const struct workspace *space, struct transfer **transfers,
			    unsigned count)
{
	enum { TURN = 9 };
	unsigned range = 1, reversed = 0;

	while (range < count)
		range *= 2;
	for (unsigned i = 0; i < range; i++) {
		unsigned bit = range;

		if (reversed < count)
			start(transfers[(reversed + space->place * TURN) % count]);
		do { /* adds 1 at the top, and carries downwards */
			bit /= 2;
			reversed ^= bit;
		} while (bit && !(reversed & bit));
	}
}

void kvi_chunk_fetch(struct workspace *space, struct chunk *chunk)
{
	const struct task *task = chunk->task;
	const struct room *rooms = chunk->room_cursor;
	struct transfer *transfers[MAX_BATCH];
	unsigned left = min_u64(task->inputs - chunk->fetched, task->batch), count = 0;

	chunk->fetched = task->batch ? chunk->fetched + left : task->inputs;
	chunk->buffer_cursor = 0;
	for (const struct participant *at = chunk->cursor; left; at = at->next) {
		left -= at->src.reach != REACH_NONE;
		if (!needs_transfer(at->src))
			continue;

		char *buffer = task->lands_in_sink ? sink_of(chunk) : buffer_of(chunk, count);
		const struct region *region =
			task->lands_in_sink ? task->sink.region : &space->pool.region;
		const struct room *room = next_room(&rooms, at);

		transfers[count++] = at->endpoint->lost ? NULL
							: new_transfer(space, chunk, at, false,
								       buffer, region, room);
	}
	start_scattered(space, transfers, count);
}

/* A bad handle gives NULL, and fails the link. */
static char *map(struct workspace *space, struct endpoint *endpoint, struct remote_buffer remote,
		 uint64_t offset, size_t bytes)
{
	char *start = kvi_link_map(endpoint->link, remote, offset, bytes);

	if (!start && space->loses_unmappable)
		endpoint->lost = true;
	else if (!start)
		space->unmappable = endpoint;
	return start;
}

static char *map_room(struct workspace *space, const struct room *room)
{
	struct endpoint *endpoint = room->participant->endpoint;

	return map(space, endpoint, link_bounce_buffer(endpoint->link), room->place.offset,
		   room->place.bytes);
}

static const char *find_input(struct workspace *space, const struct chunk *chunk,
			      const struct participant *participant)
{
	uint32_t compression = chunk->task->sink.compression;
	uint64_t offset = packed_bytes(compression, chunk->offset);

	if (participant->src.reach == REACH_LOCAL)
		return participant->src.memory + offset;
	return map(space, participant->endpoint, participant->src.remote, offset,
		   packed_bytes(compression, chunk->bytes));
}

static void unpack_inputs(const struct workspace *space, const struct sink *sink,
			  struct sum_pass *pass)
{
	for (unsigned i = 0; i < pass->input_count; i++) {
		float *unpacked = (float *)(space->pool.unpacked + i * MAX_SLOT_BYTES);

		if (sink->compression == KVL_COMPRESS_BF16)
			kvi_sum_convert(space->kernels, unpacked, KVL_F32, pass->inputs[i],
					KVL_BF16, pass->count);
		else
			kvi_sum_unpack_2bit(space->kernels, unpacked, pass->inputs[i],
					    sink->threshold, pass->count);
		pass->inputs[i] = unpacked;
	}
}

static bool gather_inputs(struct workspace *space, struct chunk *chunk, struct sum_pass *pass)
{
	unsigned left = group_end(chunk) - chunk->folded, count = 0;
	const struct participant *at = chunk->cursor;

	chunk->folded += left;
	for (; left; at = at->next) {
		if (at->src.reach == REACH_NONE)
			continue;

		bool has_buffer = needs_transfer(at->src) && !chunk->task->lands_in_sink;
		const char *input = has_buffer ? buffer_of(chunk, chunk->buffer_cursor++) : NULL;
		const struct room *room = next_room(&chunk->room_cursor, at);

		left--;
		if (at->endpoint->lost)
			continue;
		if (room)
			input = map_room(space, room);
		else if (!input)
			input = find_input(space, chunk, at);
		if (input)
			pass->inputs[count++] = input;
		else if (!at->endpoint->lost)
			return false;
	}
	chunk->cursor = at;
	chunk->summed += pass->input_count = count;
	if (is_packed(chunk->task->sink.compression))
		unpack_inputs(space, &chunk->task->sink, pass);
	return true;
}

static void copy_from_sink(const struct chunk *chunk, struct sum_pass *pass)
{
	*pass = (struct sum_pass){
		.dtype = KVL_U8,
		.count = chunk->bytes,
		.inputs = {sink_of(chunk)},
		.input_count = 1,
	};
}

/* Runs the pass that makes the result, with every mapped destination among its outputs. */
static bool run_last_pass(struct workspace *space, const struct chunk *chunk, struct sum_pass *pass)
{
	const struct task *task = chunk->task;
	const struct room *rooms = chunk->rooms;

	if (task->from_copy && chunk->sends)
		pass->outputs[pass->output_count++] = chunk->slots[0];
	for_each_participant(at, task) {
		const struct room *room = next_room(&rooms, at);
		bool bounces = room && at->dst.reach == REACH_STREAMED;

		if ((at->dst.reach != REACH_MAPPED && !bounces) || at->endpoint->lost)
			continue;
		if (pass->output_count == SUM_MAX_OUTPUTS) {
			pass->streaming &= chunk->summed ? ~1U : ~0U; /* the sink is read next */
			kvi_sum_run(space->kernels, pass);
			copy_from_sink(chunk, pass);
		}

		char *output = bounces ? map_room(space, room)
				       : map(space, at->endpoint, at->dst.remote, chunk->offset,
					     chunk->bytes);

		if (!output && at->endpoint->lost)
			continue;
		if (!output)
			return false;
		pass->streaming |= (unsigned)(task->bypasses_cache && !bounces)
				   << pass->output_count;
		pass->outputs[pass->output_count++] = output;
	}
	if (pass->output_count)
		kvi_sum_run(space->kernels, pass);
	return true;
}

/* The pass has the last inputs, unless the task has none or all of them were lost. */
static bool make_result(struct workspace *space, const struct chunk *chunk, struct sum_pass *pass)
{
	struct task *task = chunk->task;
	const struct sink *sink = &task->sink;
	struct update update;

	if (!chunk->summed) {
		task->cut_short |= task->inputs > 0;
		copy_from_sink(chunk, pass);
		return run_last_pass(space, chunk, pass);
	}
	pass->divisor = pass->divisor ? chunk->summed : 0;
	if (sink->aim)
		sink->aim(sink, chunk->offset, &update, pass);
	else
		pass->outputs[pass->output_count++] = sink_of(chunk);
	pass->streaming = task->bypasses_cache && pass->output_count && !chunk->sends &&
			  !task->sink_read_next;
	if (!run_last_pass(space, chunk, pass))
		return false;
	if (sink->written)
		sink->written(sink, chunk->offset, chunk->bytes);
	return true;
}

void kvi_chunk_fold(struct workspace *space, struct chunk *chunk)
{
	const struct task *task = chunk->task;
	struct sum_pass pass = {
		.dtype = task->sink.dtype,
		.count = dtype_count(task->sink.dtype, chunk->bytes),
		.carry = carry_of(&space->pool, chunk),
		.resume = chunk->summed > 0,
		.divisor = task->sink.mean && task->inputs > 1 ? task->inputs : 0,
	};

	if (task->lands_in_sink && !chunk->rooms)
		chunk->state = CHUNK_REDUCED;
	else if (!gather_inputs(space, chunk, &pass))
		chunk->state = CHUNK_STUCK;
	else if (chunk->folded == task->inputs)
		chunk->state = make_result(space, chunk, &pass) ? CHUNK_REDUCED : CHUNK_STUCK;
	else if (pass.input_count)
		kvi_sum_run(space->kernels, &pass);
}

/* Each chunk starts at another participant, so that none is always the last to be served. */
void kvi_chunk_deliver(struct workspace *space, struct chunk *chunk)
{
	const struct task *task = chunk->task;
	char *source = task->from_copy ? chunk->slots[0] : sink_of(chunk);
	const struct region *region = task->from_copy ? &space->pool.region : task->sink.region;
	unsigned first = chunk->offset / task->chunk_bytes % task->participant_count;

	chunk->state = CHUNK_DELIVERING;
	for (int wrapped = 0; wrapped < 2; wrapped++) {
		const struct room *rooms = chunk->rooms;
		unsigned index = 0;

		for_each_participant(at, task) {
			const struct room *room = next_room(&rooms, at);

			if ((index++ < first) == wrapped && needs_transfer(at->dst) &&
			    !at->endpoint->lost)
				start(new_transfer(space, chunk, at, true, source, region, room));
		}
	}
}

/* A small chunk would spend much of its time waiting for the lines that a kernel starts with. */
void kvi_chunk_look_ahead(const struct task *task)
{
	unsigned inputs = 0;

	if (task->moves || task->started)
		return;
	for_each_participant(at, task) {
		if (at->src.reach != REACH_MAPPED || at->endpoint->lost ||
		    ++inputs > SUM_MAX_INPUTS)
			return;

		/* A prefetch can't fault, so it may go past the input's end. */
		uintptr_t start = (uintptr_t)kvi_link_map(at->endpoint->link, at->src.remote, 0, 0);

#pragma GCC unroll 8
		for (size_t line = 0; line < SUM_PREFETCH_BYTES; line += CACHE_LINE)
			prefetch((const void *)(start + line));
	}
}
