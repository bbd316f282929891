#include "store/object_snapshot.h"

/* A batch keeps the lane for under a millisecond, and few of its zones from being compacted. */
enum { BATCH_NAMES = 1024 };
#define BATCH_BYTES (16 * MiB)

void kvi_object_snapshot_init(struct object_snapshot *snapshot, struct object_store *store)
{
	*snapshot = (struct object_snapshot){.store = store};
	list_init(&snapshot->batch);
	list_init(&snapshot->kept);
	list_init(&snapshot->striped);
}

void kvi_object_snapshot_begin(struct object_snapshot *snapshot)
{
	kvi_object_snapshot_end(snapshot);
	snapshot->last_version = snapshot->store->last_version;
	snapshot->unreached = snapshot->store->catalog.count;
}

static void add_item(struct object_snapshot *snapshot, struct list *list, const char *name,
		     struct blob *blob)
{
	size_t bytes = strlen(name) + 1;
	struct snapshot_item *item = malloc(sizeof(*item) + bytes);

	snapshot->lacked_memory |= !item;
	if (!item)
		return;
	item->blob = blob;
	memcpy(item->name, name, bytes);
	blob->holders++;
	list_append(list, &item->node);
}

static void free_item(struct object_snapshot *snapshot, struct snapshot_item *item)
{
	kvi_blob_let_go(snapshot->store, item->blob);
	free(item);
}

static void pin_batch(struct object_snapshot *snapshot)
{
	list_for_each(struct snapshot_item, item, &snapshot->batch, node)
		space_pin(&item->blob->block);
}

static void end_batch(struct object_snapshot *snapshot)
{
	list_drain(struct snapshot_item, item, &snapshot->batch, node) {
		space_unpin(&item->blob->block);
		if (blob_has_stripes(item->blob))
			list_append(&snapshot->striped, &item->node);
		else
			free_item(snapshot, item);
	}
}

void kvi_object_snapshot_end(struct object_snapshot *snapshot)
{
	end_batch(snapshot);
	list_drain(struct snapshot_item, item, &snapshot->kept, node)
		free_item(snapshot, item);
	list_drain(struct snapshot_item, item, &snapshot->striped, node)
		free_item(snapshot, item);
	kvi_object_snapshot_init(snapshot, snapshot->store);
}

void kvi_object_snapshot_keep(struct object_snapshot *snapshot, const char *name, struct blob *blob)
{
	if (blob->version > snapshot->last_version || strcmp(name, snapshot->cursor) <= 0)
		return;
	snapshot->unreached--;
	add_item(snapshot, &snapshot->kept, name, blob);
}

/* Each returns the bytes that it has added to the batch. */
static uint64_t take_kept(struct object_snapshot *snapshot)
{
	struct list *node = list_shift(&snapshot->kept);

	list_append(&snapshot->batch, node);
	return container_of(node, struct snapshot_item, node)->blob->bytes;
}

static uint64_t take_next_name(struct object_snapshot *snapshot)
{
	const struct catalog_entry *entry =
		kvi_catalog_next(&snapshot->store->catalog, "", snapshot->cursor);

	memcpy(snapshot->cursor, entry->name, strlen(entry->name) + 1);
	if (entry->newest->version > snapshot->last_version)
		return 0;
	snapshot->unreached--;
	add_item(snapshot, &snapshot->batch, entry->name, entry->newest);
	return entry->newest->bytes;
}

static bool has_more(const struct object_snapshot *snapshot)
{
	return snapshot->unreached || !list_empty(&snapshot->kept);
}

/* Those that were kept go first, since only the snapshot needs their memory. */
bool kvi_object_snapshot_next(struct object_snapshot *snapshot)
{
	uint64_t bytes = 0;

	end_batch(snapshot);
	if (!has_more(snapshot))
		return false;
	for (unsigned i = 0; i < BATCH_NAMES && bytes < BATCH_BYTES && has_more(snapshot); i++)
		bytes += list_empty(&snapshot->kept) ? take_next_name(snapshot)
						     : take_kept(snapshot);
	pin_batch(snapshot);
	return true;
}

void kvi_object_snapshot_take_stripe(struct object_snapshot *snapshot, uint64_t stripes_id)
{
	struct blob *blob = kvi_object_find_stripe(snapshot->store, stripes_id);

	end_batch(snapshot);
	if (blob && !blob->missing)
		add_item(snapshot, &snapshot->batch, "", blob);
	pin_batch(snapshot);
}
