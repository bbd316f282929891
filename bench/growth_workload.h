/* The table of the growth benchmark: its pushes, the servers' memory, and the checks. */
#pragma once

#include "resident.h"
#include "stats.h"

enum { GROWTH_MARKS = 10 };

struct growth_spec {
	int rows; /* rounded up to whole steps */
	int width, batch, expire_after;
	bool adagrad;
};

struct growth_mark {
	uint64_t pushed, rows;
	struct server_memory memory; /* beyond what was resident with the table empty */
};

struct growth {
	uint64_t steps, worst;
	struct percentiles push;
	struct growth_mark marks[GROWTH_MARKS];
	size_t mark_count;
	bool verified; /* on every worker */
};

/* Every worker calls this. Only worker 0 gets the marks. After an error, abort the node. */
int growth_measure(struct team *team, const struct growth_spec *spec, struct growth *result);
