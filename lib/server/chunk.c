/*
 * One chunk's way: fetch a group of inputs, fold it, and so on in rank order; then deliver.
 *
 * Mapped buffers and inline inputs are plain memory, so the kernel reads and writes them in place,
 * in the same pass as the value. An inline result is taken from the value by the reply. Only the
 * others need a slot and a transfer.
 *
 * When a link or the lane fails here, the chunk just stops. Either the job is failing, and its end
 * frees everything, or seat.c takes the link's worker for lost, and the chunk goes on without it.
 */
#include "server/lane.h"

#define LARGE_PART_BYTES (512 * KiB)
#define LANE_CACHE_BYTES (8 * MiB) /* what one core can expect to keep in the last level */

static struct handle handle_of(const struct request *request, bool dst)
{
	const struct request_record *record = &request->record;

	return dst ? (struct handle){record->dst_address, record->dst_key}
		   : (struct handle){record->src_address, record->src_key};
}

static bool is_push(const struct task *task)
{
	return task->errand == ERRAND_OP && op_is_push(task->kind);
}

/*
 * Whether results go around the cache, where they would only push the inputs out. Small parts do
 * too if the lane's values and the members' buffers for them are too many to stay in it.
 */
static bool bypasses_cache(const struct lane *lane, const struct task *task)
{
	uint64_t copies = 1 + 2 * (uint64_t)lane->membership.count;

	return task->part.bytes >= LARGE_PART_BYTES ||
	       (task->errand == ERRAND_OP && !task->is_inline &&
		lane->value_bytes * copies > LANE_CACHE_BYTES);
}

static char *value_of(const struct chunk *chunk)
{
	return chunk->task->value + (chunk->span.offset - chunk->task->value_offset);
}

/* Where the chunk is in a request's buffer. */
static struct span span_in(const struct chunk *chunk, bool dst)
{
	const struct task *task = chunk->task;
	struct span span = {chunk->span.offset - task->part.offset, chunk->span.bytes};

	if (dst || !is_push(task))
		return span;
	return (struct span){spec_packed_bytes(&task->stripe->tensor.spec, span.offset),
			     spec_packed_bytes(&task->stripe->tensor.spec, span.bytes)};
}

/* The chunk's part of an inline input or a mapped buffer. NULL if the peer's handle is bad. */
static char *memory_of(const struct chunk *chunk, const struct request *request, bool dst)
{
	struct span span = span_in(chunk, dst);

	if (request->charge)
		return request->input + span.offset;

	struct control_client *control = request->peer->lane->config.control;
	char *start =
		kvi_link_map(request->peer->link, handle_of(request, dst), span.offset, span.bytes);

	if (!start &&
	    control->assign.elastic) { /* dropping that worker wouldn't finish this chunk */
		kvi_error_set("can't go on, as worker %u named memory that it hasn't shared",
			      request->peer->rank);
		kvi_control_abort(control, -EPROTO, kvl_error());
	}
	return start;
}

static bool start_transfer(struct lane *lane, struct chunk *chunk, const struct request *request,
			   bool dst, char *local, const struct region *region)
{
	struct transfer *transfer = slab_take(&lane->transfers);
	enum access access = dst ? request->record.dst_access : request->record.src_access;

	if (!transfer) {
		kvi_lane_exhausted(lane);
		return false;
	}
	*transfer = (struct transfer){
		.owner = chunk,
		.write = dst,
		.direct = access == ACCESS_DIRECT,
		.priority = chunk->task->order.priority,
		.local = local,
		.region = region,
		.bytes = span_in(chunk, dst).bytes,
		.remote = handle_of(request, dst),
		.span = {request->record.id, span_in(chunk, dst).offset},
	};
	chunk->transfers++;
	kvi_link_start(request->peer->link, transfer);
	return true;
}

static char *buffer_of(const struct lane *lane, const struct chunk *chunk, unsigned index)
{
	unsigned per_slot = chunk->task->buffers_per_slot;
	size_t stride = lane->pool.slot_bytes / per_slot / CACHE_LINE * CACHE_LINE;

	return chunk->slots[index / per_slot] + index % per_slot * stride;
}

