/* One size and style of a collective: its buffers, its rounds, and the checks on them. */
#pragma once

#include "rounds.h"

enum collective { ALLREDUCE, REDUCE_SCATTER, ALLGATHER, BROADCAST, ALLTOALL };

/* Each call in turn; all of them and then their waits; or one kvl_submit. */
enum issue { ISSUE_BLOCKING, ISSUE_NONBLOCKING, ISSUE_BATCH };

struct collective_spec {
	enum collective op;
	enum issue issue;
	bool in_place;
	bool kvl_alloc; /* or ordinary memory */
	uint32_t dtype;
	int calls;     /* in a round, each on buffers of its own */
	uint64_t size; /* of a call's larger buffer, in bytes; a multiple of its blocks' elements */
};

/* How many blocks that buffer has: one for each member, or one in all. */
int collective_blocks(enum collective op, int members);

/*
 * Every worker calls this with the group of all workers, and gets the same result. With `rounds` 0,
 * it times as many as take about `budget` nanoseconds. Wrong data is not an error: a worker that
 * sees any says so on stderr. After an error, the node must be aborted.
 */
int collective_measure(struct team *team, kvl_group *group, const struct collective_spec *spec,
		       uint64_t rounds, uint64_t budget, struct measurement *result);
