/*
 * One server's part in saving the objects, on the message thread. Observers may put at any time, so
 * the leader has all servers take each step before any takes the next:
 *
 *   1. Their lanes hold writes. So there is a moment at which no lane changes.
 *   2. Each lane begins a snapshot, and lets writes go on. The snapshots go into the file. Of a
 *      striped version that is only the first stripe, and the server names it to the others.
 *   3. The other stripes of those versions go into the file.
 *   4. The snapshots end, and so those stripes may be dropped.
 */
#pragma once

#include "checkpoint/objects.h"
#include "server/object_lanes.h"

struct object_save;

/* Step 2. End the save whatever this returns; `striped` is part of it. */
int kvi_object_save_begin(const struct object_lanes *lanes, struct kvl_part listed_lanes,
			  const struct draft *draft, struct object_save **begun,
			  struct kvl_part *striped);
/* Step 3, with what all servers have named. The file has 0 bytes if there is none. */
int kvi_object_save_finish(struct object_save *save, struct kvl_part striped,
			   struct saved_file *file);
/* Step 4, or after a failure. Harmless on NULL. */
void kvi_object_save_end(struct object_save *save);
