/*
 * Random ops on objects that several workers share, for jobs in which anybody may be lost. An
 * object's first word says who wrote it and how long it is, and the rest follows from that, so any
 * reader can tell a whole version from a torn one.
 */
#pragma once

#include <stdatomic.h>

#include "harness.h"

enum { MAX_TRAFFIC_NAMES = 64, TRAFFIC_FLIGHTS = 6, STRIPED_OBJECT_BYTES = 2 << 20 };

/* For each name, a version whose put is complete. It starts as zeros, in shared memory. */
struct bulletin {
	_Atomic uint64_t versions[MAX_TRAFFIC_NAMES];
};

struct traffic_plan {
	uint64_t seed;
	uint16_t writer; /* different in each process, and not 0 */
	unsigned names;
	unsigned writes_in_8;   /* the other ops read */
	unsigned striped_in_64; /* of the puts. Half of the others are inline. */
	bool deletes;           /* some worker does */
	bool may_be_full;       /* a server may refuse a put */
	struct bulletin *bulletin;
	void (*await_late_writes)(void); /* optional, after an op has failed */
};

struct traffic_counts {
	uint64_t puts, refused_puts, gets, striped_gets;
};

struct traffic;

/* Calls return the first error, and fail the test on a wrong result. After an error, only close. */
int traffic_open(struct traffic **opened, kvl_node *node, const struct traffic_plan *plan);
/* Issues one more op, once the oldest of TRAFFIC_FLIGHTS has ended. */
int traffic_step(struct traffic *traffic);
/* Waits for all ops, and lets go of the version that it may have open. */
int traffic_rest(struct traffic *traffic);
const struct traffic_counts *traffic_counts(const struct traffic *traffic);
/* After an error, checks that nothing writes the buffers of the failed ops. NULL is allowed. */
void traffic_close(struct traffic *traffic);

/* Once all rest or are lost: waits until the servers hold just the objects that they list. */
int traffic_await_no_leak(struct process *self);
