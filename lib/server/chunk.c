/*
 * One chunk's way: fetch a group of inputs, fold it, and so on in rank order; then deliver.
 *
 * Inline and mapped buffers are plain memory, so the kernel reads and writes them in place, in the
 * same pass as the value. Only the others need a slot and a transfer.
 *
 * When a link or the lane fails here, the chunk just stops: the job is failing, and its end frees
 * everything.
 */
#include "server/lane.h"

/* From this size on, results go around the cache: they would only push the inputs out of it. */
#define STREAMING_BYTES (512 * KiB)

static struct handle handle_of(const struct request *request, bool dst)
{
	const struct request_record *record = &request->record;

	return dst ? (struct handle){record->dst_address, record->dst_key}
		   : (struct handle){record->src_address, record->src_key};
}

/* The chunk's part of an inline or mapped buffer. NULL if the peer's handle is bad. */
static char *memory_of(const struct chunk *chunk, const struct request *request, bool dst)
{
	uint64_t offset = chunk->span.offset - request->part.offset;

	if (request->payload)
		return request->payload + offset;
	return kvi_link_map(request->peer->link, handle_of(request, dst), offset,
			    chunk->span.bytes);
}

static bool start_transfer(struct lane *lane, struct chunk *chunk, const struct request *request,
			   bool dst, char *local, const struct region *region)
{
	struct transfer *transfer = kvi_slab_take(&lane->transfers);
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
		.bytes = chunk->span.bytes,
		.remote = handle_of(request, dst),
		.span = {request->record.id, chunk->span.offset - request->part.offset},
	};
	chunk->transfers++;
	kvi_link_start(request->peer->link, transfer);
	return true;
}

static bool fetch_group(struct lane *lane, struct chunk *chunk)
{
	const struct task *task = chunk->task;
	unsigned size = min_u64(task->recipe.inputs - chunk->folded, SUM_MAX_INPUTS);
	unsigned slots = 0;

	for (chunk->group_size = 0; chunk->group_size < size; chunk->cursor = chunk->cursor->next) {
		const struct request *request =
			container_of(chunk->cursor, struct request, seat.node);
		enum access access = request->record.src_access;
		char *slot = needs_transfer(request, access) ? chunk->slots[slots++] : NULL;

		if (access == ACCESS_NONE)
			continue;
		chunk->group[chunk->group_size].request = request;
		chunk->group[chunk->group_size++].slot = slot;
		if (slot && !start_transfer(lane, chunk, request, false, slot, &lane->pool.region))
			return false;
	}
	return true;
}

static struct sum_pass copy_pass(const struct chunk *chunk)
{
	return (struct sum_pass){
		.dtype = KVL_U8,
		.count = chunk->span.bytes,
		.inputs = {tensor_at(&chunk->task->stripe->tensor, chunk->span.offset)},
		.input_count = 1,
	};
}

/* Runs the pass that makes the result, with every destination in memory among its outputs. */
static bool run_last_pass(struct lane *lane, const struct chunk *chunk, struct sum_pass *pass)
{
	const struct task *task = chunk->task;
	bool large = task->part.bytes >= STREAMING_BYTES;

	if (task->from_copy)
		pass->outputs[pass->output_count++] = chunk->slots[0];
	for_each_request(request, task) {
		enum access access = request->record.dst_access;

		if (access == ACCESS_NONE || needs_transfer(request, access))
			continue;
		if (pass->output_count == SUM_MAX_OUTPUTS) {
			pass->streaming &=
				task->recipe.inputs ? ~1U : ~0U; /* the value is read next */
			kvi_sum_run(lane->config.kernels, pass);
			*pass = copy_pass(chunk);
		}
		pass->streaming |= (unsigned)large << pass->output_count;
		pass->outputs[pass->output_count] = memory_of(chunk, request, true);
		if (!pass->outputs[pass->output_count++])
			return false;
	}
	if (pass->output_count)
		kvi_sum_run(lane->config.kernels, pass);
	return true;
}

static bool fold_group(struct lane *lane, struct chunk *chunk)
{
	const struct task *task = chunk->task;
	const struct recipe *recipe = &task->recipe;
	char *value = tensor_at(&task->stripe->tensor, chunk->span.offset);
	struct sum_pass pass = {
		.dtype = recipe->dtype,
		.count = chunk->span.bytes / dtype_size(recipe->dtype),
		.input_count = chunk->group_size,
		/* With no slots nothing is fetched, so every pass runs within this call. */
		.carry = task->slots ? chunk->slots[task->slots - 1] : lane->pool.scratch,
		.resume = chunk->folded > 0,
		.divisor = recipe->divisor,
	};

	if (!recipe->inputs) {
		pass = copy_pass(chunk);
		return run_last_pass(lane, chunk, &pass);
	}
	for (unsigned i = 0; i < chunk->group_size; i++) {
		char *slot = chunk->group[i].slot;

		pass.inputs[i] = slot ? slot : memory_of(chunk, chunk->group[i].request, false);
		if (!pass.inputs[i])
			return false;
	}
	chunk->folded += chunk->group_size;
	if (chunk->folded < recipe->inputs) {
		kvi_sum_run(lane->config.kernels, &pass);
		return true;
	}
	pass.base = recipe->adds ? value : NULL;
	pass.outputs[pass.output_count++] = value;
	pass.streaming = !task->moves && task->part.bytes >= STREAMING_BYTES;
	return run_last_pass(lane, chunk, &pass);
}

/* Each chunk starts at another worker, so that none is always the last to be served. */
static bool deliver(struct lane *lane, struct chunk *chunk)
{
	struct task *task = chunk->task;
	const struct tensor *tensor = &task->stripe->tensor;
	char *source = task->from_copy ? chunk->slots[0] : tensor_at(tensor, chunk->span.offset);
	const struct region *region = task->from_copy ? &lane->pool.region : tensor->block.region;
	unsigned first = chunk->span.offset / task->chunk_bytes % lane->membership.workers;

	for (int wrapped = 0; task->moves && wrapped < 2; wrapped++)
		for_each_request(request, task)
			if ((request->peer->rank < first) == wrapped &&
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
		chunk->delivering = chunk->folded == task->recipe.inputs;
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
	kvi_slab_give(&lane->chunks, chunk);
	kvi_task_chunk_done(lane, task, bytes);
}

void kvi_chunk_start(struct lane *lane, struct task *task, struct span span, char *const *slots)
{
	struct chunk *chunk = kvi_slab_take(&lane->chunks);

	if (!chunk) {
		kvi_lane_exhausted(lane);
		return;
	}
	chunk->task = task;
	chunk->span = span;
	chunk->cursor = task->requests.next;
	chunk->folded = chunk->transfers = 0;
	chunk->delivering = false;
	for (unsigned i = 0; i < task->slots; i++)
		chunk->slots[i] = slots[i];
	if (fetch_group(lane, chunk))
		advance(lane, chunk);
	else
		chunk->transfers++;
}

void kvi_chunk_transfer_done(struct lane *lane, struct transfer *transfer)
{
	struct chunk *chunk = transfer->owner;

	kvi_slab_give(&lane->transfers, transfer);
	chunk->transfers--;
	advance(lane, chunk);
}
