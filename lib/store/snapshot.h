/* Between a store of planes and a checkpoint. */
#pragma once

#include "store/planes.h"

/* With no data yet. `first` and `units` are as in struct shard. */
struct shard kvi_snapshot_take(const struct planes *planes, uint64_t first, uint64_t units);

/* Makes the planes' updater, its states' planes and its step count those that were saved. */
int kvi_snapshot_adopt_updater(struct planes *planes, const struct saved_key *saved,
			       const struct custom_updater *custom);

static inline bool snapshot_has(const struct planes *planes, const struct saved_shard *shard,
				enum plane plane)
{
	return (shard->planes & planes->set) >> plane & 1;
}
