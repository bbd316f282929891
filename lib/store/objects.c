#include "store/objects.h"

#include "base/clock.h"
#include "base/error.h"

/* What malloc adds to an allocation, at the most. */
enum { MALLOC_OVERHEAD = 24, BLOB_OVERHEAD = sizeof(struct blob) + MALLOC_OVERHEAD };

static uint64_t name_overhead(const char *name)
{
	return sizeof(struct catalog_entry) + strlen(name) + MALLOC_OVERHEAD + sizeof(void *);
}

static void give_overhead(struct object_store *store, uint64_t bytes)
{
	store->overhead_bytes -= bytes;
	kvi_budget_give(store->space.budget, bytes);
}

void kvi_object_store_init(struct object_store *store, struct budget *budget)
{
	kvi_space_init(&store->space, budget);
	kvi_catalog_init(&store->catalog);
	kvi_catalog_init(&store->arrivals);
}

static void forget(struct blob *blob)
{
	free(blob);
}

void kvi_object_store_close(struct object_store *store)
{
	while (store->stripes.root)
		kvi_object_drop_stripe(store, store->stripes.root->key);
	kvi_catalog_destroy(&store->catalog, forget);
	kvi_catalog_destroy(&store->arrivals, forget);
	give_overhead(store, store->overhead_bytes);
	kvi_space_close(&store->space);
}

static struct blob *new_blob(struct object_store *store, uint64_t bytes)
{
	if (!kvi_budget_try(store->space.budget, BLOB_OVERHEAD))
		return NULL;

	struct blob *blob = malloc(sizeof(*blob));

	store->overhead_bytes += BLOB_OVERHEAD;
	if (!blob || !kvi_space_take(&store->space, &blob->block, bytes)) {
		give_overhead(store, BLOB_OVERHEAD);
		free(blob);
		return NULL;
	}
	blob->bytes = blob->object_bytes = blob->missing = bytes;
	blob->version = blob->by_id.key = 0;
	blob->holders = 1;
	store->held_bytes += bytes;
	return blob;
}

struct blob *kvi_blob_at_home(struct object_store *store, uint64_t bytes, uint64_t object_bytes)
{
	struct blob *blob = new_blob(store, bytes);

	if (blob && object_bytes > bytes) {
		blob->object_bytes = object_bytes;
		blob->by_id.key = ++store->last_id;
	}
	return blob;
}

struct blob *kvi_blob_away(struct object_store *store, uint64_t stripes_id, uint64_t bytes)
{
	struct blob *blob = new_blob(store, bytes);

	if (blob) {
		blob->by_id.key = stripes_id;
		kvi_tree_insert(&store->stripes, &blob->by_id);
	}
	return blob;
}

void kvi_blob_let_go(struct object_store *store, struct blob *blob)
{
	if (--blob->holders)
		return;
	if (blob_has_stripes(blob))
		store->orphaned(store, blob->by_id.key);
	store->held_bytes -= blob->bytes;
	kvi_space_give(&store->space, &blob->block);
	give_overhead(store, BLOB_OVERHEAD);
	free(blob);
}

struct blob *kvi_object_find_stripe(const struct object_store *store, uint64_t stripes_id)
{
	struct tree_node *node = tree_at_least(&store->stripes, stripes_id);

	return node && node->key == stripes_id ? container_of(node, struct blob, by_id) : NULL;
}

void kvi_object_drop_stripe(struct object_store *store, uint64_t stripes_id)
{
	struct blob *blob = kvi_object_find_stripe(store, stripes_id);

	if (!blob)
		return;
	kvi_tree_remove(&store->stripes, &blob->by_id);
	kvi_blob_let_go(store, blob);
}

/* The data has been moved by now, so its name may take from the server's margin. */
static struct catalog_entry *add_name(struct object_store *store, const char *name, uint64_t hash)
{
	uint64_t overhead = name_overhead(name);

	if (kvi_budget_overdraw(store->space.budget, overhead))
		return NULL;
	store->overhead_bytes += overhead;

	struct catalog_entry *entry = kvi_catalog_add(&store->catalog, name, hash);

	if (!entry) {
		give_overhead(store, overhead);
		kvi_error_set("out of memory for a name");
	}
	return entry;
}

int kvi_object_commit(struct object_store *store, const char *name, uint64_t hash,
		      struct blob *blob, struct blob **replaced)
{
	struct catalog_entry *entry = kvi_catalog_find(&store->catalog, name, hash);

	if (!entry && !(entry = add_name(store, name, hash)))
		return -ENOMEM;
	*replaced = entry->newest;
	if (*replaced)
		store->newest_bytes -= (*replaced)->object_bytes;
	store->newest_bytes += blob->object_bytes;
	store->last_version =
		max_u64(store->last_version + 1, clock_read(CLOCK_REALTIME) / MICROSECOND);
	blob->version = store->last_version;
	blob->holders++;
	entry->newest = blob;
	store->changes++;
	return 0;
}

struct blob *kvi_object_delete(struct object_store *store, const char *name, uint64_t hash)
{
	struct catalog_entry *entry = kvi_catalog_find(&store->catalog, name, hash);

	if (!entry)
		return NULL;

	struct blob *blob = entry->newest;

	store->newest_bytes -= blob->object_bytes;
	store->changes++;
	give_overhead(store, name_overhead(name));
	kvi_catalog_remove(&store->catalog, entry);
	return blob;
}

void kvi_object_store_absorb(struct object_store *store, struct object_store *other)
{
	kvi_space_absorb(&store->space, &other->space);
	for (struct tree_node *stripe; (stripe = other->stripes.root);) {
		kvi_tree_remove(&other->stripes, stripe);
		kvi_tree_insert(&store->stripes, stripe);
	}
	store->arrivals = other->catalog;
	kvi_catalog_init(&other->catalog);
	store->held_bytes += other->held_bytes;
	store->overhead_bytes += other->overhead_bytes;
	other->newest_bytes = other->held_bytes = other->overhead_bytes = 0;
}

bool kvi_object_take_arrival(struct object_store *store, struct arrival *arrival)
{
	struct catalog_entry *entry = kvi_catalog_next(&store->arrivals, "", "");

	if (!entry) {
		kvi_catalog_destroy(&store->arrivals, forget);
		kvi_catalog_init(&store->arrivals);
		return false;
	}
	memcpy(arrival->name, entry->name, strlen(entry->name) + 1);
	arrival->hash = entry->hash;
	arrival->blob = entry->newest;
	give_overhead(store, name_overhead(entry->name));
	kvi_catalog_remove(&store->arrivals, entry);
	return true;
}

struct kvl_object_usage kvi_object_store_usage(const struct object_store *store)
{
	return (struct kvl_object_usage){store->catalog.count, store->newest_bytes,
					 store->held_bytes,
					 store->space.size + store->overhead_bytes, store->changes};
}
