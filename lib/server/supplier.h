/*
 * Keeps the lanes supplied with memory for objects, on a thread of its own, since mapping,
 * registering and unmapping are slow. Near the server's limit it has the lanes give up their spare
 * zones and compact the others, and only then refuses a put.
 */
#pragma once

#include "cluster/workqueue.h"

struct budget;
struct lane;

struct supplier {
	struct lane *const *lanes;
	const unsigned *lane_count;
	struct workqueue queue;  /* of the indices of lanes that need it */
	_Atomic uint64_t passes; /* of compaction */
};

/* Close it whatever this returns, after the lanes have stopped and before they are closed. */
int kvi_supplier_open(struct supplier *supplier, struct lane *const *lanes,
		      const unsigned *lane_count);
void kvi_supplier_close(struct supplier *supplier);

/*
 * Any thread but a lane's: gives the spare zones back to the budget, or else compacts the others,
 * as one step towards so many bytes. False if nothing more can be done in this pass, which the
 * caller takes from `passes`, or if all of it would be too little.
 */
bool kvi_supplier_make_room(const struct supplier *supplier, const struct budget *budget,
			    uint64_t bytes, uint64_t pass);
