/* SPDX-License-Identifier: Apache-2.0 */
/* Counters: what `kvlane status` shows. */
#ifndef KVLANE_COUNTERS_H
#define KVLANE_COUNTERS_H

#include "node.h"

/* The `lane` of a link between two workers, which groups use. It counts no requests. */
#define KVL_NO_LANE UINT32_MAX

/* One end of a worker's link to a server's lane or to another worker, since the job started. */
struct kvl_link_counters {
	uint32_t size;
	uint32_t role; /* of the far end */
	int32_t rank;  /* likewise */
	uint32_t lane; /* within the server */
	const char *transport;

	/* Finished ones, with the values, rows and messages that they moved. */
	uint64_t requests, bytes_sent, bytes_received;
	uint64_t credit_stalls; /* times that this end had to queue for room at the other */

	/* At a server: rounds to which this worker came last, and how long others waited for it. */
	uint64_t rounds_last, waited_ns;
};

/*
 * Fills in the counters of this node's link number `link`; set their `size` first. A worker has a
 * link to each lane, a server one from each worker to each of its lanes, and a worker that runs a
 * server has both. Last come the links that groups have made to other workers, in rank order. They
 * count from 0, and -ENOENT is past the last. It works after a failure too.
 */
KVL_API int kvl_counters(kvl_node *node, size_t link, struct kvl_link_counters *counters);

#endif
