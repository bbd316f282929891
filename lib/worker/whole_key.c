/* SPDX-License-Identifier: Apache-2.0 */
/* Ops on a key as a whole: its updater, its step count, and which rows it has. */
#include "worker/layout.h"

static int check(const struct kvl_op *args, bool whole)
{
	(void)whole;
	if ((args->kind == OP_SCAN_ROWS || args->kind == OP_CLEAR_ROWS) &&
	    args->key->layout != &kvi_table_layout)
		return kvi_fail(-EINVAL, "it is no table: declare it with KVL_KEY_TABLE");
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
	piece->dst.start = op->args.dst;
	return 0;
}

static int plan(struct op_pool *pool, struct op *op)
{
	return op_writes(op->args.kind) ? plan_write(pool, op) : plan_read(pool, op);
}

const struct layout kvi_whole_key_layout = {.check = check, .plan = plan};
