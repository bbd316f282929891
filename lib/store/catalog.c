#include "store/catalog.h"

#include "base/array.h"

enum { SEGMENT_BUCKETS = 1024 };

static struct catalog_entry *entry_of(const struct tree_node *node)
{
	return container_of(node, struct catalog_entry, in_order);
}

static bool comes_before(const struct tree_node *a, const struct tree_node *b)
{
	return strcmp(entry_of(a)->name, entry_of(b)->name) < 0;
}

void kvi_catalog_init(struct catalog *catalog)
{
	*catalog = (struct catalog){.in_order.breaks_tie = comes_before};
}

static struct catalog_entry **bucket_at(const struct catalog *catalog, size_t index)
{
	return &catalog->segments[index / SEGMENT_BUCKETS][index % SEGMENT_BUCKETS];
}

void kvi_catalog_destroy(struct catalog *catalog, void (*forget)(struct blob *))
{
	for (size_t i = 0; i < catalog->buckets; i++) {
		for (struct catalog_entry *entry = *bucket_at(catalog, i), *next; entry;
		     entry = next) {
			next = entry->next;
			forget(entry->newest);
			free(entry);
		}
	}
	for (size_t i = 0; i < catalog->segment_capacity; i++)
		free(catalog->segments[i]);
	free(catalog->segments);
}

/* The greatest power of two that isn't more than the number of buckets. */
static size_t round_size(const struct catalog *catalog)
{
	return (size_t)1 << (63 - __builtin_clzll(catalog->buckets));
}

static struct catalog_entry **bucket_of(const struct catalog *catalog, uint64_t hash)
{
	size_t half = round_size(catalog), index = hash & (2 * half - 1);

	return bucket_at(catalog, index < catalog->buckets ? index : index - half);
}

static void link_entry(struct catalog *catalog, struct catalog_entry *entry)
{
	struct catalog_entry **bucket = bucket_of(catalog, entry->hash);

	entry->next = *bucket;
	*bucket = entry;
}

/* Splits the next bucket of this round. */
static bool add_bucket(struct catalog *catalog)
{
	size_t segment = catalog->buckets / SEGMENT_BUCKETS;

	if (!array_reserve(catalog->segments, catalog->segment_capacity, segment + 1))
		return false;
	if (!catalog->segments[segment])
		catalog->segments[segment] =
			calloc(SEGMENT_BUCKETS, sizeof(struct catalog_entry *));
	if (!catalog->segments[segment])
		return false;

	struct catalog_entry **split =
		bucket_at(catalog, catalog->buckets ? catalog->buckets - round_size(catalog) : 0);
	struct catalog_entry *entry = *split;

	*split = NULL;
	catalog->buckets++;
	for (struct catalog_entry *next; entry; entry = next) {
		next = entry->next;
		link_entry(catalog, entry);
	}
	return true;
}

struct catalog_entry *kvi_catalog_find(const struct catalog *catalog, const char *name,
				       uint64_t hash)
{
	struct catalog_entry *entry = catalog->count ? *bucket_of(catalog, hash) : NULL;

	while (entry && (entry->hash != hash || strcmp(entry->name, name) != 0))
		entry = entry->next;
	return entry;
}

struct catalog_entry *kvi_catalog_add(struct catalog *catalog, const char *name, uint64_t hash)
{
	size_t bytes = strlen(name) + 1;

	if (catalog->count == catalog->buckets && !add_bucket(catalog))
		return NULL;

	struct catalog_entry *entry = malloc(sizeof(*entry) + bytes);

	if (!entry)
		return NULL;
	*entry = (struct catalog_entry){.hash = hash};
	memcpy(entry->name, name, bytes);
	link_entry(catalog, entry);
	kvi_tree_insert(&catalog->in_order, &entry->in_order);
	catalog->count++;
	return entry;
}

void kvi_catalog_remove(struct catalog *catalog, struct catalog_entry *entry)
{
	struct catalog_entry **link = bucket_of(catalog, entry->hash);

	while (*link != entry)
		link = &(*link)->next;
	*link = entry->next;
	kvi_tree_remove(&catalog->in_order, &entry->in_order);
	catalog->count--;
	free(entry);
}

struct catalog_entry *kvi_catalog_next(const struct catalog *catalog, const char *prefix,
				       const char *after)
{
	bool starts_at_prefix = strcmp(prefix, after) > 0;
	struct catalog_entry *found = NULL;

	for (const struct tree_node *at = catalog->in_order.root; at;) {
		const char *name = entry_of(at)->name;
		bool is_late_enough =
			starts_at_prefix ? strcmp(name, prefix) >= 0 : strcmp(name, after) > 0;

		if (is_late_enough)
			found = entry_of(at);
		at = at->children[!is_late_enough];
	}
	return found && strncmp(found->name, prefix, strlen(prefix)) == 0 ? found : NULL;
}
