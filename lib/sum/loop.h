/*
 * The summing loop, which each variant compiles for its own vectors.
 *
 * A pass advances in steps. A step folds a few vectors of every input in registers, finishes them
 * and stores them; it reads all that it needs before it writes, so outputs may alias inputs. The
 * ragged ends are steps of one partial vector, and so share the arithmetic of the rest.
 */
#pragma once

#include "sum/fold.h"
#include "sum/formulas.h"
#include "sum/rowwise.h"
#include "sum/two_bit.h"

/* ---- A step --------------------------------------------------------------------------------- */

/* Turns whole sums into new values while they are still wide and in registers. */
ALWAYS_INLINE void finish(const struct sum_pass *pass, struct step step, enum pass_kind kind,
			  struct wide *sums)
{
	if (kind == PASS_REDUCTION) {
		finish_reduction(step, sums);
		return;
	}
	if (!dtype_is_integer(step.dtype) && pass->divisor > 1) {
		for_each_vector(v, step) sums[v] = divide(step.dtype, sums[v], pass->divisor);
	}
	if (kind == PASS_UPDATE) {
		update_weights(pass, step, sums);
	} else if (pass->base) {
		const char *base = step_in(pass->base, step);

		for_each_vector(v, step) sums[v] =
			add(step.dtype, load_input(base, step, v), sums[v]);
	}
}

ALWAYS_INLINE void store_outputs(const struct sum_pass *pass, struct step step,
				 const struct wide *sums)
{
	vector results[LONG_STEP_VECTORS];

	for_each_vector(v, step) results[v] = narrow(step, sums[v]);
	for (unsigned i = 0; i < pass->output_count; i++) {
		char *output = step_in(pass->outputs[i], step);

		if (step.streaming >> i & 1) {
			for_each_vector(v, step)
				store_streaming(output + v * VECTOR_BYTES, results[v]);
		} else {
			for_each_vector(v, step)
				store(output + v * VECTOR_BYTES, results[v], step.bytes);
		}
	}
}

ALWAYS_INLINE void run_step(const struct sum_pass *pass, struct step step, enum pass_kind kind)
{
	struct wide sums[LONG_STEP_VECTORS];

	fold(pass, step, kind, sums);
	if (kind == PASS_UPDATE || step.alternate || pass->output_count) {
		finish(pass, step, kind, sums);
		store_outputs(pass, step, sums);
	} else {
		for_each_vector(v, step) store_carry(pass->carry, step, v, sums[v]);
	}
}

/* ---- A pass --------------------------------------------------------------------------------- */

/* The first four are constants. */
ALWAYS_INLINE void run_steps_as(uint32_t dtype, bool alternate, enum pass_kind kind, size_t ahead,
				const struct sum_pass *restrict pass, struct store_plan plan)
{
	const size_t vectors =
		kind != PASS_SUM || dtype_is_half(dtype) ? STEP_VECTORS : LONG_STEP_VECTORS;
	const size_t step_bytes = vectors * VECTOR_BYTES;
	size_t total = pass->count * dtype_size(dtype);

	for (size_t offset = 0; offset < total;) {
		size_t left = (offset < plan.head ? plan.head : total) - offset;

		if (left < step_bytes || (kind == PASS_UPDATE && is_single_stepped(pass->update))) {
			size_t bytes = min_u64(left, VECTOR_BYTES);

			run_step(pass, (struct step){dtype, alternate, 1, bytes, offset, 0, 0},
				 kind);
			offset += bytes;
			continue;
		}
		for (; total - offset >= step_bytes; offset += step_bytes)
			run_step(pass,
				 (struct step){dtype, alternate, vectors, VECTOR_BYTES, offset,
					       plan.streaming, ahead},
				 kind);
	}
	if (plan.streaming)
		fence_streaming();
}

ALWAYS_INLINE void run_steps(uint32_t dtype, enum pass_kind kind, const struct sum_pass *pass,
			     struct store_plan plan)
{
	/* Widening bf16 needs no shuffle unless an array of f32 must have the elements in order. */
	if (dtype == KVL_BF16 && kind == PASS_SUM && !pass->resume && pass->output_count)
		run_steps_as(dtype, true, PASS_SUM, SUM_PREFETCH_BYTES, pass, plan);
	else
		run_steps_as(dtype, false, kind, SUM_PREFETCH_BYTES, pass, plan);
}

static void run_pass(const struct sum_pass *pass, struct store_plan plan)
{
	switch (pass->dtype) {
	case KVL_F32:
		run_steps(KVL_F32, PASS_SUM, pass, plan);
		break;
	case KVL_F64:
		run_steps(KVL_F64, PASS_SUM, pass, plan);
		break;
	case KVL_F16:
		run_steps(KVL_F16, PASS_SUM, pass, plan);
		break;
	case KVL_BF16:
		run_steps(KVL_BF16, PASS_SUM, pass, plan);
		break;
	case KVL_I32:
		run_steps(KVL_I32, PASS_SUM, pass, plan);
		break;
	case KVL_I64:
		run_steps(KVL_I64, PASS_SUM, pass, plan);
		break;
	default: /* a wrapping sum is the same for i8 and u8 */
		run_steps(KVL_U8, PASS_SUM, pass, plan);
	}
}

static void run_update_pass(const struct sum_pass *pass, struct store_plan plan)
{
	/* A variable distance would slow large values, and a loop for every type the compiler. */
	if (pass->dtype == KVL_F32 && plan.scattered)
		run_steps_as(KVL_F32, false, PASS_UPDATE, 0, pass, (struct store_plan){0});
	else if (pass->dtype == KVL_F32)
		run_steps(KVL_F32, PASS_UPDATE, pass, plan);
	else if (pass->dtype == KVL_F64)
		run_steps(KVL_F64, PASS_UPDATE, pass, plan);
	else if (pass->dtype == KVL_F16)
		run_steps(KVL_F16, PASS_UPDATE, pass, plan);
	else
		run_steps(KVL_BF16, PASS_UPDATE, pass, plan);
}

static void run_reduction_pass(const struct sum_pass *pass, struct store_plan plan)
{
	switch (pass->dtype) {
	case KVL_F32:
		run_steps(KVL_F32, PASS_REDUCTION, pass, plan);
		break;
	case KVL_F64:
		run_steps(KVL_F64, PASS_REDUCTION, pass, plan);
		break;
	case KVL_F16:
		run_steps(KVL_F16, PASS_REDUCTION, pass, plan);
		break;
	case KVL_BF16:
		run_steps(KVL_BF16, PASS_REDUCTION, pass, plan);
		break;
	case KVL_I32:
		run_steps(KVL_I32, PASS_REDUCTION, pass, plan);
		break;
	case KVL_I64:
		run_steps(KVL_I64, PASS_REDUCTION, pass, plan);
		break;
	case KVL_I8:
		run_steps(KVL_I8, PASS_REDUCTION, pass, plan);
		break;
	default:
		run_steps(KVL_U8, PASS_REDUCTION, pass, plan);
	}
}
