/*
 * Cuts an op into a piece for each stripe. Lanes use the caller's own buffers where they can. Rows,
 * which must be sorted by stripe, and compressed values are staged in memory that links can reach.
 */
#include "base/updater.h"
#include "worker/state.h"

static const struct region *region_of(const struct buffer *buffer)
{
	return buffer ? buffer->block.region : NULL;
}

static struct piece *add_piece(struct worker *worker, struct op *op, unsigned stripe,
			       uint64_t amount)
{
	struct kvl_key *key = op->args.key;
	struct piece *piece = slab_take(&worker->pieces);

	if (!piece)
		return NULL;
	memset(piece, 0, offsetof(struct piece, transfer));
	piece->op = op;
	piece->stripe = &key->stripes[stripe];
	piece->sizes = request_sizes(&key->spec, op->args.kind, op_flags(op), amount);
	list_init(&piece->backlog_node);
	list_append(&op->pieces, &piece->op_node);
	return piece;
}

/*
 * A stripe gets even an empty piece of a write, since it must count it: as a round, which lets
 * every stripe see that members disagree; as a ticket; as a step of an updater, which any worker
 * may have set; towards staleness; or as the first value.
 */
static bool goes_everywhere(const struct op *op)
{
	return op_writes(op->args.kind);
}

static bool is_compressed(const struct op *op)
{
	return op->args.key->spec.compression != KVL_COMPRESS_NONE && op_is_push(op->args.kind) &&
	       op->args.src;
}

/* Gives each piece `held` bytes of staging, or only `src` bytes, as its source. */
static int stage(struct worker *worker, struct op *op, bool with_result)
{
	size_t total = CACHE_LINE;

	list_for_each(struct piece, piece, &op->pieces, op_node)
		total += round_up(with_result ? piece->sizes.held : piece->sizes.src, CACHE_LINE);

	int status = kvi_arena_alloc(&worker->staging, total, &op->staging);
	char *next = op->staging.start;

	if (status)
		return status;
	list_for_each(struct piece, piece, &op->pieces, op_node) {
		piece->src = next;
		piece->src_region = op->staging.region;
		next += round_up(with_result ? piece->sizes.held : piece->sizes.src, CACHE_LINE);
	}
	return 0;
}

static bool make_residuals(struct kvl_key *key)
{
	bool has_rounds = key->spec.mode == KVL_MODE_SYNC;

	if (!key->residual)
		key->residual = calloc(key->spec.count, sizeof(float));
	if (!key->next_residual && has_rounds)
		key->next_residual = malloc(key->spec.count * sizeof(float));
	return key->residual && (key->next_residual || !has_rounds);
}

static int plan_value(struct worker *worker, struct op *op)
{
	const struct kvl_op *args = &op->args;
	struct kvl_key *key = args->key;
	const struct span range = op_range(args);
	bool everywhere = key->stripe_count == 1 || goes_everywhere(op);
	size_t first = everywhere ? 0 : range.offset / key->stripe_bytes;
	size_t end = everywhere ? key->stripe_count
				: div_up(range.offset + range.bytes, key->stripe_bytes);

	for (size_t i = first; i < end; i++) {
		struct span part = span_clip(range, key->stripes[i].span);
		struct piece *piece = add_piece(worker, op, i, part.bytes);
		size_t skipped = part.bytes ? op_buffer_bytes(args, part.offset - range.offset) : 0;

		if (!piece)
			return kvi_fail_memory("an op");
		piece->part = part;
		piece->src = args->src ? (char *)args->src + skipped : NULL;
		piece->dst = args->dst ? (char *)args->dst + skipped : NULL;
		piece->src_region = region_of(op->src_buffer);
		piece->dst_region = region_of(op->dst_buffer);
	}
	if (!is_compressed(op))
		return 0;
	if (key->spec.compression == KVL_COMPRESS_2BIT && !make_residuals(key))
		return kvi_fail_memory("the residual of a compressed key");
	return stage(worker, op, false);
}

void kvi_op_compress(const struct op *op)
{
	const struct kvl_key *key = op->args.key;
	float *next_residual = key->next_residual ? key->next_residual : key->residual;

	if (!is_compressed(op))
		return;
	list_for_each(struct piece, piece, &op->pieces, op_node) {
		size_t first = piece->part.offset / sizeof(float);
		size_t count = piece->part.bytes / sizeof(float);

		if (!count)
			continue;

		const char *values =
			(const char *)op->args.src + (piece->part.offset - op->args.offset);

		if (key->spec.compression == KVL_COMPRESS_BF16)
			kvi_sum_convert(key->worker->kernels, piece->src, KVL_BF16, values, KVL_F32,
					count);
		else
			kvi_sum_pack_2bit(key->worker->kernels, (uint8_t *)piece->src, values,
					  key->residual + first, next_residual + first,
					  key->spec.threshold, count);
	}
}

static void keep_residual(const struct op *op)
{
	struct kvl_key *key = op->args.key;
	float *before = key->residual;

	if (op->args.bytes < spec_bytes(&key->spec)) {
		memcpy((char *)before + op->args.offset,
		       (char *)key->next_residual + op->args.offset, op->args.bytes);
		return;
	}
	key->residual = key->next_residual;
	key->next_residual = before;
}

