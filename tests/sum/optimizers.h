/* The updaters as docs/updaters.md defines them, in double, sharing no code with the kernels. */
#pragma once

#include "base/updater.h"

struct parameter {
	double weight, state[MAX_STATES];
};

void reference_update(const struct updater *updater, uint64_t step, double sum,
		      struct parameter *p);

/* Every kind in each of its forms, with settings drawn from the seed. Some are then off. */
enum { FORM_COUNT = 11 };
struct updater random_updater(unsigned form, uint64_t seed);
