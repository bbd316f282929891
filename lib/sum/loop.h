/*
 * The summing loop, which each variant compiles for its own vectors.
 *
 * A pass advances in steps. A step folds a few vectors of every input in registers, finishes them
 * and stores them; it reads all that it needs before it writes, so outputs may alias inputs. The
 * ragged ends are steps of one partial vector, and so share the arithmetic of the rest.
 */
#pragma once

#include "sum/vector.h"

/* Enough to hide an addition's latency and the loops over inputs and outputs, and to fill lines. */
enum { STEP_VECTORS = 4, STEP_BYTES = STEP_VECTORS * VECTOR_BYTES };
_Static_assert(STEP_BYTES >= CACHE_LINE, "a head must be shorter than a whole step");

/* Processors' own prefetchers stop at each page boundary. */
enum { PREFETCH_DISTANCE = 1024 };

/* Unrolled, so that arrays of vectors live in registers. */
#define for_each_vector(v, step)                                                                   \
	_Pragma("GCC unroll 4") for (size_t v = 0; (v) < (step).vectors; (v)++)

struct step {
	uint32_t dtype;     /* a constant */
	size_t vectors;     /* a constant: STEP_VECTORS, or 1 at the ends */
	size_t bytes;       /* in each vector: fewer than VECTOR_BYTES only at the ends */
	size_t offset;      /* in bytes, into the inputs and outputs */
	unsigned streaming; /* as in the plan; 0 at the ends */
};

/* ---- Arithmetic ----------------------------------------------------------------------------- */

/* To nearest even, in the upper 16 bits. Instructions that do this flush denormals. */
ALWAYS_INLINE vector round_to_bf16(vector bits)
{
	vector_i32 is_nan = (vector_i32)(bits & 0x7fffffff) > 0x7f800000;

	return choose(is_nan, bits | 0x00400000, bits + 0x7fff + (bits >> 16 & 1));
}

ALWAYS_INLINE struct wide widen(uint32_t dtype, vector value)
{
	if (dtype == KVL_F16)
		return widen_f16(value);
	if (dtype == KVL_BF16)
		return unpack_upper(value);
	return (struct wide){.low = value};
}

ALWAYS_INLINE vector narrow(uint32_t dtype, struct wide value)
{
	if (dtype == KVL_F16)
		return narrow_f16(value);
	if (dtype == KVL_BF16)
		return pack_upper(
			(struct wide){round_to_bf16(value.low), round_to_bf16(value.high)});
	return value.low;
}

ALWAYS_INLINE vector add_vectors(uint32_t dtype, vector a, vector b)
{
	switch (dtype) {
	case KVL_F64:
		return (vector)((vector_f64)a + (vector_f64)b);
	case KVL_I64:
		return (vector)((vector_u64)a + (vector_u64)b);
	case KVL_I32:
		return a + b;
	case KVL_U8:
		return (vector)((vector_u8)a + (vector_u8)b);
	default:
		return (vector)((vector_f32)a + (vector_f32)b);
	}
}

ALWAYS_INLINE struct wide add(uint32_t dtype, struct wide a, struct wide b)
{
	a.low = add_vectors(dtype, a.low, b.low);
	if (dtype_is_half(dtype))
		a.high = add_vectors(dtype, a.high, b.high);
	return a;
}

ALWAYS_INLINE struct wide divide(uint32_t dtype, struct wide sum, uint32_t divisor)
{
	if (dtype == KVL_F64)
		sum.low = (vector)((vector_f64)sum.low / (double)divisor);
	else
		sum.low = (vector)((vector_f32)sum.low / (float)divisor);
	if (dtype_is_half(dtype))
		sum.high = (vector)((vector_f32)sum.high / (float)divisor);
	return sum;
}

/* ---- Memory --------------------------------------------------------------------------------- */

ALWAYS_INLINE vector load(const char *from, size_t bytes)
{
	vector value;

	if (bytes < VECTOR_BYTES)
		return load_partial(from, bytes);
	memcpy(&value, from, sizeof(value));
	return value;
}

ALWAYS_INLINE void store(char *to, vector value, size_t bytes)
{
	if (bytes < VECTOR_BYTES)
		store_partial(to, value, bytes);
	else
		memcpy(to, &value, sizeof(value));
}

