#include "worker/device.h"

/* A pull that is repeated may find another version in what was copied. */
static void take_mark(struct piece *piece, uint64_t bytes)
{
	const struct op *op = piece->owner;

	if (!op->tries)
		kvi_copy_allow(kvi_stage_find_copy(op->stage, TO_DEVICE, piece->dst.start,
						   piece->sizes.dst),
			       bytes);
}

/* False if no piece has that buffer as its own. */
static bool add_piece_copies(struct op *op, enum direction direction, const char *device)
{
	struct stage *stage = op->stage;

	op_for_each_piece(piece, op) {
		struct piece_buffer *buffer = direction == TO_HOST ? &piece->src : &piece->dst;
		uint64_t bytes = direction == TO_HOST ? piece->sizes.src : piece->sizes.dst;

		if (!stage_holds(stage, buffer->start))
			continue;
		buffer->region = stage->block.region;
		if (!bytes)
			continue;

		struct copy *copy =
			kvi_stage_add_copy(stage, direction, buffer->start,
					   device + (buffer->start - stage->block.start), bytes);

		copy->owner = piece;
		if (direction == TO_DEVICE && bytes > COPY_PART_BYTES)
			piece->pacing.take_mark = take_mark;
	}
	return stage->job.counts[direction];
}

static void add_copies(struct op *op, enum direction direction, const char *device)
{
	if (device && !add_piece_copies(op, direction, device))
		kvi_stage_add_copy(op->stage, direction, op->stage->block.start, device,
				   op->args.bytes);
}

/* The result takes the source's place in the stage. */
static int open_stage(struct op_pool *pool, struct op *op, const void *src, const void *dst)
{
	struct stager *stager = pool->buffers->stager;
	const struct kvl_op *args = &op->args;
	struct stage_plan plan = {.copies = {args->key->stripe_count, args->key->stripe_count}};

	op->state = OP_AWAITS_STAGING;
	lock_release(stager->lock);

	int status = src ? kvi_stage_plan_add(stager, &plan, src, args->bytes) : 0;

	if (dst && dst != src && !status)
		status = kvi_stage_plan_add(stager, &plan, dst, args->bytes);
	kvi_lock(stager->lock);
	plan.bytes = args->bytes;
	if (!status)
		status = kvi_stage_open(stager, &plan, args->stream, args->priority, &op->stage);
	op->state = OP_NEW;
	return status;
}

int kvi_op_plan_on_device(struct op_pool *pool, struct op *op)
{
	struct kvl_op *args = &op->args;
	const void *src = args->on_device & KVL_SRC_ON_DEVICE && args->bytes ? args->src : NULL;
	void *dst = args->on_device & KVL_DST_ON_DEVICE && args->bytes ? args->dst : NULL;
	int status = kvi_check_on_device(args, args->bytes && args->src && args->src == args->dst);

	if (!status && (src || dst))
		status = open_stage(pool, op, src, dst);
	if (status)
		return kvi_fail(status, "%s of key \"%s\": %s", kvi_op_name(args->kind),
				args->key->spec.name, kvl_error());
	if (src)
		args->src = op->stage->block.start;
	if (dst)
		args->dst = op->stage->block.start;
	op->awaits_source = src;
	status = op->layout->plan(pool, op);
	if (!status) {
		add_copies(op, TO_HOST, src);
		add_copies(op, TO_DEVICE, dst);
	}
	return status;
}

bool kvi_op_load(struct op *op)
{
	struct stage *stage = op->stage;
	bool is_piped = stage->job.copies[TO_HOST]->owner;

	kvi_stage_allow(stage, TO_HOST);
	if (!(is_piped ? kvi_stage_has_begun(stage) : kvi_stage_is_loaded(stage)))
		return false;
	op->awaits_source = false;
	kvi_op_mark_source(op);
	if (op->layout->load)
		op->layout->load(op);
	return true;
}

void kvi_op_mark_source(const struct op *op)
{
	stage_for_each_copy(copy, op->stage, TO_HOST)
		if (copy->owner)
			kvi_piece_mark_source(copy->owner, copy->bytes - copy->done);
}

bool kvi_op_unload(struct op *op)
{
	if (op->tries)
		stage_for_each_copy(copy, op->stage, TO_DEVICE)
			kvi_copy_rewind(copy);
	kvi_stage_allow(op->stage, TO_DEVICE);
	return !op->stage->job.is_idle;
}
