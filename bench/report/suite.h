/* What the report measures, and in what order. */
#pragma once

#include "support/json.h"
#include "support/words.h"
#include "team.h"

enum part { PART_SIZES, PART_SCALING, PART_KERNELS, PART_COLLECTIVES, PART_LINKS, PART_COUNT };

struct suite_plan {
	bool quick;
	bool skipped[PART_COUNT];
	const char *self;
	bool peers;
	struct words rows; /* the starts of the ids of the peers' rows; none for all */
};

/*
 * Every worker calls this, and worker 0's `run` gets the results. A measurement that fails goes
 * there too: an error is one of the team's own job.
 */
int suite_run(const struct suite_plan *plan, struct team *team, json_t *run);
