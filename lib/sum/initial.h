/* The value of a table's row that was never written. Checkpoints rely on it never changing. */
#pragma once

#include "sum/sum.h"

struct initial_rows {
	uint32_t dtype;
	uint64_t count; /* of elements in a row */
	double init_range;
	uint64_t seed;
};

/* `row` needs no alignment. */
void kvi_initial_row(const struct sum_kernels *kernels, const struct initial_rows *initial,
		     uint64_t id, void *row);
