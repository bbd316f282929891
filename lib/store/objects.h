/* One lane's objects: the names whose home it is, and its stripes of their versions and others'. */
#pragma once

#include "mem/space.h"
#include "store/catalog.h"

/* One stripe of one version. Its bytes never change once they are all there. */
struct blob {
	struct space_block block;
	uint64_t bytes;
	uint64_t object_bytes;  /* more than that only at home, while it has other stripes */
	uint64_t version;       /* at home, once it has a name */
	uint64_t missing;       /* bytes that no write has yet claimed */
	struct tree_node by_id; /* in the store's tree only away from home */
	unsigned holders;       /* its name or that tree, leases, and requests */
};

struct object_store {
	/* Set before kvi_object_store_init. */
	uint64_t last_id; /* of stripes; no other lane counts through the same ones */
	/* Nobody holds the version any more, and its other stripes are still to be dropped. */
	void (*orphaned)(struct object_store *store, uint64_t stripes_id);

	struct space space;
	struct catalog catalog;
	struct catalog arrivals; /* restored versions that have yet to get their names */
	struct tree stripes;
	uint64_t last_version, changes;
	uint64_t newest_bytes, held_bytes, overhead_bytes;
};

void kvi_object_store_init(struct object_store *store, struct budget *budget);
/* Once only its names and its tree hold blobs. Leaves the zones on the list of the retired. */
void kvi_object_store_close(struct object_store *store);

/* Both are NULL if memory is short, which a zone for `bytes` would mend. The caller holds this, */
struct blob *kvi_blob_at_home(struct object_store *store, uint64_t bytes, uint64_t object_bytes);
/* and the store this. */
struct blob *kvi_blob_away(struct object_store *store, uint64_t stripes_id, uint64_t bytes);
void kvi_blob_let_go(struct object_store *store, struct blob *blob);

static inline bool blob_has_stripes(const struct blob *blob)
{
	return blob->object_bytes > blob->bytes;
}

struct blob *kvi_object_find_stripe(const struct object_store *store, uint64_t stripes_id);
/* Harmless if there is none. */
void kvi_object_drop_stripe(struct object_store *store, uint64_t stripes_id);

static inline struct blob *object_find(const struct object_store *store, const char *name,
				       uint64_t hash)
{
	const struct catalog_entry *entry = kvi_catalog_find(&store->catalog, name, hash);

	return entry ? entry->newest : NULL;
}

/* Makes it the newest version, which the name then holds too. The caller holds the one replaced. */
int kvi_object_commit(struct object_store *store, const char *name, uint64_t hash,
		      struct blob *blob, struct blob **replaced);
/* Gives what was the newest version, which the caller holds; or NULL. */
struct blob *kvi_object_delete(struct object_store *store, const char *name, uint64_t hash);

/* Takes all that another has. Its objects become the arrivals, of which there must be none. */
void kvi_object_store_absorb(struct object_store *store, struct object_store *other);

struct arrival {
	char name[KVL_OBJECT_NAME_MAX + 1];
	uint64_t hash;
	struct blob *blob; /* which the caller holds */
};

/* False if there is none left. */
bool kvi_object_take_arrival(struct object_store *store, struct arrival *arrival);

struct kvl_object_usage kvi_object_store_usage(const struct object_store *store);