static size_t row_size(const struct kvl_op *args)
{
	return op_buffer_bytes(args, spec_bytes(&args->key->spec));
}

static uint64_t id_at(const struct kvl_op *args, size_t row)
{
	return args->ids ? args->ids[row] : args->offset + row;
}

static void gather_rows(const struct op *op, struct piece *const *pieces, size_t rows)
{
	const struct kvl_op *args = &op->args;
	size_t row_bytes = row_size(args);
	size_t filled[MAX_STRIPES];

	memset(filled, 0, args->key->stripe_count * sizeof(filled[0]));
	for (size_t row = 0; row < rows; row++) {
		const struct piece *piece = pieces[op->row_map->stripes[row]];
		size_t place = filled[op->row_map->stripes[row]]++;

		((uint64_t *)piece->src)[place] = id_at(args, row);
		if (args->src)
			memcpy(piece->src + piece->rows * sizeof(uint64_t) + place * row_bytes,
			       (const char *)args->src + row * row_bytes, row_bytes);
	}
}

static struct row_map *new_row_map(struct worker *worker, unsigned stripes, size_t rows)
{
	size_t size = sizeof(struct row_map) + stripes * sizeof(char *) + rows;
	struct row_map *map = kvi_buffer_cache_take(&worker->row_maps, size);

	if (map) {
		map->size = size;
		map->stripes = (uint8_t *)&map->results[stripes];
	}
	return map;
}

static bool returns_rows(const struct op *op)
{
	return op->row_map && (op_is_pull(op->args.kind) || op->args.kind == KVL_OP_PUSHPULL);
}

/* A piece's staging is its ids and then its rows; the result takes the rows' place. */
static int plan_rows(struct worker *worker, struct op *op)
{
	const struct kvl_op *args = &op->args;
	unsigned stripes = args->key->stripe_count;
	size_t rows = args->bytes / row_size(args);
	size_t counts[MAX_STRIPES] = {0};
	struct piece *pieces[MAX_STRIPES] = {0};

	_Static_assert(MAX_STRIPES <= UINT8_MAX + 1, "a stripe's index is a byte");
	op->row_map = new_row_map(worker, stripes, rows);
	if (!op->row_map)
		return kvi_fail_memory("an op");
	for (size_t row = 0; row < rows; row++)
		counts[op->row_map->stripes[row] =
			       (uint8_t)stripe_of_row(id_at(args, row), stripes)]++;
	for (unsigned i = 0; i < stripes; i++) {
		if (!counts[i] && (rows || i) && !goes_everywhere(op))
			continue;
		pieces[i] = add_piece(worker, op, i, counts[i]);
		if (!pieces[i])
			return kvi_fail_memory("an op");
		pieces[i]->rows = counts[i];
	}

	int status = stage(worker, op, true);

	for (unsigned i = 0; !status && returns_rows(op) && i < stripes; i++) {
		if (pieces[i]) {
			op->row_map->results[i] = pieces[i]->dst =
				pieces[i]->src + counts[i] * sizeof(uint64_t);
			pieces[i]->dst_region = op->staging.region;
		}
	}
	if (!status)
		gather_rows(op, pieces, rows);
	return status;
}

static void scatter_rows(const struct op *op)
{
	size_t row_bytes = row_size(&op->args);

	for (size_t row = 0; row * row_bytes < op->args.bytes; row++) {
		char **next = &op->row_map->results[op->row_map->stripes[row]];

		memcpy((char *)op->args.dst + row * row_bytes, *next, row_bytes);
		*next += row_bytes;
	}
}

void kvi_op_keep_results(const struct op *op)
{
	if (returns_rows(op))
		scatter_rows(op);
	else if (op->args.key->next_residual && is_compressed(op))
		keep_residual(op);
}

/* An op on the key as a whole. Every stripe gets a copy of its source. */
static int plan_order(struct worker *worker, struct op *op)
{
	for (unsigned i = 0; i < op->args.key->stripe_count; i++)
		if (!add_piece(worker, op, i, 0))
			return kvi_fail_memory("an op");
	if (!op->args.src)
		return 0;

	int status = stage(worker, op, false);

	if (status)
		return status;
	list_for_each(struct piece, piece, &op->pieces, op_node)
		memcpy(piece->src, op->args.src, piece->sizes.src);
	op->args.src = NULL;
	return 0;
}

/* One stripe answers: the one in the high half of the offset. */
static int plan_question(struct worker *worker, struct op *op)
{
	struct piece *piece = add_piece(worker, op, op->args.offset >> 32, op->args.bytes);

	if (!piece)
		return kvi_fail_memory("an op");
	piece->part = (struct span){(uint32_t)op->args.offset, op->args.bytes};
	piece->dst = op->args.dst;
	return 0;
}

int kvi_op_plan(struct worker *worker, struct op *op)
{
	const struct kvl_key *key = op->args.key;

	if (!op_has_extent(op->args.kind) && !key->is_for_messages)
		return goes_everywhere(op) ? plan_order(worker, op) : plan_question(worker, op);
	return spec_is_table(&key->spec) ? plan_rows(worker, op) : plan_value(worker, op);
}
