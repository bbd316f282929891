/* How rounds are timed. peers/allreduce.c does the same for MPI, so the two change together. */
#pragma once

#include "team.h"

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
};

struct rounds {
	struct team *team;
	int (*run)(void *context); /* one round */
	int (*barrier)(void *context);
	void *context;
};

/* How long the timed rounds of one size take. `milliseconds` is 0 if no flag gave it. */
uint64_t budget_of(int milliseconds, bool sweep);

/*
 * Whether a sweep takes the next size, after the one at `index` took `median` for a round of `ops`.
 * If it stops for the sake of time or memory, it says so on `notes`, unless that is NULL.
 */
bool sweep_goes_on(size_t index, uint64_t max_size, int ops, uint64_t median, FILE *notes);

/* Every worker makes these calls, and gets the same result. */

/* Gives the times and `rounds`, and clears the rest of the result. */
int rounds_time(const struct rounds *rounds, uint64_t count, struct measurement *result);

/* Runs for about a tenth of the budget, and says how many rounds would fill it. */
int rounds_warm_up(const struct rounds *rounds, uint64_t budget, uint64_t *count);
