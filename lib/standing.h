/* What `kvlane store` needs of its nodes beyond the public calls; see cluster/store.c. */
#pragma once

#include "base/options.h"
#include "kvlane.h"

/* The options are from kvi_options_load_store, with the address. Returns when all servers have. */
int kvi_standing_found(kvl_node **node, const struct options *options, int servers,
		       int max_clients);
int kvi_standing_join(kvl_node **node, const struct options *options);

/*
 * On the founder, before it serves. Locks the folder, so that no other store's save replaces ours,
 * and loads its newest checkpoint, if it has one.
 */
int kvi_standing_restore(kvl_node *node, const char *folder);

/* From any thread, on a node of either kind: dismisses the clients, and refuses new ones. */
void kvi_standing_request_stop(kvl_node *node);

/*
 * On the founder. Lets clients in, `again` if a stop was given up, and returns once they have been
 * dismissed, or with the store's failure.
 */
int kvi_standing_serve(kvl_node *node, bool again);
