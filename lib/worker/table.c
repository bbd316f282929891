/*
 * Ops on rows of a table. The ids are sorted by stripe, into staging that links can reach. So are
 * the rows, unless the lanes can map the caller's array.
 */
#include "worker/layout.h"

/* For each stripe. Fewer go inline, in one step. */
#define MIN_IN_PLACE_BYTES (16 * KiB)

/* How much of an op's `bytes` each id stands for. */
static size_t row_size(const struct kvl_op *args)
{
	return args->kind == OP_DELETE_ROWS ? sizeof(uint64_t)
					    : op_row_bytes(&args->key->spec, args->flags);
}

static int check_places(const struct kvl_op *args, uint64_t rows)
{
	if (args->kind != KVL_OP_PUSH || args->on_device)
		return kvi_fail(-EINVAL, "it has places, which only a push from host memory takes");
	if (args->src_rows > MAX_OP_ROWS)
		return kvi_fail(-EINVAL, "src_rows is %" PRIu64 ", but may be at most %d",
				args->src_rows, MAX_OP_ROWS);
	for (uint64_t row = 0; row < rows; row++)
		if (args->places[row] >= args->src_rows)
			return kvi_fail(-EINVAL,
					"places[%" PRIu64 "] is %u, but src has %" PRIu64 " rows",
					row, args->places[row], args->src_rows);
	return 0;
}

static int check_rows(const struct kvl_op *args, bool whole)
{
	uint64_t row_bytes = row_size(args);
	uint64_t rows = args->bytes / row_bytes;

	if (whole || args->kind == KVL_OP_BROADCAST || args->kind == KVL_OP_SET_ONCE)
		return kvi_fail(-EINVAL, "a table has no whole value; push, pull or set its rows");
	if (args->bytes % row_bytes || rows > MAX_OP_ROWS)
		return kvi_fail(-EINVAL,
				"%" PRIu64 " bytes are not 0 to %d whole rows of %" PRIu64 " bytes",
				args->bytes, MAX_OP_ROWS, row_bytes);
	if (args->ids && args->offset)
		return kvi_fail(-EINVAL, "it has both ids and an offset");
	if (rows && args->offset + (rows - 1) < args->offset)
		return kvi_fail(-EINVAL, "%" PRIu64 " ids from %" PRIu64 " on run past the last id",
				rows, args->offset);
	if (rows && !args->src && op_adds_rows(args->kind))
		return kvi_fail(-EINVAL, "src is NULL, which needs an empty list of ids");
	return args->places ? check_places(args, rows) : 0;
}

static uint64_t id_at(const struct kvl_op *args, size_t row)
{
	return args->ids ? args->ids[row] : args->offset + row;
}

/* In the caller's array. */
static uint32_t place_at(const struct kvl_op *args, size_t row)
{
	return args->places ? args->places[row] : (uint32_t)row;
}

/* The guess is right where the lanes weigh the same. */
static uint8_t stripe_of_row(const struct kvl_key *key, uint64_t id)
{
	uint64_t hash = row_hash(id);

	return (uint8_t)key_find_stripe(key, hash, hash * key->stripe_count / ROW_HASHES);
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

		((uint64_t *)piece->src.start)[place] = id_at(args, row);
		if (args->src && !op->awaits_source)
			memcpy(piece->src.start + piece->range.bytes * sizeof(uint64_t) +
				       place * row_bytes,
			       (const char *)args->src + place_at(args, row) * row_bytes,
			       row_bytes);
	}
}

/* For a source that gather_rows had to leave out. */
static void load_rows(const struct op *op)
{
	size_t row_bytes = row_size(&op->args);
	char *next[MAX_STRIPES];

	op_for_each_piece(piece, op)
		next[piece->stripe - op->args.key->stripes] =
			piece->src.start + piece->range.bytes * sizeof(uint64_t);
	for (size_t row = 0; row * row_bytes < op->args.bytes; row++) {
		char **place = &next[op->row_map->stripes[row]];

		memcpy(*place, (const char *)op->args.src + row * row_bytes, row_bytes);
		*place += row_bytes;
	}
}

static struct row_map *new_row_map(struct op_pool *pool, unsigned stripes, size_t rows)
{
	size_t size = sizeof(struct row_map) + stripes * sizeof(char *) + rows;
	struct row_map *map = kvi_buffer_cache_take(&pool->row_maps, size);

	if (map) {
		map->size = size;
		map->stripes = (uint8_t *)&map->results[stripes];
	}
	return map;
}

/* Fills in the row map's stripes, and each stripe's count. */
static void assign_rows(const struct op *op, size_t rows, size_t *counts)
{
	const struct kvl_op args = op->args;
	uint8_t *stripes = op->row_map->stripes;

	_Static_assert(MAX_STRIPES <= UINT8_MAX + 1, "a stripe's index is a byte");
	if (args.key->stripe_count == 1) {
		memset(stripes, 0, counts[0] = rows);
		return;
	}
	for (size_t row = 0; row < rows; row++)
		counts[stripes[row] = stripe_of_row(args.key, id_at(&args, row))]++;
}

static int add_pieces(struct op_pool *pool, struct op *op, const size_t *counts,
		      struct piece **pieces)
{
	for (unsigned i = op->args.key->stripe_count; i--;) {
		if (!counts[i] && (op->args.bytes || i) && !op_writes(op->args.kind))
			continue;
		pieces[i] = op_add_piece(pool, op, i, (struct span){0, counts[i]}, counts[i]);
		if (!pieces[i])
			return kvi_fail_memory("an op");
	}
	return 0;
}

