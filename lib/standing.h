/* What `kvlane store` needs of its nodes beyond the public calls; see cluster/store.c. */
#pragma once

#include "base/options.h"
#include "kvlane.h"

/* The options are from kvi_options_load_store, with the address. Returns when all servers have. */
int kvi_standing_found(kvl_node **node, const struct options *options, int servers,
		       int max_clients);
int kvi_standing_join(kvl_node **node, const struct options *options);

/* Where a store saves, and how often while it serves. The caller sets the first two. */
struct store_saves {
	const char *folder;
	uint64_t interval;      /* or 0 for never */
	uint64_t saved_changes; /* see struct kvl_object_usage */
	uint64_t last_duration;
	bool last_failed;
};

/*
 * On the founder, before it serves. Locks the folder, so that no other store's save replaces ours,
 * and loads its newest checkpoint, if it has one.
 */
int kvi_standing_restore(kvl_node *node, struct store_saves *saves);

/* From any thread, on a node of either kind: dismisses the clients, and refuses new ones. */
void kvi_standing_request_stop(kvl_node *node);

/*
 * On the founder. Lets clients in, `again` if a stop was given up, and returns once they have been
 * dismissed, or with the store's failure. Meanwhile it saves what has changed.
 */
int kvi_standing_serve(kvl_node *node, struct store_saves *saves, bool again);
