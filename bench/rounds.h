/* How rounds are timed. peers/allreduce.c does the same for MPI, so the two change together. */
#pragma once

#include "ports.h"

/* The most that flags may ask for. */
#define MAX_ROUND_BYTES (1024 * GiB)
enum { MAX_ROUND_OPS = 1000000, MAX_GIVEN_ROUNDS = 100000000, MAX_MILLISECONDS = 3600000 };

/* The slowest worker's, in nanoseconds. */
struct measurement {
	uint64_t median, p99;
	uint64_t elapsed; /* for all the rounds */
	uint64_t rounds;
	uint64_t all_rounds; /* with those of the warm-up and the checks */
	bool verified;       /* on every worker */
	struct busiest_port port;
};

/* What a workload keeps count of as it runs. */
struct round_log {
	uint64_t all_rounds;
	bool wrong;
};

struct rounds {
	struct team *team;
	const struct round_log *log;
	void *context;
	int (*run)(void *context); /* one round */
	int (*barrier)(void *context);
	int (*run_checked)(void *context); /* one round, on fresh data */
	/* Both NULL, or they give the timed rounds fresh data and check what those leave. */
	int (*begin)(void *context), (*end)(void *context);
};

/* How long the timed rounds of one size take. `milliseconds` is 0 if no flag gave it. */
uint64_t budget_of(int milliseconds, bool sweep);

/*
 * Whether a sweep takes the next size, after the one at `index` took `median` for a round of `ops`.
 * If it stops for the sake of time or memory, it says so on `notes`, unless that is NULL.
 */
bool sweep_goes_on(size_t index, uint64_t max_size, int ops, uint64_t median, FILE *notes);

/*
 * Warms up, and times `count` rounds, or with 0 as many as take about `budget`, between two checked
 * ones. Every worker calls this, and gets the same result, but for the port.
 */
int rounds_measure(const struct rounds *rounds, uint64_t count, uint64_t budget,
		   struct measurement *result);
