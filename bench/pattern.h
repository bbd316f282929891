/*
 * Inputs whose sums are known. They differ by worker, key, element and epoch, and are whole numbers
 * so small that every partial sum is exact in the type, in whatever order it is taken.
 */
#pragma once

#include "support/base.h"

/*
 * Inputs repeat after so many elements, so that filling and checking cost little more than a copy.
 * It is a prime, so that a misplaced chunk or vector still shows.
 */
enum { PATTERN_PERIOD = 4093 };

struct pattern {
	uint32_t dtype;
	int workers;
	int key;
	uint32_t epoch;
};

void pattern_fill(const struct pattern *pattern, int rank, void *buffer, size_t bytes);

/* Fills the buffer with what is never a sum. */
void pattern_poison(void *buffer, size_t bytes);

/* Whether the buffer holds the sum of the first `ranks` inputs. If not, gives a wrong element. */
bool pattern_check(const struct pattern *pattern, int ranks, const void *buffer, size_t bytes,
		   size_t *wrong);

/* A table's id for a row. It is one to one, so different rows get different ids. */
static inline uint64_t scatter(uint64_t number)
{
	uint64_t bits = (number + 1) * UINT64_C(0x9e3779b97f4a7c15);

	bits = (bits ^ bits >> 32) * UINT64_C(0xd6e8feb86659fd93);
	return bits ^ bits >> 32;
}
