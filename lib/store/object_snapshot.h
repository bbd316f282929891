/*
 * A lane's objects as they were at one moment, for a save that reads them while puts go on.
 *
 * Nothing is done at that moment. The names are walked a batch at a time, and a version that is
 * replaced or deleted before the walk has reached it is kept aside. Another thread may read the
 * batch's blobs, which are pinned, between two calls.
 */
#pragma once

#include "store/objects.h"

struct snapshot_item {
	struct list node;
	struct blob *blob; /* held */
	char name[];       /* "" for a stripe away from home */
};

struct object_snapshot {
	struct object_store *store;
	uint64_t last_version;
	size_t unreached; /* versions that are still only in the catalog */
	char cursor[KVL_OBJECT_NAME_MAX + 1];
	bool lacked_memory;
	struct list batch, kept;
	struct list striped; /* of earlier batches, held so that other lanes keep their stripes */
};

void kvi_object_snapshot_init(struct object_snapshot *snapshot, struct object_store *store);
void kvi_object_snapshot_begin(struct object_snapshot *snapshot);
/* Lets go of everything. Harmless if none has begun. */
void kvi_object_snapshot_end(struct object_snapshot *snapshot);

/* While some are unreached: call it for each version that loses its name, before letting go. */
void kvi_object_snapshot_keep(struct object_snapshot *snapshot, const char *name,
			      struct blob *blob);

/* Replaces the batch, perhaps with an empty one. False if there are no more. */
bool kvi_object_snapshot_next(struct object_snapshot *snapshot);
/* Replaces it with that stripe, if the store has all of it. */
void kvi_object_snapshot_take_stripe(struct object_snapshot *snapshot, uint64_t stripes_id);
