/* One table of the rows benchmark: filling it, its rounds, and the checks on them. */
#pragma once

#include "ports.h"

/* What each worker has in flight in a round. */
enum { OPS_PER_ROUND = 16 };

enum rows_op { ROWS_PUSH, ROWS_PULL, ROWS_OP_COUNT };

struct rows_spec {
	int rows, width, batch, rounds;
};

struct rows_measurement {
	uint64_t median[ROWS_OP_COUNT]; /* a round's, in nanoseconds */
	struct busiest_port port[ROWS_OP_COUNT];
	bool verified; /* on every worker */
};

/*
 * Every worker calls this, and gets the same result. Wrong data is not an error: a worker that sees
 * any says so on stderr. After an error, the node must be aborted.
 */
int rows_measure(struct team *team, const struct rows_spec *spec, struct rows_measurement *result);
