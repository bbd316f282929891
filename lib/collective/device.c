#include "collective/device.h"

#include "collective/plan.h"
#include "collective/reducer.h"

_Static_assert(MAX_EAGER_BYTES <= COPY_PART_BYTES, "what rides in a call is in its first part");

/* One of an op's two buffers, as equal blocks that flows take separately. */
struct blocks {
	const char *start; /* NULL if the op has no such buffer on the device */
	unsigned count;
};

static struct blocks blocks_of(const struct group_op *op, uint64_t on_device,
			       enum direction direction)
{
	const kvl_group *group = op->group;
	uint32_t kind = op->call.kind;
	bool is_source = kind == KVL_OP_GROUP_SEND ||
			 (kind == KVL_OP_GROUP_BROADCAST && op->call.root == group->rank);
	bool has_both = !group_op_is_message(op) && kind != KVL_OP_GROUP_BROADCAST;
	bool is_src = direction == TO_HOST && kind != KVL_OP_GROUP_BROADCAST;

	if (!op->call.bytes || !(on_device & (is_src ? KVL_SRC_ON_DEVICE : KVL_DST_ON_DEVICE)) ||
	    (!has_both && is_source != (direction == TO_HOST)))
		return (struct blocks){0};
	if (direction == TO_HOST)
		return (struct blocks){op->src, kind == KVL_OP_REDUCE_SCATTER ? group->size : 1};
	return (struct blocks){op->dst, kind == KVL_OP_ALLGATHER ? group->size : 1};
}

/* Its copies follow the slices of its plan, so it gets them when it has that. */
static bool is_sliced(const struct group_op *op)
{
	return op->call.kind == KVL_OP_ALLREDUCE && op->call.bytes > COPY_PART_BYTES;
}

static int open_stage(struct group_op *op, const struct kvl_op *args, const struct stage_plan *plan)
{
	return kvi_stage_open(op->group->collectives->stager, plan, args->stream, 0, &op->stage);
}

static void add_blocks(struct group_op *op, enum direction direction, char *host,
		       struct blocks blocks)
{
	uint64_t bytes = op->call.bytes;

	op->on_device[direction] = blocks.start;
	for (unsigned i = 0; !is_sliced(op) && i < blocks.count; i++)
		kvi_stage_add_copy(op->stage, direction, host + i * bytes, blocks.start + i * bytes,
				   bytes);
	if (blocks.start && direction == TO_HOST)
		op->src = host;
	if (blocks.start && (direction == TO_DEVICE || op->call.kind == KVL_OP_GROUP_BROADCAST))
		op->dst = host;
}

static int stage_blocks(struct group_op *op, const struct kvl_op *args)
{
	struct stager *stager = op->group->collectives->stager;
	const struct blocks in = blocks_of(op, args->on_device, TO_HOST);
	const struct blocks out = blocks_of(op, args->on_device, TO_DEVICE);
	unsigned slices = is_sliced(op) ? op->group->size : 1;
	struct stage_plan plan = {.copies = {in.count * slices, out.count * slices}};
	int status = 0;

	lock_release(stager->lock);
	if (in.start)
		status = kvi_stage_plan_add(stager, &plan, in.start, in.count * op->call.bytes);

	/* An all-reduce works in place. That of a lone member is only a copy, which would not. */
	bool shares = op->call.kind == KVL_OP_ALLREDUCE && op->group->size > 1 && out.start;
	uint64_t out_offset = plan.bytes = shares ? 0 : plan.bytes;

	if (out.start && !status)
		status = kvi_stage_plan_add(stager, &plan, out.start, out.count * op->call.bytes);
	kvi_lock(stager->lock);
	if (status || !plan.has_device || (status = open_stage(op, args, &plan)))
		return status;
	add_blocks(op, TO_HOST, op->stage->block.start, in);
	add_blocks(op, TO_DEVICE, op->stage->block.start + out_offset, out);
	return 0;
}

