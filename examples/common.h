/* What the training examples share. They end the process at the first error. */
#pragma once

#include <err.h>
#include <stdint.h>
#include <stdlib.h>

#include <kvlane.h>

static inline void check(int status)
{
	if (status < 0)
		errx(1, "%s", kvl_error());
}

/* Gives zeros. */
static inline void *allocate(size_t count, size_t size)
{
	void *memory = calloc(count, size);

	if (!memory)
		errx(1, "out of memory");
	return memory;
}

/* SplitMix64. Any state is a good seed, and gives the same numbers on every machine. */
static inline uint64_t random_bits(uint64_t *state)
{
	uint64_t bits = *state += 0x9e3779b97f4a7c15;

	bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
	bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
	return bits ^ bits >> 31;
}

/* Uniform in [0, 1). */
static inline float random_fraction(uint64_t *state)
{
	return (float)(random_bits(state) >> 40) / (1 << 24);
}