/* A piece's staging is its ids and then its rows; the result takes the rows' place. */
static void divide_staging(const struct op *op, struct piece *const *pieces, size_t rows)
{
	for (unsigned i = 0; op_has_result(op->args.kind) && i < op->args.key->stripe_count; i++) {
		if (pieces[i]) {
			pieces[i]->dst = pieces[i]->src;
			pieces[i]->dst.start += pieces[i]->range.bytes * sizeof(uint64_t);
			op->row_map->results[i] = pieces[i]->dst.start;
		}
	}
	gather_rows(op, pieces, rows);
}

/* Whether every lane of the key can map it. */
static bool is_mapped(const struct kvl_key *key, struct piece_buffer buffer)
{
	for (unsigned i = 0; i < key->stripe_count; i++) {
		struct link *link = key->stripes[i].route->link;
		struct remote_buffer remote;

		if (!link || !link->maps ||
		    !kvi_link_expose(link, buffer.region, buffer.start, true, &remote))
			return false;
	}
	return true;
}

/* The caller's one array of rows, if the lanes can work there; else none. */
static struct piece_buffer rows_in_place(const struct op *op)
{
	const struct kvl_op *args = &op->args;
	const struct piece_buffer rows = {
		args->dst ? args->dst : (char *)args->src,
		buffer_region(args->dst ? op->dst_buffer : op->src_buffer),
	};

	if (args->kind > KVL_OP_SET || args->on_device || (args->src && args->src != rows.start) ||
	    args->bytes < MIN_IN_PLACE_BYTES * args->key->stripe_count ||
	    (uintptr_t)rows.start % dtype_size(args->key->spec.dtype) ||
	    !is_mapped(args->key, rows))
		return (struct piece_buffer){0};
	return rows;
}

/* With one piece there is nothing to sort. */
static void list_places(const struct op *op, uint64_t **ids, uint32_t **places, size_t rows)
{
	const struct kvl_op args = op->args;
	const uint8_t *stripes = op->row_map->stripes;

	if (!op->pieces->next && args.ids) {
		uint64_t *all_ids = (uint64_t *)op->pieces->src.start;
		uint32_t *all_places = (uint32_t *)(all_ids + rows);

		memcpy(all_ids, args.ids, rows * sizeof(*all_ids));
		for (size_t row = 0; row < rows; row++)
			all_places[row] = place_at(&args, row);
		return;
	}
	for (size_t row = 0; row < rows; row++) {
		*ids[stripes[row]]++ = id_at(&args, row);
		*places[stripes[row]]++ = place_at(&args, row);
	}
}

/* A piece's staging is its ids, and then their places in the caller's array. */
static void point_at_rows(const struct op *op, struct piece_buffer array, size_t rows)
{
	const struct kvl_op *args = &op->args;
	uint64_t *ids[MAX_STRIPES] = {0};
	uint32_t *places[MAX_STRIPES] = {0};

	op_for_each_piece(piece, op) {
		size_t stripe = (size_t)(piece->stripe - args->key->stripes);
		uint64_t bytes = piece->range.bytes * row_size(args);

		piece->dst = array;
		ids[stripe] = (uint64_t *)piece->src.start;
		places[stripe] = (uint32_t *)(ids[stripe] + piece->range.bytes);
		count_rows_in_place(&piece->route->counters, args->src ? bytes : 0,
				    args->dst ? bytes : 0);
	}
	list_places(op, ids, places, rows);
}

static int plan_rows(struct op_pool *pool, struct op *op)
{
	const struct kvl_op *args = &op->args;
	const struct piece_buffer in_place = rows_in_place(op);
	size_t rows = args->bytes / row_size(args);
	size_t counts[MAX_STRIPES] = {0};
	struct piece *pieces[MAX_STRIPES] = {0};

	op->flags |= REQUEST_ROWS | (in_place.start ? REQUEST_IN_PLACE : 0);
	if (args->src || (op_adds_rows(args->kind) && !op_is_push(args->kind)))
		op->flags |= REQUEST_VALUES;
	op->row_map = new_row_map(pool, args->key->stripe_count, rows);
	if (!op->row_map)
		return kvi_fail_memory("an op");
	assign_rows(op, rows, counts);

	int status = add_pieces(pool, op, counts, pieces);

	if (!status)
		status = kvi_op_stage(pool, op, true);
	if (!status && in_place.start)
		point_at_rows(op, in_place, rows);
	else if (!status)
		divide_staging(op, pieces, rows);
	return status;
}

static void scatter_rows(struct op *op)
{
	size_t row_bytes = row_size(&op->args);

	if (!op_has_result(op->args.kind) || op->flags & REQUEST_IN_PLACE)
		return;
	for (size_t row = 0; row * row_bytes < op->args.bytes; row++) {
		char **next = &op->row_map->results[op->row_map->stripes[row]];

		memcpy((char *)op->args.dst + row * row_bytes, *next, row_bytes);
		*next += row_bytes;
	}
}

const struct layout kvi_table_layout = {
	.check = check_rows,
	.plan = plan_rows,
	.load = load_rows,
	.finish = scatter_rows,
	.is_buffered = true,
};
