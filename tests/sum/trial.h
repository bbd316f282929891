/* One sum on random data, by the kernels under test and by an oracle. */
#pragma once

#include "../harness/random.h"
#include "reference.h"
#include "sum/sum.h"

enum { TRIAL_MAX_INPUTS = 20 };

enum placement {
	PLACE_ALIGNED,  /* on cache lines */
	PLACE_SHIFTED,  /* all the same number of elements past a line */
	PLACE_MIXED,    /* each at one of a few such shifts, so that only some agree */
	PLACE_ANY_BYTE, /* not even aligned to an element */
	PLACE_COUNT,
};

struct trial {
	uint32_t dtype;
	uint32_t reduce; /* as in a pass */
	size_t count;
	unsigned inputs, inputs_per_pass;
	unsigned outputs, streaming;
	bool mean, base;
	unsigned aliasing; /* bit i: output i is the base, for i = 0, or else an input */
	enum placement placement;
	uint64_t seed;
};

/* An element's bits: ordinary, special or wholly random, by its index. */
uint64_t random_value(uint32_t dtype, size_t index, uint64_t *random);

/* Every field but the type and the count is drawn from the seed. */
struct trial random_trial(uint32_t dtype, size_t count, uint64_t seed);

/*
 * The oracle is the reference, but the portable kernels stand in for it in other kernels' sums.
 * Returns -EDOM, with a message, if an output differs or any other byte changes.
 */
int run_trial(const struct sum_kernels *kernels, const struct trial *trial);

/* A sum with one output, in passes as large as they can be. -ENOMEM if there is no carry. */
int sum_in_passes(const struct sum_kernels *kernels, const struct whole_sum *sum, void *output);
