/*
 * A table as shards of a checkpoint: its rows, its candidates and its deletions. Each is all that
 * there are, or the changes, with the base's shard beside it. Rows that have expired but aren't yet
 * swept count as deletions. Nothing is copied: a cursor picks the entries for each plane anew.
 */
#include "store/snapshot.h"
#include "store/table.h"
#include "wire/stripes.h"

/* A shard's label is its stripe, then whether it has changes, and then what it holds. */
enum { LABELS_PER_STRIPE = 8, LABEL_OF_CHANGES = 4 };
/*
 * Each block of rows is saved in the order of their hashes. So a server that restores only some of
 * them finds those in long runs, and needn't read the others.
 */
enum { BLOCK_UNITS = 1 << 16, HASH_CLASSES = 256 };

struct table_cursor {
	uint64_t block, next_block; /* their first units */
	size_t count, done;
	uint16_t order[BLOCK_UNITS];

	/* Deletions go on with those that are kept. */
	const struct list *node;
	size_t next_deletion;
};

struct entry {
	uint64_t id, step, unit;
};

static const struct rows *rows_in(const struct shard *shard)
{
	return &((const struct table *)shard->source)->rows;
}

/* NULL unless the shard has only the changes. */
static const struct table_base *base_of(const struct shard *shard)
{
	return shard->first & LABEL_OF_CHANGES ? &((const struct table *)shard->source)->base
					       : NULL;
}

static const struct row_index *index_of(const struct shard *shard)
{
	const struct rows *rows = rows_in(shard);

	return shard->scope.holds == HOLDS_CANDIDATES ? &rows->candidates : &rows->index;
}

static uint64_t units_to_search(const struct shard *shard)
{
	return shard->scope.holds == HOLDS_DELETIONS && !shard->spec->expire_after
		       ? 0
		       : index_of(shard)->count;
}

/* The shard has the deletions of later steps than this. */
static uint64_t deletions_since(const struct shard *shard)
{
	return base_of(shard) ? base_of(shard)->step : rows_in(shard)->deletions.horizon;
}

static bool has_unit(const struct shard *shard, const struct row_header *header)
{
	const struct rows *rows = rows_in(shard);
	const struct table_base *base = base_of(shard);

	if (rows_has_expired(rows, header->stamp))
		return shard->scope.holds == HOLDS_DELETIONS &&
		       rows_expiry_of(rows, header->stamp) > deletions_since(shard);
	return shard->scope.holds != HOLDS_DELETIONS &&
	       (!base || kvi_table_base_lacks(base, header->id, rows_step_of(rows, header->stamp)));
}

static bool has_deletion(const struct shard *shard, const struct deletion_block *block, size_t at)
{
	return deletion_step(block, at) > deletions_since(shard) &&
	       (!base_of(shard) || block->first + at >= base_of(shard)->deletions);
}

static uint64_t count_entries(const struct shard *shard)
{
	const struct row_index *index = index_of(shard);
	uint64_t count = 0, units = units_to_search(shard);

	for (uint64_t unit = 0; unit < units; unit++)
		count += has_unit(shard, index_header(index, unit));
	if (shard->scope.holds != HOLDS_DELETIONS)
		return count;
	list_for_each(struct deletion_block, block, &rows_in(shard)->deletions.blocks, node)
		for (size_t at = 0; at < block->count; at++)
			count += has_deletion(shard, block, at);
	return count;
}

/* By multiplication: a division for each row would show. */
static size_t class_of(const struct shard *shard, uint64_t scale, uint64_t id)
{
	return ((row_hash(id) - shard->scope.hashes.offset) * scale >> 32) % HASH_CLASSES;
}

/* A counting sort of the next block's units that the shard has. */
static void enter_block(const struct shard *shard, struct table_cursor *cursor)
{
	const struct row_index *index = index_of(shard);
	size_t units = min_u64(index->count - cursor->next_block, BLOCK_UNITS);
	uint64_t scale = HASH_CLASSES * ROW_HASHES / shard->scope.hashes.bytes;
	uint32_t starts[HASH_CLASSES + 1] = {0};

	cursor->block = cursor->next_block;
	cursor->next_block += units;
	for (size_t i = 0; i < units; i++) {
		const struct row_header *header = index_header(index, cursor->block + i);

		if (has_unit(shard, header))
			starts[class_of(shard, scale, header->id) + 1]++;
	}
	for (size_t each = 0; each < HASH_CLASSES; each++)
		starts[each + 1] += starts[each];
	cursor->count = starts[HASH_CLASSES];
	cursor->done = 0;
	for (size_t i = 0; cursor->count && i < units; i++) {
		const struct row_header *header = index_header(index, cursor->block + i);

		if (has_unit(shard, header))
			cursor->order[starts[class_of(shard, scale, header->id)]++] = (uint16_t)i;
	}
}