ALWAYS_INLINE size_t vector_offset(struct step step, size_t v)
{
	return step.offset + v * VECTOR_BYTES;
}

ALWAYS_INLINE struct wide load_input(const char *input, struct step step, size_t v)
{
	size_t offset = vector_offset(step, v);

	/* As an integer, since it may lie past the input's end, where a prefetch does no harm. */
	if (step.vectors > 1 && v * VECTOR_BYTES % CACHE_LINE == 0)
		__builtin_prefetch((const void *)((uintptr_t)input + offset + PREFETCH_DISTANCE));
	return widen(step.dtype, load(input + offset, step.bytes));
}

/* The carry is a plain array of the wide type, so passes needn't agree on where steps begin. */
ALWAYS_INLINE struct wide load_carry(const char *carry, struct step step, size_t v)
{
	if (!dtype_is_half(step.dtype))
		return (struct wide){.low = load(carry + vector_offset(step, v), step.bytes)};

	const char *from = carry + 2 * vector_offset(step, v);
	size_t low_bytes = min_u64(2 * step.bytes, VECTOR_BYTES);

	return (struct wide){load(from, low_bytes),
			     load(from + low_bytes, 2 * step.bytes - low_bytes)};
}

ALWAYS_INLINE void store_carry(char *carry, struct step step, size_t v, struct wide sum)
{
	if (!dtype_is_half(step.dtype)) {
		store(carry + vector_offset(step, v), sum.low, step.bytes);
		return;
	}

	char *to = carry + 2 * vector_offset(step, v);
	size_t low_bytes = min_u64(2 * step.bytes, VECTOR_BYTES);

	store(to, sum.low, low_bytes);
	store(to + low_bytes, sum.high, 2 * step.bytes - low_bytes);
}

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
ALWAYS_INLINE void finish(const struct sum_pass *pass, struct step step, struct wide *sums)
{
	if (!dtype_is_integer(step.dtype) && pass->divisor > 1) {
		for_each_vector(v, step) sums[v] = divide(step.dtype, sums[v], pass->divisor);
	}
	if (pass->base) {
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

ALWAYS_INLINE void run_step(const struct sum_pass *pass, struct step step)
{
	struct wide sums[STEP_VECTORS];

	fold(pass, step, sums);
	if (pass->output_count) {
		finish(pass, step, sums);
		store_outputs(pass, step, sums);
	} else {
		for_each_vector(v, step) store_carry(pass->carry, step, v, sums[v]);
	}
}

/* ---- A pass --------------------------------------------------------------------------------- */

ALWAYS_INLINE void run_steps(uint32_t dtype, const struct sum_pass *restrict pass,
			     struct store_plan plan)
{
	size_t total = pass->count * dtype_size(dtype);

	for (size_t offset = 0; offset < total;) {
		size_t left = (offset < plan.head ? plan.head : total) - offset;

		if (left < STEP_BYTES) {
			size_t bytes = min_u64(left, VECTOR_BYTES);

			run_step(pass, (struct step){dtype, 1, bytes, offset, 0});
			offset += bytes;
			continue;
		}
		for (; total - offset >= STEP_BYTES; offset += STEP_BYTES)
			run_step(pass, (struct step){dtype, STEP_VECTORS, VECTOR_BYTES, offset,
						     plan.streaming});
	}
	if (plan.streaming)
		fence_streaming();
}

static void run_pass(const struct sum_pass *pass, struct store_plan plan)
{
	switch (pass->dtype) {
	case KVL_F32:
		run_steps(KVL_F32, pass, plan);
		break;
	case KVL_F64:
		run_steps(KVL_F64, pass, plan);
		break;
	case KVL_F16:
		run_steps(KVL_F16, pass, plan);
		break;
	case KVL_BF16:
		run_steps(KVL_BF16, pass, plan);
		break;
	case KVL_I32:
		run_steps(KVL_I32, pass, plan);
		break;
	case KVL_I64:
		run_steps(KVL_I64, pass, plan);
		break;
	default: /* a wrapping sum is the same for i8 and u8 */
		run_steps(KVL_U8, pass, plan);
	}
}
