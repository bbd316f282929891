/* Between a store of planes and a checkpoint. */
#pragma once

#include "store/planes.h"

/* With no data yet. `first` and `units` are as in struct shard. */
struct shard kvi_snapshot_take(const struct planes *planes, uint64_t first, uint64_t units);

/* The planes that they will have once restored, a bit each. */
unsigned kvi_snapshot_planes(const struct planes *planes, const struct restoration *key);
/* After kvi_update_reset: gives them those, with the updater and step count that were saved. */
int kvi_snapshot_adopt_updater(struct planes *planes, const struct restoration *key);
