/* What saving and restoring objects share: a server's lanes, and their place among the job's. */
#pragma once

#include "server/objects.h"
#include "server/supplier.h"

struct object_lanes {
	struct lane *const *own;
	unsigned count;
	unsigned first; /* the job's number for the first of them */
	struct object_map map;
	const struct control_client *control;
	struct supplier *supplier;
};

/* Fills in `first` and `map`, from the lanes that a worker has listed. Destroy the map anyway. */
int kvi_object_lanes_place(struct object_lanes *lanes, struct kvl_part listed);
void kvi_object_lanes_hold(const struct object_lanes *lanes, enum object_hold hold);
/* kvi_lane_call for one of its own. -ECANCELED if the job has ended. */
int kvi_object_lanes_call(const struct object_lanes *lanes, unsigned index,
			  void (*function)(struct lane *, void *), void *argument);

/* The job's number for the home of that name. */
unsigned kvi_object_lanes_home(const struct object_lanes *lanes, const char *name, uint64_t *hash);
/* What one of its own lanes has of an object. False if it has no stripe of it. */
bool kvi_object_lanes_stripe(const struct object_lanes *lanes, unsigned index, unsigned home,
			     uint64_t object_bytes, struct span *stripe);