static int stage_exchanges(struct group_op *op, const struct kvl_op *args)
{
	struct stager *stager = op->group->collectives->stager;
	struct exchange *end = op->exchanges + op->group->size;
	bool sends = args->on_device & KVL_SRC_ON_DEVICE;
	bool receives = args->on_device & KVL_DST_ON_DEVICE;
	struct stage_plan plan = {.copies = {op->group->size, op->group->size}};
	int status = 0;

	lock_release(stager->lock);
	for (const struct exchange *at = op->exchanges; !status && at < end; at++) {
		if (sends && at->send.bytes)
			status = kvi_stage_plan_add(stager, &plan, at->send.data, at->send.bytes);
		if (receives && at->receive.bytes && !status)
			status = kvi_stage_plan_add(stager, &plan, at->receive.data,
						    at->receive.bytes);
	}
	kvi_lock(stager->lock);
	if (status || !plan.has_device || (status = open_stage(op, args, &plan)))
		return status;

	char *next = op->stage->block.start;

	for (struct exchange *at = op->exchanges; at < end; at++) {
		if (sends && at->send.bytes) {
			kvi_stage_add_copy(op->stage, TO_HOST, next, at->send.data, at->send.bytes);
			at->send.data = next;
			next += stage_room(at->send.bytes);
		}
		if (receives && at->receive.bytes) {
			kvi_stage_add_copy(op->stage, TO_DEVICE, next, at->receive.data,
					   at->receive.bytes);
			at->receive.data = next;
			next += stage_room(at->receive.bytes);
		}
	}
	return 0;
}

static bool is_in_place(const struct group_op *op)
{
	unsigned rank = op->group->rank;
	uint64_t own = rank * op->call.bytes;

	switch (op->call.kind) {
	case KVL_OP_ALLREDUCE:
		return op->call.bytes && op->src == op->dst;
	case KVL_OP_REDUCE_SCATTER:
		return op->call.bytes && op->src + own == op->dst;
	case KVL_OP_ALLGATHER:
		return op->call.bytes && op->src == op->dst + own;
	case KVL_OP_ALLTOALL:
		return op->exchanges[rank].send.bytes &&
		       op->exchanges[rank].send.data == op->exchanges[rank].receive.data;
	default:
		return false;
	}
}

int kvi_group_op_stage(struct group_op *op, const struct kvl_op *args)
{
	int status = kvi_check_on_device(args, is_in_place(op));

	if (status)
		return status;
	return op->exchanges ? stage_exchanges(op, args) : stage_blocks(op, args);
}

static void add_slices(struct group_op *op, enum direction direction, const char *host)
{
	for (unsigned i = 0; op->on_device[direction] && i < op->plan->slices; i++) {
		struct span slice = slice_of(op->call.bytes, op->plan->slices, i);

		if (slice.bytes)
			kvi_stage_add_copy(op->stage, direction, (char *)host + slice.offset,
					   op->on_device[direction] + slice.offset, slice.bytes);
	}
}

/* A flow that matches no copy has a small buffer, which comes or goes whole. */
void kvi_group_op_pipe(struct group_op *op)
{
	struct op_plan *plan = op->plan;
	struct reducer *reducer = &plan->reducer;
	struct stage *stage = op->stage;

	if (is_sliced(op)) {
		add_slices(op, TO_HOST, op->src);
		add_slices(op, TO_DEVICE, op->dst);
		kvi_stage_allow(stage, TO_HOST);
	}
	for (struct outflow *flow = plan->outflows; flow; flow = flow->next) {
		struct copy *source =
			kvi_stage_find_copy(stage, TO_HOST, flow->source, flow->bytes);

		flow->to_device = kvi_stage_find_copy(stage, TO_DEVICE, flow->target, flow->bytes);
		if (!source || !flow->ready) /* it passes a result on, from the source's place */
			continue;
		flow->ready = outflow_whole_chunks(flow, source->done);
		flow->next_fed = source->owner;
		source->owner = flow;
	}
	for (struct inflow *flow = plan->inflows; flow < plan->inflows + plan->size; flow++)
		flow->to_device = kvi_stage_find_copy(stage, TO_DEVICE, flow->target, flow->bytes);
	reducer->from_device = kvi_stage_find_copy(stage, TO_HOST, reducer->own, reducer->bytes);
	reducer->to_device = kvi_stage_find_copy(stage, TO_DEVICE, reducer->target, reducer->bytes);
}

int kvi_group_op_feed(struct group_op *op)
{
	stage_for_each_copy(copy, op->stage, TO_HOST)
		kvi_flows_feed(copy->owner, copy->done);
	if (!op->plan)
		return 0;
	op->unfinished++; /* so that the reducer's end doesn't free it */

	int status = kvi_reducer_resume(op);

	if (!status)
		group_op_advance(op);
	return status;
}
