/* Ops on a key as a whole: its updater, its step count, and which rows it has. */
#include "worker/layout.h"

/* A cursor is a stripe in its high half, and a place among that stripe's rows in its low half. */
static int check(const struct kvl_op *args, bool whole)
{
	(void)whole;
	if ((args->kind == OP_SCAN_ROWS || args->kind == OP_CLEAR_ROWS) &&
	    args->key->layout != &kvi_table_layout)
		return kvi_fail(-EINVAL, "it is no table: declare it with KVL_KEY_TABLE");
	if (args->kind == OP_SCAN_ROWS && !args->bytes)
		return kvi_fail(-EINVAL, "dst needs room for a cursor, a count and one id or more");
	if (args->offset >> 32 >= args->key->stripe_count)
		return kvi_fail(-EINVAL, "the cursor is none that a scan gave, or is its end");
	return 0;
}

/* Every stripe gets a copy of the source. */
static int plan_write(struct op_pool *pool, struct op *op)
{
	for (unsigned i = op->args.key->stripe_count; i--;)
		if (!op_add_piece(pool, op, i, (struct span){0}, 0))
			return kvi_fail_memory("an op");
	if (!op->args.src)
		return 0;

	int status = kvi_op_stage(pool, op, false);

	if (status)
		return status;
	op_for_each_piece(piece, op)
		memcpy(piece->src.start, op->args.src, piece->sizes.src);
	op->args.src = NULL;
	return 0;
}

/* One stripe answers: the one in the high half of the offset. */
static int plan_read(struct op_pool *pool, struct op *op)
{
	const struct span range = {(uint32_t)op->args.offset, op->args.bytes};
	struct piece *piece = op_add_piece(pool, op, op->args.offset >> 32, range, range.bytes);

	if (!piece)
		return kvi_fail_memory("an op");
	op->needs_finish = op->args.kind == OP_SCAN_ROWS;
	piece->dst.start = (char *)op->args.dst + op->needs_finish * sizeof(uint64_t);
	return 0;
}

static int plan(struct op_pool *pool, struct op *op)
{
	return op_writes(op->args.kind) ? plan_write(pool, op) : plan_read(pool, op);
}

/* A scan gets its next cursor, before the count and the ids that the lane gave. */
static void finish(struct op *op)
{
	uint64_t cursor = op->args.offset, next_stripe = (cursor >> 32) + 1, count;

	if (op->args.kind != OP_SCAN_ROWS)
		return;
	memcpy(&count, (char *)op->args.dst + sizeof(cursor), sizeof(count));
	if (count > op->args.bytes)
		outcome_record(&op->outcome, -EPROTO, "a server gave a scan too many ids");
	else if (count == op->args.bytes)
		cursor += count;
	else
		cursor =
			next_stripe < op->args.key->stripe_count ? next_stripe << 32 : KVL_SCAN_END;
	memcpy(op->args.dst, &cursor, sizeof(cursor));
}

const struct layout kvi_whole_key_layout = {.check = check, .plan = plan, .finish = finish};
