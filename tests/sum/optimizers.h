/* The updaters as docs/updaters.md defines them, in double, sharing no code with the kernels. */
#pragma once

#include "base/updater.h"

struct parameter {
	double weight, state[MAX_STATES];
};

void reference_update(const struct updater *updater, uint64_t step, double sum,
		      struct parameter *p);

/* Row-wise Adagrad, whose state is that of the row's first parameter. */
void reference_update_row(const struct updater *updater, const double *sums, struct parameter *row,
			  size_t width);

/*
 * Every kind in each of its forms, with settings drawn from the seed. Some are then off. The forms
 * that need a row come after FORM_COUNT others.
 */
enum { FORM_COUNT = 14, ROWWISE_FORMS = 2 };
struct updater random_updater(unsigned form, uint64_t seed);