static bool fetch_group(struct lane *lane, struct chunk *chunk)
{
	const struct task *task = chunk->task;
	unsigned size = min_u64(task->reduction.inputs - chunk->folded, SUM_MAX_INPUTS);
	unsigned buffers = 0;

	for (chunk->group_size = 0; chunk->group_size < size; chunk->cursor = chunk->cursor->next) {
		const struct request *request =
			container_of(chunk->cursor, struct request, seat.node);
		enum access access = request->record.src_access;
		char *buffer =
			needs_transfer(request, access) ? buffer_of(lane, chunk, buffers++) : NULL;

		if (access == ACCESS_NONE)
			continue;
		chunk->group[chunk->group_size].request = request;
		chunk->group[chunk->group_size++].buffer = buffer;
		if (buffer && !request->peer->lost &&
		    !start_transfer(lane, chunk, request, false, buffer, &lane->pool.region))
			return false;
	}
	return true;
}

static struct sum_pass copy_pass(const struct chunk *chunk)
{
	return (struct sum_pass){
		.dtype = KVL_U8,
		.count = chunk->span.bytes,
		.inputs = {value_of(chunk)},
		.input_count = 1,
	};
}

/* Runs the pass that makes the result, with every mapped destination among its outputs. */
static bool run_last_pass(struct lane *lane, const struct chunk *chunk, struct sum_pass *pass)
{
	const struct task *task = chunk->task;
	bool bypass = bypasses_cache(lane, task);

	if (task->from_copy)
		pass->outputs[pass->output_count++] = chunk->slots[0];
	for_each_request(request, task) {
		enum access access = request->record.dst_access;

		if (access <= ACCESS_INLINE || needs_transfer(request, access) ||
		    request->peer->lost)
			continue;
		if (pass->output_count == SUM_MAX_OUTPUTS) {
			pass->streaming &= chunk->summed ? ~1U : ~0U; /* the value is read next */
			kvi_sum_run(lane->config.kernels, pass);
			*pass = copy_pass(chunk);
		}
		pass->streaming |= (unsigned)bypass << pass->output_count;
		pass->outputs[pass->output_count] = memory_of(chunk, request, true);
		if (!pass->outputs[pass->output_count++])
			return false;
	}
	if (pass->output_count)
		kvi_sum_run(lane->config.kernels, pass);
	return true;
}

static const char *input_of(struct lane *lane, const struct chunk *chunk, unsigned index)
{
	const char *buffer = chunk->group[index].buffer;
	const char *input = buffer ? buffer : memory_of(chunk, chunk->group[index].request, false);

	if (!input || !is_push(chunk->task))
		return input;

	const struct spec *spec = &chunk->task->stripe->tensor.spec;
	char *unpacked = lane->pool.unpacked + index * MAX_SLOT_BYTES;
	size_t count = chunk->span.bytes / sizeof(float);

	if (spec->compression == KVL_COMPRESS_NONE)
		return input;
	if (spec->compression == KVL_COMPRESS_BF16)
		kvi_sum_convert(lane->config.kernels, unpacked, KVL_F32, input, KVL_BF16, count);
	else
		kvi_sum_unpack_2bit(lane->config.kernels, (float *)unpacked, (const uint8_t *)input,
				    spec->threshold, count);
	return unpacked;
}

/* The pass has the last inputs. */
static bool write_value(struct lane *lane, const struct chunk *chunk, struct sum_pass *pass)
{
	const struct task *task = chunk->task;

	if (task->errand != ERRAND_OP) {
		pass->outputs[pass->output_count++] = value_of(chunk);
		return run_last_pass(lane, chunk, pass);
	}

	const struct tensor *tensor = &task->stripe->tensor;
	uint32_t dtype = tensor->spec.dtype;
	uint64_t unit = dtype_count(dtype, chunk->span.offset - tensor->span.offset);
	struct step step;

	if (is_push(task)) {
		kvi_tensor_prepare_step(tensor, task->step, &step);
		kvi_tensor_aim(tensor, &lane->scratch, &step, unit,
			       dtype_count(dtype, chunk->span.offset), pass);
	} else {
		pass->outputs[pass->output_count++] = value_of(chunk);
	}
	pass->streaming = pass->output_count && !task->moves && bypasses_cache(lane, task);
	if (!run_last_pass(lane, chunk, pass))
		return false;
	if (!is_push(task))
		kvi_tensor_refresh_master(tensor, lane->config.kernels, unit,
					  dtype_count(dtype, chunk->span.bytes));
	return true;
}

