/* The start of every step: its inputs, folded from left to right. */
#pragma once

#include "sum/reductions.h"

/* Always a constant, so that a plain sum's loop has no trace of the others. */
enum pass_kind { PASS_SUM, PASS_UPDATE, PASS_REDUCTION };

ALWAYS_INLINE void fold(const struct sum_pass *pass, struct step step, enum pass_kind kind,
			struct wide *sums)
{
	unsigned next = 0;

	if (!step.alternate && pass->resume) {
		for_each_vector(v, step) sums[v] = load_carry(pass->carry, step, v);
	} else {
		const char *first = step_in(pass->inputs[0], step);

		/* Not from +0, which would turn a sum of -0 into +0. */
		for_each_vector(v, step) sums[v] = load_input(first, step, v);
		next = 1;
	}
	for (; next < pass->input_count; next++) {
		const char *input = step_in(pass->inputs[next], step);

		if (kind == PASS_REDUCTION) {
			reduce_input(pass->reduce, step, sums, input);
		} else {
			for_each_vector(v, step) sums[v] =
				add(step.dtype, sums[v], load_input(input, step, v));
		}
	}
}
