/*
 * The summing loop, which each variant compiles for its own vectors.
 *
 * A pass advances in steps. A step folds a few vectors of every input in registers, finishes them
 * and stores them; it reads all that it needs before it writes, so outputs may alias inputs. The
 * ragged ends are steps of one partial vector, and so share the arithmetic of the rest.
 */
#pragma once

#include "sum/formulas.h"
#include "sum/two_bit.h"

/* ---- A step --------------------------------------------------------------------------------- */

ALWAYS_INLINE void fold(const struct sum_pass *pass, struct step step, struct wide *sums)
{
	unsigned next = 0;

	if (pass->resume) {
		for_each_vector(v, step) sums[v] = load_carry(pass->carry, step, v);
	} else {
		/* Not from +0, which would turn a sum of -0 into +0. */
		for_each_vector(v, step) sums[v] = load_input(pass->inputs[0], step, v);
		next = 1;
	}
	for (; next < pass->input_count; next++) {
		for_each_vector(v, step) sums[v] =
			add(step.dtype, sums[v], load_input(pass->inputs[next], step, v));
	}
}

/* Turns whole sums into new values while they are still wide and in registers. */
ALWAYS_INLINE void finish(const struct sum_pass *pass, struct step step, bool updates,
			  struct wide *sums)
{
	if (!dtype_is_integer(step.dtype) && pass->divisor > 1) {
		for_each_vector(v, step) sums[v] = divide(step.dtype, sums[v], pass->divisor);
	}
	if (updates) {
		update_weights(pass, step, sums);
	} else if (pass->base) {
		for_each_vector(v, step) sums[v] =
			add(step.dtype, load_input(pass->base, step, v), sums[v]);
	}
}

ALWAYS_INLINE void store_outputs(const struct sum_pass *pass, struct step step,
				 const struct wide *sums)
{
	vector results[STEP_VECTORS];

	for_each_vector(v, step) results[v] = narrow(step.dtype, sums[v]);
	for (unsigned i = 0; i < pass->output_count; i++) {
		char *output = pass->outputs[i];

		if (step.streaming >> i & 1) {
			for_each_vector(v, step)
				store_streaming(output + vector_offset(step, v), results[v]);
		} else {
			for_each_vector(v, step)
				store(output + vector_offset(step, v), results[v], step.bytes);
		}
	}
}

ALWAYS_INLINE void run_step(const struct sum_pass *pass, struct step step, bool updates)
{
	struct wide sums[STEP_VECTORS];

	fold(pass, step, sums);
	if (updates || pass->output_count) {
		finish(pass, step, updates, sums);
		store_outputs(pass, step, sums);
	} else {
		for_each_vector(v, step) store_carry(pass->carry, step, v, sums[v]);
	}
}

/* ---- A pass --------------------------------------------------------------------------------- */

/* `updates` is a constant, so that a plain sum's loop has no trace of the updaters. */
ALWAYS_INLINE void run_steps(uint32_t dtype, bool updates, const struct sum_pass *restrict pass,
			     struct store_plan plan)
{
	size_t total = pass->count * dtype_size(dtype);

	for (size_t offset = 0; offset < total;) {
		size_t left = (offset < plan.head ? plan.head : total) - offset;

		if (left < STEP_BYTES) {
			size_t bytes = min_u64(left, VECTOR_BYTES);

			run_step(pass, (struct step){dtype, 1, bytes, offset, 0}, updates);
			offset += bytes;
			continue;
		}
		for (; total - offset >= STEP_BYTES; offset += STEP_BYTES)
			run_step(pass,
				 (struct step){dtype, STEP_VECTORS, VECTOR_BYTES, offset,
					       plan.streaming},
				 updates);
	}
	if (plan.streaming)
		fence_streaming();
}

static void run_pass(const struct sum_pass *pass, struct store_plan plan)
{
	switch (pass->dtype) {
	case KVL_F32:
		run_steps(KVL_F32, false, pass, plan);
		break;
	case KVL_F64:
		run_steps(KVL_F64, false, pass, plan);
		break;
	case KVL_F16:
		run_steps(KVL_F16, false, pass, plan);
		break;
	case KVL_BF16:
		run_steps(KVL_BF16, false, pass, plan);
		break;
	case KVL_I32:
		run_steps(KVL_I32, false, pass, plan);
		break;
	case KVL_I64:
		run_steps(KVL_I64, false, pass, plan);
		break;
	default: /* a wrapping sum is the same for i8 and u8 */
		run_steps(KVL_U8, false, pass, plan);
	}
}

static void run_update_pass(const struct sum_pass *pass, struct store_plan plan)
{
	if (pass->dtype == KVL_F32)
		run_steps(KVL_F32, true, pass, plan);
	else if (pass->dtype == KVL_F64)
		run_steps(KVL_F64, true, pass, plan);
	else if (pass->dtype == KVL_F16)
		run_steps(KVL_F16, true, pass, plan);
	else
		run_steps(KVL_BF16, true, pass, plan);
}

/* What a variant exports. */
#define SUM_KERNELS(isa)                                                                           \
	{                                                                                          \
		(isa), run_pass, run_update_pass, pack_2bit, unpack_2bit                           \
	}
