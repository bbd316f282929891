/* Between a table and a checkpoint. */
#include "base/error.h"
#include "store/snapshot.h"
#include "store/table.h"
#include "wire/stripes.h"

#define RESTORE_BATCH_BYTES (4 * MiB)

static void read_units(const struct shard *shard, enum plane plane, uint64_t first, uint64_t units,
		       void *to)
{
	const struct rows *rows = shard->owner;
	size_t bytes = plane_unit_bytes(shard->spec, plane);

	for (uint64_t i = 0; i < units; i++)
		memcpy((char *)to + i * bytes,
		       plane == PLANE_IDS ? (const char *)&index_header(&rows->index, first + i)->id
					  : plane_at(&rows->planes, plane, first + i),
		       bytes);
}

struct shard kvi_table_snapshot(const struct store *store)
{
	const struct rows *rows = &table_of(store)->rows;
	struct shard shard =
		kvi_snapshot_take(&rows->planes, store->span.offset, rows->index.count);

	shard.planes |= 1U << PLANE_IDS;
	shard.read = read_units;
	shard.owner = rows;
	return shard;
}

/* Rows are read in batches, since most of a saved shard's may belong to other stripes. */
struct loader {
	struct table *table;
	const struct checkpoint *checkpoint;
	const struct saved_key *saved;
	uint64_t *ids;
	uint32_t *units; /* where each row goes, or NO_ROW */
	char *rows;
};

static int load_batch(const struct loader *loader, const struct saved_shard *shard, uint64_t first,
		      size_t count)
{
	struct rows *rows = &loader->table->rows;
	struct planes *planes = &rows->planes;
	const struct span hashes = planes->store.hashes;
	bool any = false;
	int status = kvi_checkpoint_read(loader->checkpoint, loader->saved, shard, PLANE_IDS, first,
					 count, loader->ids);

	if (!status &&
	    kvi_rows_make_room(rows, count + loader->table->credit.promised, "more rows"))
		status = kvi_fail(-ENOMEM, "key \"%s\": %s", planes->store.spec.name, kvl_error());
	for (size_t i = 0; !status && i < count; i++) {
		bool ours = row_hash(loader->ids[i]) - hashes.offset < hashes.bytes;

		loader->units[i] = ours ? kvi_index_find(&rows->index, loader->ids[i]) : NO_ROW;
		if (ours && loader->units[i] == NO_ROW)
			loader->units[i] = kvi_index_add(&rows->index, loader->ids[i],
							 (uint32_t)max_u64(rows->step, 1));
		kvi_index_balance(&rows->index);
		any |= ours;
	}
	for (enum plane plane = 0; any && !status && plane < PLANE_IDS; plane++) {
		size_t bytes = plane_bytes(planes, plane, 1);
		bool is_saved = snapshot_has(planes, shard, plane);

		if (is_saved)
			status = kvi_checkpoint_read(loader->checkpoint, loader->saved, shard,
						     plane, first, count, loader->rows);
		for (size_t i = 0; !status && i < count; i++) {
			uint32_t unit = loader->units[i];

			if (unit != NO_ROW && is_saved)
				memcpy(plane_at(planes, plane, unit), loader->rows + i * bytes,
				       bytes);
			else if (unit != NO_ROW && plane == PLANE_MASTER)
				kvi_planes_refresh_master(planes, (struct span){unit, 1});
		}
	}
	return status;
}

int kvi_table_restore(struct store *store, const struct checkpoint *checkpoint,
		      const struct saved_key *saved, const struct custom_updater *custom)
{
	/* An i64 row is twice as wide as its states. */
	size_t widest = 2 * max_u64(plane_unit_bytes(&store->spec, PLANE_STATE0), sizeof(uint64_t));
	size_t batch = RESTORE_BATCH_BYTES / widest;
	const struct loader loader = {
		.table = table_of(store),
		.checkpoint = checkpoint,
		.saved = saved,
		.ids = calloc(batch, sizeof(uint64_t)),
		.units = calloc(batch, sizeof(uint32_t)),
		.rows = malloc(RESTORE_BATCH_BYTES),
	};

	struct rows *rows = &loader.table->rows;

	/* A reader may have seen steps that are now undone. */
	kvi_rows_clear(rows);
	rows->deletions.horizon = max_u64(rows->deletions.horizon, saved->step);
	rows->step = saved->step;
	loader.table->swept_at = 0;
	while (kvi_rows_trim(rows, loader.table->credit.promised))
		continue;

	int status = loader.ids && loader.units && loader.rows
			     ? kvi_snapshot_adopt_updater(planes_of(store), saved, custom)
			     : kvi_fail_memory("reading a table");

	for (size_t i = 0; i < saved->shard_count; i++) {
		const struct saved_shard *shard = &saved->shards[i];

		for (uint64_t first = 0; !status && first < shard->units; first += batch)
			status = load_batch(&loader, shard, first,
					    min_u64(batch, shard->units - first));
	}
	free(loader.ids);
	free(loader.units);
	free(loader.rows);
	return status;
}