static bool fold_group(struct lane *lane, struct chunk *chunk)
{
	struct task *task = chunk->task;
	const struct reduction *reduction = &task->reduction;
	struct sum_pass pass = {
		.dtype = reduction->dtype,
		.count = dtype_count(reduction->dtype, chunk->span.bytes),
		/* With no buffers nothing is fetched, so every pass runs within this call. */
		.carry = task->buffers ? buffer_of(lane, chunk, task->buffers - 1)
				       : lane->scratch.carry,
		.resume = chunk->summed > 0,
		.divisor = reduction->divisor,
	};

	for (unsigned i = 0; i < chunk->group_size; i++) {
		if (chunk->group[i].request->peer->lost)
			continue;
		pass.inputs[pass.input_count] = input_of(lane, chunk, i);
		if (!pass.inputs[pass.input_count++])
			return false;
	}
	chunk->folded += chunk->group_size;
	chunk->summed += pass.input_count;
	if (chunk->folded < reduction->inputs) {
		if (pass.input_count)
			kvi_sum_run(lane->config.kernels, &pass);
		return true;
	}
	if (chunk->summed) {
		pass.divisor = reduction->divisor ? chunk->summed : 0;
		return write_value(lane, chunk, &pass);
	}
	task->cut_short |= reduction->inputs > 0;
	pass = copy_pass(chunk);
	return run_last_pass(lane, chunk, &pass);
}

/* Each chunk starts at another worker, so that none is always the last to be served. */
static bool deliver(struct lane *lane, struct chunk *chunk)
{
	struct task *task = chunk->task;

	if (!task->moves)
		return true;

	char *source = task->from_copy ? chunk->slots[0] : value_of(chunk);
	const struct region *region = task->from_copy ? &lane->pool.region : task->region;
	unsigned first = chunk->span.offset / task->chunk_bytes % lane->membership.workers;

	for (int wrapped = 0; wrapped < 2; wrapped++)
		for_each_request(request, task)
			if ((request->peer->rank < first) == wrapped && !request->peer->lost &&
			    needs_transfer(request, request->record.dst_access) &&
			    !start_transfer(lane, chunk, request, true, source, region))
				return false;
	return true;
}

/* Goes on until it has to wait for transfers, or is done. */
static void advance(struct lane *lane, struct chunk *chunk)
{
	struct task *task = chunk->task;

	while (!chunk->transfers && !chunk->delivering) {
		if (!fold_group(lane, chunk))
			return;
		chunk->delivering = chunk->folded == task->reduction.inputs;
		if (chunk->delivering && !task->from_copy)
			kvi_task_return_slots(lane, task, chunk->slots);
		if (!(chunk->delivering ? deliver(lane, chunk) : fetch_group(lane, chunk))) {
			chunk->transfers++; /* for ever */
			return;
		}
	}
	if (chunk->transfers)
		return;

	size_t bytes = chunk->span.bytes;

	if (task->from_copy)
		kvi_task_return_slots(lane, task, chunk->slots);
	slab_give(&lane->chunks, chunk);
	kvi_task_chunk_done(lane, task, bytes);
}

void kvi_chunk_start(struct lane *lane, struct task *task, struct span span, char *const *slots)
{
	struct chunk *chunk = slab_take(&lane->chunks);

	if (!chunk) {
		kvi_lane_exhausted(lane);
		return;
	}
	chunk->task = task;
	chunk->span = span;
	chunk->cursor = task->requests.next;
	chunk->folded = chunk->summed = chunk->transfers = 0;
	chunk->delivering = false;
	for (unsigned i = 0; i < task->slots; i++)
		chunk->slots[i] = slots[i];
	if (fetch_group(lane, chunk))
		advance(lane, chunk);
	else
		chunk->transfers++;
}

/* A small chunk would spend much of its time waiting for the lines that a kernel starts with. */
void kvi_chunk_look_ahead(const struct task *task)
{
	size_t bytes = min_u64(task->part.bytes, SUM_PREFETCH_BYTES);
	unsigned inputs = 0;

	if (task->moves || task->next != task->part.offset)
		return;
	for_each_request(request, task) {
		if (request->record.src_access != ACCESS_DIRECT || request->peer->lost ||
		    ++inputs > SUM_MAX_INPUTS)
			return;

		const char *start =
			kvi_link_map(request->peer->link, handle_of(request, false), 0, 0);

		for (size_t at = 0; start && at < bytes; at += CACHE_LINE)
			__builtin_prefetch((const void *)((uintptr_t)start + at));
	}
}

void kvi_chunk_transfer_done(struct lane *lane, struct transfer *transfer)
{
	struct chunk *chunk = transfer->owner;

	slab_give(&lane->transfers, transfer);
	chunk->transfers--;
	advance(lane, chunk);
}
