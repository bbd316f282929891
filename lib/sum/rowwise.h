/*
 * Row-wise Adagrad, for a pass that is one row. It goes over the row twice: the gradients go to the
 * carry while their squares are summed, and the row's rate then turns them into weights.
 */
#pragma once

#include <math.h>

#include "sum/fold.h"
#include "sum/formulas.h"

/* ---- The row's rate ------------------------------------------------------------------------- */

/*
 * Whatever the size of a vector, there are 16 partial sums of f32 or 8 of f64, and element j goes
 * to sum j modulo that number. At the end the upper half of the sums is added to the lower half,
 * until one is left.
 */
enum { PARTIAL_BYTES = 64, PARTIAL_VECTORS = PARTIAL_BYTES / VECTOR_BYTES };

typedef float quarter_f32 __attribute__((vector_size(PARTIAL_BYTES / 4)));
typedef double quarter_f64 __attribute__((vector_size(PARTIAL_BYTES / 4)));

union partial_sums {
	vector vectors[PARTIAL_VECTORS];
	quarter_f32 f32[4];
	quarter_f64 f64[4];
};

/* The sums rotate, to stay in registers. Halving adds the same pairs wherever they stop. */
ALWAYS_INLINE void add_squares(uint32_t dtype, union partial_sums *sums, vector gradient)
{
	vector first = add_vectors(dtype, sums->vectors[0], square(dtype, gradient));

#pragma GCC unroll 4
	for (size_t i = 1; i < PARTIAL_VECTORS; i++)
		sums->vectors[i - 1] = sums->vectors[i];
	sums->vectors[PARTIAL_VECTORS - 1] = first;
}

/* Takes the mean of the squares into the row's state, and returns the rate that follows. */
ALWAYS_INLINE struct coefficient advance_row(uint32_t dtype, const struct update *update,
					     void *state, union partial_sums sums, size_t count)
{
	if (dtype == KVL_F64) {
		quarter_f64 left = (sums.f64[0] + sums.f64[2]) + (sums.f64[1] + sums.f64[3]);
		double h;

		memcpy(&h, state, sizeof(h));
		h = (h != 0 ? h : update->initial.f64) + (left[0] + left[1]) / (double)count;
		memcpy(state, &h, sizeof(h));
		return (struct coefficient){.f64 = update->rate.f64 /
						   (sqrt(h) + update->epsilon.f64)};
	}

	quarter_f32 left = (sums.f32[0] + sums.f32[2]) + (sums.f32[1] + sums.f32[3]);
	float h, total = (left[0] + left[2]) + (left[1] + left[3]);

	memcpy(&h, state, sizeof(h));
	h = (h != 0 ? h : update->initial.f32) + total / (float)count;
	memcpy(state, &h, sizeof(h));
	return (struct coefficient){.f32 = update->rate.f32 / (sqrtf(h) + update->epsilon.f32)};
}

/* ---- Steps of one vector -------------------------------------------------------------------- */

/* The elements that a short step lacks are zeros, and add nothing. */
ALWAYS_INLINE void measure_slice(const struct sum_pass *pass, const struct update *update,
				 struct step step, bool high, vector value,
				 union partial_sums *sums)
{
	struct slice slice = slice_of(step, high);
	vector weight;

	load_weights(pass, step, high, &weight);
	sums_to_gradients(update, slice, &weight, &value);
	add_squares(slice.dtype, sums, store_state(pass->carry, slice, 0, value));
}

ALWAYS_INLINE void measure_step(const struct sum_pass *pass, const struct update *update,
				struct step step, union partial_sums *sums)
{
	struct wide sum;

	fold(pass, step, PASS_UPDATE, &sum);
	if (pass->divisor > 1)
		sum = divide(step.dtype, sum, pass->divisor);
	measure_slice(pass, update, step, false, sum.low, sums);
	if (has_high_slice(step))
		measure_slice(pass, update, step, true, sum.high, sums);
}

ALWAYS_INLINE vector descend_slice(const struct sum_pass *pass, const struct update *update,
				   struct step step, bool high, const struct coefficient *rate)
{
	struct slice slice = slice_of(step, high);
	vector weight, value = load_state(pass->carry, slice, 0);

	load_weights(pass, step, high, &weight);
	directions_to_weights(update, rate, slice, &weight, &value);
	if (master_of(pass, step))
		store_state(master_of(pass, step), slice, 0, value);
	return value;
}

ALWAYS_INLINE void descend_step(const struct sum_pass *pass, const struct update *update,
				struct step step, const struct coefficient *rate)
{
	struct wide weights = {.low = descend_slice(pass, update, step, false, rate)};

	if (has_high_slice(step))
		weights.high = descend_slice(pass, update, step, true, rate);
	store(step_in(pass->outputs[0], step), narrow(step, weights), step.bytes);
}

/* ---- A row ---------------------------------------------------------------------------------- */

ALWAYS_INLINE struct step row_step(uint32_t dtype, size_t offset, size_t bytes)
{
	return (struct step){.dtype = dtype, .vectors = 1, .bytes = bytes, .offset = offset};
}

/* `dtype` is a constant. */
ALWAYS_INLINE void run_rowwise_as(uint32_t dtype, const struct sum_pass *restrict pass,
				  const struct update *restrict update)
{
	size_t total = pass->count * dtype_size(dtype);
	size_t rest = total % VECTOR_BYTES, whole = total - rest;
	union partial_sums sums = {0};

	for (size_t at = 0; at < whole; at += VECTOR_BYTES)
		measure_step(pass, update, row_step(dtype, at, VECTOR_BYTES), &sums);
	if (rest)
		measure_step(pass, update, row_step(dtype, whole, rest), &sums);

	const struct coefficient rate =
		advance_row(dtype, update, pass->state[0], sums, pass->count);

	for (size_t at = 0; at < whole; at += VECTOR_BYTES)
		descend_step(pass, update, row_step(dtype, at, VECTOR_BYTES), &rate);
	if (rest)
		descend_step(pass, update, row_step(dtype, whole, rest), &rate);
}

static void run_rowwise_pass(const struct sum_pass *pass, struct store_plan plan)
{
	(void)plan;
	if (pass->dtype == KVL_F32)
		run_rowwise_as(KVL_F32, pass, pass->update);
	else if (pass->dtype == KVL_F64)
		run_rowwise_as(KVL_F64, pass, pass->update);
	else if (pass->dtype == KVL_F16)
		run_rowwise_as(KVL_F16, pass, pass->update);
	else
		run_rowwise_as(KVL_BF16, pass, pass->update);
}
