/* The store of a table's rows on one lane. All of its ops are buffered. */
#include "base/error.h"
#include "store/rows.h"
#include "store/snapshot.h"
#include "wire/stripes.h"

#define RESTORE_BATCH_BYTES (4 * MiB)

static struct table *table_of(const struct store *store)
{
	return container_of(store, struct table, planes.store);
}

static int table_init(struct store *store)
{
	kvi_rows_init(table_of(store));
	return kvi_update_init(planes_of(store));
}

static void table_free(struct store *store)
{
	kvi_rows_clear(table_of(store));
}

static int table_check(const struct store *store, struct store_request *request)
{
	const struct request_record *record = request->record;

	if (record->kind == OP_SCAN_ROWS) {
		if (record->bytes > MAX_SCAN_ROWS)
			return kvi_fail(-EPROTO, "it asks for too many ids");
	} else if (is_rangeless(record)) {
		return kvi_update_check_rangeless(store, request);
	} else if (!(record->flags & REQUEST_ROWS)) {
		return kvi_fail(-EPROTO, "it mistakes a table for a value");
	} else if (record->offset || record->bytes > MAX_OP_ROWS) {
		return kvi_fail(-EPROTO, "its range is not within the value");
	} else if (record->bytes && !op_is_pull(record->kind) &&
		   !(record->flags & REQUEST_VALUES)) {
		return kvi_fail(-EPROTO, "it has no value");
	}
	request->sizes = request_sizes(&store->spec, record->kind, record->flags, record->bytes);
	request->contributes = record->flags & REQUEST_VALUES;
	request->buffered = true;
	return 0;
}

/* The rows follow the ids, which is also where the result goes. */
static struct row_list rows_of(const struct store_request *request)
{
	return (struct row_list){(const uint64_t *)request->input, request->result,
				 request->record->bytes};
}

static int table_reserve(struct store *store, const struct store_request *first, uint32_t inputs)
{
	size_t rows = 0;

	if (!inputs || !(first->record->flags & REQUEST_ROWS))
		return 0;
	for (const struct store_request *request = first; request; request = request->next)
		rows += request->record->bytes;
	if (op_is_push(first->record->kind))
		return kvi_rows_begin_push(table_of(store), rows) ? 0 : -ENOMEM;
	return kvi_rows_reserve(table_of(store), rows) ? 0 : -ENOMEM;
}

static void push(struct table *table, const struct store_request *first, uint32_t inputs)
{
	struct planes *planes = &table->planes;
	bool is_mean = planes->store.spec.reduce == KVL_REDUCE_MEAN && inputs > 1;
	struct update update;

	for (const struct store_request *request = first; request; request = request->next)
		kvi_rows_gather(table, rows_of(request));
	kvi_rows_apply(table, kvi_update_step(planes, ++planes->step, &update),
		       is_mean ? inputs : 0);
}

/* The master copy of a row that was never written is its initial value. */
static void pull_state(const struct table *table, enum plane plane, struct row_list list)
{
	const struct store *store = &table->planes.store;
	size_t bytes = plane_bytes(&table->planes, plane, 1);

	for (size_t at = 0; at < list.count; at++) {
		uint64_t unit = kvi_rows_find(table, list.ids[at]);
		char *to = list.rows + at * bytes, *initial = store->context->carry;

		if (unit != NO_ROW) {
			kvi_planes_read(&table->planes, plane, (struct span){unit, 1}, to);
		} else if (plane == PLANE_MASTER) {
			kvi_rows_pull(table, (struct row_list){&list.ids[at], initial, 1});
			kvi_sum_convert(store->context->kernels, to, KVL_F32, initial,
					store->spec.dtype, store->spec.count);
		} else {
			memset(to, 0, bytes);
		}
	}
	kvi_update_reveal_initial(&table->planes, plane, list.rows, list.count);
}

static int set_state(struct table *table, enum plane plane, struct row_list list)
{
	int status = kvi_update_check_has(&table->planes, plane);

	for (size_t at = 0; !status && at < list.count; at++)
		kvi_planes_write(&table->planes, plane,
				 (struct span){kvi_rows_touch(table, list.ids[at]), 1},
				 list.rows + plane_bytes(&table->planes, plane, at));
	return status;
}

