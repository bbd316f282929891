/* Ops on a key as a whole: its updater, its step count, and which rows it has. */
#include "worker/layout.h"

/* A scan's cursor is a stripe times SCAN_PLACES, and a place that the stripe gave. */
static int check(const struct kvl_op *args, bool whole)
{
	(void)whole;
	if (op_is_scan(args->kind) && !args->bytes)
		return kvi_fail(-EINVAL, "dst needs room for a cursor, a count and one id or more");
	if (args->offset / SCAN_PLACES >= args->key->stripe_count)
		return kvi_fail(-EINVAL, "the cursor is none that a scan gave, or is its end");
	return 0;
}

static bool asks_for_numbers(uint32_t kind)
{
	return kind == OP_COUNT_ROWS || kind == OP_GET_TABLE_STEP;
}

/* Every stripe gets a copy of the source, if there is one. */
static int plan_for_all(struct op_pool *pool, struct op *op)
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

/* The stripe of a scan's cursor, or else the first. */
static int plan_for_one(struct op_pool *pool, struct op *op)
{
	const struct span range = {op->args.offset % SCAN_PLACES, op->args.bytes};
	struct piece *piece =
		op_add_piece(pool, op, op->args.offset / SCAN_PLACES, range, range.bytes);

	if (!piece)
		return kvi_fail_memory("an op");
	piece->dst.start = op->args.dst;
	return 0;
}

static int plan(struct op_pool *pool, struct op *op)
{
	uint32_t kind = op->args.kind;

	op->needs_finish = op_is_scan(kind) || asks_for_numbers(kind);
	return op_writes(kind) || asks_for_numbers(kind) ? plan_for_all(pool, op)
							 : plan_for_one(pool, op);
}

/* Makes a cursor of the place at the start of the page. */
static void finish_scan(struct op *op)
{
	uint64_t page[2], stripe = op->args.offset / SCAN_PLACES;

	memcpy(page, op->args.dst, sizeof(page));
	if (page[0] >= SCAN_PLACES || page[1] > op->args.bytes)
		outcome_record(&op->outcome, -EPROTO, "a server gave a scan an impossible page");
	stripe += !page[0];
	page[0] =
		stripe < op->args.key->stripe_count ? stripe * SCAN_PLACES + page[0] : KVL_SCAN_END;
	memcpy(op->args.dst, page, sizeof(page[0]));
}

/* A step has been taken when every stripe has taken it. */
static void finish_number(struct op *op)
{
	uint64_t sum = 0, least = UINT64_MAX;

	op_for_each_piece(piece, op) {
		sum += piece->reply.number;
		least = min_u64(least, piece->reply.number);
	}
	memcpy(op->args.dst, op->args.kind == OP_COUNT_ROWS ? &sum : &least, sizeof(sum));
}

static void finish(struct op *op)
{
	if (op_is_scan(op->args.kind))
		finish_scan(op);
	else if (asks_for_numbers(op->args.kind))
		finish_number(op);
}

const struct layout kvi_whole_key_layout = {.check = check, .plan = plan, .finish = finish};
