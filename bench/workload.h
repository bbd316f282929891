/* One size of a transfer benchmark: its keys and buffers, its rounds, and the checks on them. */
#pragma once

#include "buffers.h"
#include "rounds.h"

struct workload_spec {
	enum kvl_op_kind op;
	uint32_t dtype;
	enum kvl_mode mode;
	enum memory memory;
	int keys;
	uint64_t size;   /* of each key, in bytes */
	int straggle_us; /* how late the last worker starts each timed round */
};

/*
 * Every worker calls this, and gets the same result. With `rounds` 0, it times as many as take
 * about `budget` nanoseconds. Wrong data is not an error: a worker that sees any says so on stderr.
 * After an error, the node must be aborted.
 */
int workload_measure(struct team *team, const struct workload_spec *spec, uint64_t rounds,
		     uint64_t budget, struct measurement *result);