static struct entry next_deletion(const struct shard *shard, struct table_cursor *cursor)
{
	if (!cursor->node)
		cursor->node = rows_in(shard)->deletions.blocks.next;
	for (;; cursor->node = cursor->node->next, cursor->next_deletion = 0) {
		const struct deletion_block *block =
			container_of(cursor->node, struct deletion_block, node);

		while (cursor->next_deletion < block->count) {
			size_t at = cursor->next_deletion++;

			if (has_deletion(shard, block, at))
				return (struct entry){block->ids[at], deletion_step(block, at), 0};
		}
	}
}

/* There must be one more. */
static struct entry next_entry(const struct shard *shard, struct table_cursor *cursor)
{
	const struct rows *rows = rows_in(shard);

	while (cursor->done == cursor->count && cursor->next_block < units_to_search(shard))
		enter_block(shard, cursor);
	if (cursor->done == cursor->count)
		return next_deletion(shard, cursor);

	uint64_t unit = cursor->block + cursor->order[cursor->done++];
	const struct row_header *header = index_header(index_of(shard), unit);

	return (struct entry){header->id,
			      shard->scope.holds == HOLDS_DELETIONS
				      ? rows_expiry_of(rows, header->stamp)
				      : rows_step_of(rows, header->stamp),
			      unit};
}

static void read_entries(const struct shard *shard, enum plane plane, size_t units, void *context,
			 void *to)
{
	enum { AHEAD = 16 };
	const struct rows *rows = rows_in(shard);
	size_t bytes = plane_unit_bytes(shard->spec, plane);
	struct table_cursor *cursor = context;

	for (size_t i = 0; i < units; i++) {
		const struct entry entry = next_entry(shard, cursor);

		if (plane < PLANE_IDS && cursor->done + AHEAD < cursor->count)
			kvi_rows_prefetch(rows, plane,
					  (uint32_t)cursor->block +
						  cursor->order[cursor->done + AHEAD]);
		memcpy((char *)to + i * bytes,
		       plane == PLANE_IDS      ? (const void *)&entry.id
		       : plane == PLANE_STEPS  ? (const void *)&entry.step
		       : plane == PLANE_COUNTS ? column_at(&rows->pushes, entry.unit)
					       : column_at(&rows->planes.data[plane], entry.unit),
		       bytes);
	}
}

/* All but its units. */
static struct shard describe(const struct table *table, enum holding holds, bool of_changes)
{
	const struct rows *rows = &table->rows;
	const struct store *store = &rows->planes.store;
	struct shard shard = kvi_snapshot_take(&rows->planes,
					       store->span.offset * LABELS_PER_STRIPE +
						       (of_changes ? LABEL_OF_CHANGES : 0) + holds,
					       0);

	if (holds != HOLDS_ROWS)
		shard.planes = holds == HOLDS_CANDIDATES ? 1U << PLANE_COUNTS : 0;
	shard.planes |= 1U << PLANE_IDS | 1U << PLANE_STEPS;
	shard.read = read_entries;
	shard.cursor_bytes = sizeof(struct table_cursor);
	shard.source = table;
	shard.scope = (struct scope){holds, store->hashes, false};
	shard.history =
		(struct history){rows->step, rows->deletions.horizon, store->spec.expire_after, 0};
	return shard;
}

size_t kvi_table_snapshot(const struct store *store, bool only_changes, struct shard *shards)
{
	const struct table *table = table_of(store);
	const struct table_base *base = &table->base;
	bool has_base = only_changes && kvi_table_base_is_usable(base, &table->rows);
	size_t count = 0;

	for (enum holding holds = 0; holds < HOLDING_COUNT; holds++) {
		bool of_changes = has_base && !(holds == HOLDS_CANDIDATES && base->lost_candidates);

		shards[count] = describe(table, holds, of_changes);
		shards[count].units = count_entries(&shards[count]);
		/* Even a table with no rows has a shard. */
		count += shards[count].units || holds == HOLDS_ROWS;
		if (!of_changes || !base->units[holds])
			continue;
		shards[count] = describe(table, holds, false);
		shards[count].units = base->units[holds];
		shards[count++].scope.in_base = true;
	}
	return count;
}

void kvi_table_rebase(struct store *store)
{
	struct table *table = table_of(store);
	uint64_t units[HOLDING_COUNT];

	for (enum holding holds = 0; holds < HOLDING_COUNT; holds++) {
		const struct shard shard = describe(table, holds, false);

		units[holds] = count_entries(&shard);
	}
	kvi_table_base_set(&table->base, &table->rows, units);
}
