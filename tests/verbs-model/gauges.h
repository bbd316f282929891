/* What the model measures of the traffic, and a way to keep requests in flight meanwhile. */
#pragma once

#include "model.h"

/* A request is in flight from its posting until its completion is polled. */
struct machine_gauges {
	_Atomic uint64_t read_bytes[MAX_MODEL_PORTS], most_read_bytes[MAX_MODEL_PORTS];
	_Atomic unsigned reads_from[MAX_MODEL_MACHINES];
	/* The machines that it was reading from at once, as seen whenever it posted a READ. */
	_Atomic uint64_t most_sources, sum_of_sources, reads;
	/*
	 * The longest chain of crossings of the wire that it has heard of, each of which was begun
	 * after the one before had ended. Two are a round trip. Good for one link at a time.
	 */
	_Atomic uint64_t crossings, crossings_at_last_frame;
};

struct gauges {
	struct machine_gauges machines[MAX_MODEL_MACHINES];
	_Atomic uint64_t withheld_reads, withheld_writes;
};

const struct machine_gauges *verbs_model_gauges(unsigned machine);

/*
 * Such requests to these machines, a bit each, take effect but don't complete, as if the answers
 * were lost. Each call replaces the last. Writes with immediate wait only behind other requests.
 */
void verbs_model_withhold(uint64_t reads, uint64_t writes);
#define ALL_MACHINES UINT64_MAX
