/* One server's part in a restore. Its stripes of a key are loaded together, in one pass. */
#pragma once

#include "store/store.h"

struct restore_target {
	struct store *store;
	const struct saved_key *saved; /* which kvi_store_check_saved has passed */
	const struct custom_updater *custom;
};

/*
 * Both sort the targets. This one changes no store: -ENOMEM if they wouldn't fit, or -EBADMSG.
 * It gives how much more memory they need.
 */
int kvi_stores_check_restore(const struct checkpoint *checkpoint, struct restore_target *targets,
			     size_t count, uint64_t *needed);
/* While nothing else uses the stores. After an error they can only be freed. */
int kvi_stores_restore(const struct checkpoint *checkpoint, struct restore_target *targets,
		       size_t count);
