/*
 * The names of a lane's objects: a hash table to find one, and a tree to list them. The table grows
 * by one bucket at a time, by linear hashing, so no put waits for a rehash.
 */
#pragma once

#include "base/tree.h"

struct blob;

struct catalog_entry {
	struct catalog_entry *next; /* in its bucket */
	uint64_t hash;
	struct blob *newest;
	struct tree_node in_order;
	char name[];
};

struct catalog {
	struct catalog_entry ***segments;
	size_t segment_capacity;
	size_t count, buckets;
	struct tree in_order;
};

void kvi_catalog_init(struct catalog *catalog);
/* Calls `forget` for each entry's blob. */
void kvi_catalog_destroy(struct catalog *catalog, void (*forget)(struct blob *));

struct catalog_entry *kvi_catalog_find(const struct catalog *catalog, const char *name,
				       uint64_t hash);
/* For a name that it lacks. The caller sets `newest`. NULL when memory runs out. */
struct catalog_entry *kvi_catalog_add(struct catalog *catalog, const char *name, uint64_t hash);
void kvi_catalog_remove(struct catalog *catalog, struct catalog_entry *entry);

/* The first name that begins with `prefix` and comes after `after`, or NULL. */
struct catalog_entry *kvi_catalog_next(const struct catalog *catalog, const char *prefix,
				       const char *after);
