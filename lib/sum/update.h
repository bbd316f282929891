/* One step of a built-in updater, as the kernels take it. */
#pragma once

#include "base/rule.h"

struct update {
	uint32_t kind, flags;
	/* The kernels' coefficients. */
	double coefficients[12];
};

/* `step` counts from 1. Assign and add are updates too, for a value with a master copy. */
void kvi_update_prepare(const struct rule *rule, uint64_t step, struct update *update);
