/*
 * One server's part in restoring the objects, on the message thread. A name's home depends on the
 * job, so each server looks at every saved name. The leader has all servers take each step before
 * any takes the next:
 *
 *   1. Each reads its stripes into stores that the lanes don't know of. A refusal ends it here.
 *   2. The lanes take those over, and hold all calls by name.
 *   3. The lanes publish the names. So every stripe is in place by then, and no reader sees a
 *      restored object and afterwards one that is yet to be replaced.
 */
#pragma once

#include "checkpoint/objects.h"
#include "server/object_lanes.h"

struct object_restore;

/* Step 1. The ids of stripes count from the seed. End the restore whatever this returns. */
int kvi_object_restore_stage(const struct object_lanes *lanes, struct kvl_part listed_lanes,
			     uint64_t id_seed, const struct checkpoint *checkpoint,
			     struct object_restore **staged);
void kvi_object_restore_place(struct object_restore *restore);
/* The caller then ends the hold. After an error, only some names have been published. */
int kvi_object_restore_publish(struct object_restore *restore);
/* Frees what hasn't been published. Before the lanes are closed. Harmless on NULL. */
void kvi_object_restore_end(struct object_restore *restore);
