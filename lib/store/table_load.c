/* Loads a saved table into a server's stripes of it, however it was cut when it was saved. */
#include "base/array.h"
#include "checkpoint/entries.h"
#include "checkpoint/key.h"
#include "store/snapshot.h"
#include "store/table.h"
#include "store/update.h"
#include "wire/stripes.h"

enum { ELSEWHERE = MAX_STRIPES };

struct deletion {
	uint64_t id, step;
};

struct loader {
	const struct restoration *key;
	uint64_t counts[MAX_STRIPES + 1][HOLDING_COUNT]; /* of the entries so far */

	/* For each entry of a batch. */
	uint16_t stripes[MAX_ENTRIES];
	uint32_t units[MAX_ENTRIES];
	enum plane plane; /* that is being read */

	struct deletion *deletions;
	size_t deletion_count, deletion_capacity;
};

static struct table *table_at(const struct loader *loader, size_t stripe)
{
	return table_of(loader->key->stores[stripe]);
}

/* The first of the stripes whose hashes end after this one, or their number. */
static size_t first_reaching(const struct restoration *key, uint64_t hash)
{
	size_t low = 0, high = key->count;

	while (low < high) {
		size_t middle = (low + high) / 2;
		const struct span hashes = key->stores[middle]->hashes;

		if (hashes.offset + hashes.bytes <= hash)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static size_t stripe_within(const struct restoration *key, struct span hashes)
{
	size_t at = first_reaching(key, hashes.offset);

	return at < key->count && key->stores[at]->hashes.offset < hashes.offset + hashes.bytes
		       ? at
		       : ELSEWHERE;
}

static size_t stripe_of(const struct loader *loader, uint64_t id)
{
	return stripe_within(loader->key, (struct span){row_hash(id), 1});
}

static bool wants(void *context, struct span hashes)
{
	return stripe_within(((const struct loader *)context)->key, hashes) != ELSEWHERE;
}

static const struct spec *spec_of(const struct loader *loader)
{
	return &loader->key->stores[0]->spec;
}

/* The table may now be declared with a shorter life than it was saved with. */
static bool has_expired(const struct loader *loader, uint64_t step)
{
	uint32_t life = spec_of(loader)->expire_after;

	return life && step + life <= loader->key->saved->history.step;
}

/* Always with the steps, so that measuring finds a bad one while nothing has changed. */
static int walk_all(struct loader *loader, int (*visit)(void *, const struct entries *))
{
	int status = 0;

	for (enum holding holds = 0; holds < HOLDING_COUNT && !status; holds++) {
		const struct walk walk = {holds, true, wants, visit, loader};

		if (holds != HOLDS_CANDIDATES || spec_of(loader)->admit_after)
			status = kvi_entries_walk(loader->key->reader, loader->key->saved, &walk);
	}
	return status;
}

/* What an entry becomes, or HOLDING_COUNT for nothing. */
static enum holding fate_of(const struct loader *loader, const struct entries *entries, size_t at)
{
	enum holding holds = entries->shard->scope.holds;

	if (holds == HOLDS_DELETIONS || !has_expired(loader, entries->steps[at]))
		return holds;
	return holds == HOLDS_ROWS ? HOLDS_DELETIONS : HOLDING_COUNT;
}

static int count_entries(void *context, const struct entries *entries)
{
	struct loader *loader = context;

	for (size_t i = 0; i < entries->count; i++) {
		enum holding fate = fate_of(loader, entries, i);

		loader->stripes[i] = (uint16_t)stripe_of(loader, entries->ids[i]);
		if (fate != HOLDING_COUNT)
			loader->counts[loader->stripes[i]][fate]++;
	}
	return 0;
}

/* Workers keep their credit through a restore. */
static struct rows_room room_for(const struct loader *loader, size_t stripe)
{
	const uint64_t *counts = loader->counts[stripe];
	uint64_t promised = table_at(loader, stripe)->credit.promised;

	return (struct rows_room){counts[HOLDS_ROWS] + promised,
				  spec_of(loader)->admit_after ? counts[HOLDS_CANDIDATES] + promised
							       : 0};
}

static int about_key(int status, const struct loader *loader)
{
	return status ? kvi_fail(status, "key \"%s\": %s", spec_of(loader)->name, kvl_error()) : 0;
}

int kvi_table_measure(const struct restoration *key, int64_t *growth)
{
	struct loader *loader = calloc(1, sizeof(*loader));

	if (!loader)
		return kvi_fail_memory("reading a table");
	loader->key = key;

	int status = walk_all(loader, count_entries);

	for (size_t i = 0; i < key->count && !status; i++) {
		const struct rows *rows = &table_at(loader, i)->rows;
		unsigned planes = kvi_snapshot_planes(&rows->planes, key);
		const struct rows_room room = room_for(loader, i);

		status = about_key(kvi_rows_check_room(room), loader);
		*growth += (int64_t)(kvi_rows_bytes_for(rows, planes, room) +
				     deletions_bytes_for(loader->counts[i][HOLDS_DELETIONS]) -
				     kvi_rows_bytes(rows));
	}
	free(loader);
	return status;
}

void kvi_table_vacate(struct store *store)
{
	struct table *table = table_of(store);
	struct rows *rows = &table->rows;

	/* A reader's copy may have what is now undone, under any step that there has been. */
	if (rows->step || rows->index.count || rows->deletions.total || rows->deletions.horizon)
		rows->undone = max_u64(rows->undone, rows->step + 1);
	kvi_rows_vacate(rows);
	kvi_update_reset(&rows->planes);
	kvi_table_base_forget(&table->base);
	table->sweep = (struct sweep){0};
	table->swept_at = 0;
}

static int make_room(struct loader *loader)
{
	int status = 0;

	for (size_t i = 0; i < loader->key->count && !status; i++)
		status = kvi_rows_reserve(&table_at(loader, i)->rows, room_for(loader, i), NULL);
	return about_key(status, loader);
}

static int note_deletion(struct loader *loader, uint64_t id, uint64_t step)
{
	if (!array_reserve(loader->deletions, loader->deletion_capacity,
			   loader->deletion_count + 1))
		return kvi_fail_memory("the deletions from a table");
	loader->deletions[loader->deletion_count++] = (struct deletion){id, step};
	return 0;
}

/* Leaves in the batch only what goes into an index here. */
static int sift(struct loader *loader, struct entries *entries)
{
	/* Readers have seen a row that expires only now, so it goes as one that is deleted now. */
	uint64_t next_step = loader->key->saved->history.step + 1;
	enum holding holds = entries->shard->scope.holds;
	size_t kept = 0;
	int status = 0;

	for (size_t i = 0; i < entries->count && !status; i++) {
		enum holding fate = fate_of(loader, entries, i);

		if (loader->stripes[i] == ELSEWHERE || fate == HOLDING_COUNT)
			continue;
		if (fate == HOLDS_DELETIONS) {
			status = note_deletion(loader, entries->ids[i],
					       holds == fate ? entries->steps[i] : next_step);
			continue;
		}
		entries->picks[kept] = (struct pick){entries->picks[i].place, kept};
		entries->ids[kept] = entries->ids[i];
		entries->steps[kept] = entries->steps[i];
		loader->stripes[kept++] = loader->stripes[i];
	}
	entries->count = kept;
	return status;
}

/* Some entries of one stripe. */
static void index_run(struct loader *loader, const struct entries *entries, size_t first,
		      size_t end)
{
	struct rows *rows = &table_at(loader, loader->stripes[first])->rows;
	struct row_index *index = holds_rows(entries->shard) ? &rows->index : &rows->candidates;

	kvi_index_find_batch(index, entries->ids + first, end - first, loader->units + first);
	for (size_t i = first; i < end; i++) {
		uint64_t age = min_u64(rows->step + 1 - entries->steps[i], MAX_AGE);

		/* The batch's look-up only fills the cache, as an id might come twice in it. */
		loader->units[i] = kvi_index_find(index, entries->ids[i]);
		if (loader->units[i] == NO_ROW)
			loader->units[i] = kvi_rows_add_unit(rows, index, entries->ids[i],
							     rows_next_stamp(rows) - (uint32_t)age);
	}
	kvi_index_balance(index);
}

static void *destination(void *context, uint64_t entry)
{
	const struct loader *loader = context;
	const struct rows *rows = &table_at(loader, loader->stripes[entry])->rows;

	return column_at(loader->plane == PLANE_COUNTS ? &rows->pushes
						       : &rows->planes.data[loader->plane],
			 loader->units[entry]);
}

static int read_planes(struct loader *loader, const struct entries *entries)
{
	const struct saved_shard *shard = entries->shard;
	const struct picks picks = {shard, entries->picks, entries->count, 0, destination, loader};
	unsigned planes =
		holds_rows(shard) ? table_at(loader, 0)->rows.planes.set : 1U << PLANE_COUNTS;
	int status = 0;

	for (loader->plane = 0; loader->plane < PLANE_COUNT && !status; loader->plane++)
		if (has_plane(planes, loader->plane))
			status = kvi_reader_gather(loader->key->reader, loader->key->saved,
						   loader->plane, &picks);
	if (status || !has_plane(planes & ~shard->planes, PLANE_MASTER))
		return status;
	for (size_t i = 0; i < entries->count; i++)
		kvi_planes_refresh_master(&table_at(loader, loader->stripes[i])->rows.planes,
					  (struct span){loader->units[i], 1});
	return 0;
}

static int load_entries(void *context, const struct entries *batch)
{
	struct loader *loader = context;
	struct entries entries = *batch;

	count_entries(loader, &entries);

	int status = sift(loader, &entries);

	if (!status)
		status = make_room(loader);
	if (status)
		return status;
	for (size_t first = 0, end; first < entries.count; first = end) {
		end = first + 1;
		while (end < min_u64(entries.count, first + INDEX_BATCH) &&
		       loader->stripes[end] == loader->stripes[first])
			end++;
		index_run(loader, &entries, first, end);
	}
	return read_planes(loader, &entries);
}

static int compare_steps(const void *left, const void *right)
{
	const struct deletion *a = left, *b = right;

	return (a->step > b->step) - (a->step < b->step);
}

/* Oldest first, since those that come first are forgotten first. None is forgotten yet. */
static void keep_deletions(const struct loader *loader)
{
	if (!loader->deletions)
		return;
	qsort(loader->deletions, loader->deletion_count, sizeof(*loader->deletions), compare_steps);
	for (size_t i = 0; i < loader->deletion_count; i++) {
		const struct deletion *deletion = &loader->deletions[i];
		struct rows *rows = &table_at(loader, stripe_of(loader, deletion->id))->rows;

		kvi_deletions_add(&rows->deletions, deletion->id, deletion->step, INT64_MAX);
	}
}

int kvi_table_restore(const struct restoration *key)
{
	struct loader *loader = calloc(1, sizeof(*loader));
	int status = 0;

	if (!loader)
		return kvi_fail_memory("reading a table");
	loader->key = key;
	for (size_t i = 0; i < key->count && !status; i++) {
		struct rows *rows = &table_at(loader, i)->rows;

		rows->step = key->saved->history.step;
		rows->deletions.horizon = key->saved->history.horizon;
		status = kvi_snapshot_adopt_updater(&rows->planes, key);
	}
	if (!status)
		status = make_room(loader);
	if (!status)
		status = walk_all(loader, load_entries);
	if (!status)
		keep_deletions(loader);
	free(loader->deletions);
	free(loader);
	return status;
}