static void scan(const struct table *table, const struct store_request *request)
{
	uint64_t *page = (uint64_t *)request->result;

	memset(page, 0, request->sizes.dst);
	page[0] = kvi_rows_scan(table, request->record->offset, page + 1, request->record->bytes);
}

static int table_apply(struct store *store, const struct store_request *first, uint32_t inputs)
{
	struct table *table = table_of(store);

	switch (first->record->kind) {
	case KVL_OP_PUSH:
	case KVL_OP_PUSHPULL:
	case KVL_OP_PULL:
		if (inputs)
			push(table, first, inputs);
		for (const struct store_request *request = first; request; request = request->next)
			if (request->record->kind != KVL_OP_PUSH)
				kvi_rows_pull(table, rows_of(request));
		return 0;
	case KVL_OP_SET:
		kvi_rows_set(table, rows_of(first));
		return 0;
	case OP_PULL_STATE:
		pull_state(table, plane_of_state(first->record), rows_of(first));
		return 0;
	case OP_SET_STATE:
		return set_state(table, plane_of_state(first->record), rows_of(first));
	case OP_SCAN_ROWS:
		scan(table, first);
		return 0;
	case OP_CLEAR_ROWS:
		kvi_rows_clear(table);
		return 0;
	default:
		return kvi_update_apply_setting(&table->planes, first);
	}
}

static struct shard table_snapshot(const struct store *store)
{
	return kvi_snapshot_take(planes_of(store), store->span.offset);
}

/* Rows are read in batches, since most of a saved shard's may belong to other stripes. */
struct loader {
	struct table *table;
	const struct checkpoint *checkpoint;
	const struct saved_key *saved;
	uint64_t *ids;
	uint64_t *units; /* where each row goes, or NO_ROW */
	char *rows;
};

static int load_batch(const struct loader *loader, const struct saved_shard *shard, uint64_t first,
		      size_t count)
{
	struct planes *planes = &loader->table->planes;
	const struct span hashes = planes->store.hashes;
	bool any = false;
	int status = kvi_checkpoint_read(loader->checkpoint, loader->saved, shard, PLANE_IDS, first,
					 count, loader->ids);

	if (!status && !kvi_rows_reserve(loader->table, count))
		status = kvi_fail(-ENOMEM, "key \"%s\": %s", planes->store.spec.name, kvl_error());
	for (size_t i = 0; !status && i < count; i++) {
		bool ours = row_hash(loader->ids[i]) - hashes.offset < hashes.bytes;

		loader->units[i] = ours ? kvi_rows_add(loader->table, loader->ids[i]) : NO_ROW;
		any |= ours;
	}
	for (enum plane plane = 0; any && !status && plane < PLANE_IDS; plane++) {
		size_t bytes = plane_bytes(planes, plane, 1);
		bool is_saved = snapshot_has(planes, shard, plane);

		if (is_saved)
			status = kvi_checkpoint_read(loader->checkpoint, loader->saved, shard,
						     plane, first, count, loader->rows);
		for (size_t i = 0; !status && i < count; i++) {
			uint64_t unit = loader->units[i];

			if (unit != NO_ROW && is_saved)
				memcpy(plane_at(planes, plane, unit), loader->rows + i * bytes,
				       bytes);
			else if (unit != NO_ROW && plane == PLANE_MASTER)
				kvi_planes_refresh_master(planes, (struct span){unit, 1});
		}
	}
	return status;
}

static int table_restore(struct store *store, const struct checkpoint *checkpoint,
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
		.units = calloc(batch, sizeof(uint64_t)),
		.rows = malloc(RESTORE_BATCH_BYTES),
	};

	kvi_rows_clear(loader.table);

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

const struct store_ops kvi_table_store = {
	.size = sizeof(struct table),
	.init = table_init,
	.free = table_free,
	.check = table_check,
	.reserve = table_reserve,
	.apply = table_apply,
	.snapshot = table_snapshot,
	.restore = table_restore,
};
