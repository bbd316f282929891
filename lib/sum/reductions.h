/* The reductions other than sums: minimum, maximum, product and the bitwise ones. */
#pragma once

#include <math.h>

#include "sum/step.h"

/* `dtype` is a constant. The result is all ones in each element where a is less than b. */
ALWAYS_INLINE vector less(uint32_t dtype, vector a, vector b)
{
	switch (dtype) {
	case KVL_F64:
		return (vector)((vector_f64)a < (vector_f64)b);
	case KVL_I64:
		return (vector)((vector_i64)a < (vector_i64)b);
	case KVL_I32:
		return (vector)((vector_i32)a < (vector_i32)b);
	case KVL_I8:
		return (vector)((vector_i8)a < (vector_i8)b);
	case KVL_U8:
		return (vector)((vector_u8)a < (vector_u8)b);
	default:
		return (vector)((vector_f32)a < (vector_f32)b);
	}
}

/*
 * As in IEEE 754-2019, which the processors' own instructions don't all follow. Where neither float
 * is less, their bits are joined: that makes -0 of two zeros that differ, and keeps a NaN one.
 */
ALWAYS_INLINE vector minimum(uint32_t dtype, vector a, vector b)
{
	if (dtype_is_integer(dtype))
		return choose((vector_i32)less(dtype, b, a), b, a);
	return (a & ~less(dtype, b, a)) | (b & ~less(dtype, a, b));
}

ALWAYS_INLINE vector negate_floats(uint32_t dtype, vector value)
{
	return dtype == KVL_F64 ? (vector)(-(vector_f64)value) : (vector)(-(vector_f32)value);
}

ALWAYS_INLINE vector maximum(uint32_t dtype, vector a, vector b)
{
	if (dtype_is_integer(dtype))
		return choose((vector_i32)less(dtype, a, b), b, a);
	return negate_floats(dtype,
			     minimum(dtype, negate_floats(dtype, a), negate_floats(dtype, b)));
}

ALWAYS_INLINE vector product(uint32_t dtype, vector a, vector b)
{
	switch (dtype) {
	case KVL_F64:
		return (vector)((vector_f64)a * (vector_f64)b);
	case KVL_I64:
		return (vector)((vector_u64)a * (vector_u64)b);
	case KVL_I32:
		return a * b;
	case KVL_I8:
	case KVL_U8:
		return (vector)((vector_u8)a * (vector_u8)b);
	default:
		return (vector)((vector_f32)a * (vector_f32)b);
	}
}

/* Both of the first two are constants. */
ALWAYS_INLINE vector reduce_vectors(uint32_t reduce, uint32_t dtype, vector a, vector b)
{
	switch (reduce) {
	case KVL_REDUCE_MIN:
		return minimum(dtype, a, b);
	case KVL_REDUCE_MAX:
		return maximum(dtype, a, b);
	case KVL_REDUCE_AND:
		return a & b;
	case KVL_REDUCE_OR:
		return a | b;
	case KVL_REDUCE_XOR:
		return a ^ b;
	default:
		return product(dtype, a, b);
	}
}

ALWAYS_INLINE void reduce_step_as(uint32_t reduce, struct step step, struct wide *results,
				  const struct wide *values)
{
	for_each_vector(v, step)
	{
		results[v].low = reduce_vectors(reduce, step.dtype, results[v].low, values[v].low);
		if (dtype_is_half(step.dtype))
			results[v].high =
				reduce_vectors(reduce, step.dtype, results[v].high, values[v].high);
	}
}

/*
 * A step's vectors share the branch, so that all these reductions can share a loop for each type.
 */
ALWAYS_INLINE void reduce_input(uint32_t reduce, struct step step, struct wide *results,
				const char *input)
{
	struct wide values[STEP_VECTORS];

	for_each_vector(v, step) values[v] = load_input(input, step, v);
	if (reduce == KVL_REDUCE_MIN)
		reduce_step_as(KVL_REDUCE_MIN, step, results, values);
	else if (reduce == KVL_REDUCE_MAX)
		reduce_step_as(KVL_REDUCE_MAX, step, results, values);
	else if (reduce == KVL_REDUCE_PRODUCT || !dtype_is_integer(step.dtype))
		reduce_step_as(KVL_REDUCE_PRODUCT, step, results, values);
	else if (reduce == KVL_REDUCE_AND)
		reduce_step_as(KVL_REDUCE_AND, step, results, values);
	else if (reduce == KVL_REDUCE_OR)
		reduce_step_as(KVL_REDUCE_OR, step, results, values);
	else
		reduce_step_as(KVL_REDUCE_XOR, step, results, values);
}

/* Processors and conversions differ in the sign and the payload that they give a NaN. */
ALWAYS_INLINE vector unify_nans(uint32_t dtype, vector value)
{
	if (dtype == KVL_F64)
		return choose((vector_i32)((vector_f64)value <= (double)INFINITY), value,
			      (vector)((vector_u64){0} + UINT64_C(0x7ff8000000000000)));
	return choose((vector_f32)value <= INFINITY, value, (vector){0} + 0x7fc00000);
}

ALWAYS_INLINE void finish_reduction(struct step step, struct wide *results)
{
	if (dtype_is_integer(step.dtype))
		return;
	for_each_vector(v, step)
	{
		results[v].low = unify_nans(step.dtype, results[v].low);
		if (dtype_is_half(step.dtype))
			results[v].high = unify_nans(step.dtype, results[v].high);
	}
}
