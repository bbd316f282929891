/* A step, the few vectors that a pass has in registers at once: their arithmetic and memory. */
#pragma once

#include "sum/vector.h"

/* Enough to hide an addition's latency and the loops over inputs and outputs, and to fill lines. */
enum { STEP_VECTORS = 4 };
_Static_assert(CACHE_LINE <= STEP_VECTORS * VECTOR_BYTES, "a head is shorter than a whole step");
/* For plain sums of types that aren't widened. It would slow updaters on large values and rows. */
enum { LONG_STEP_VECTORS = 8 };

/* Unrolled, so that arrays of vectors live in registers. */
#define for_each_vector(v, step)                                                                   \
	_Pragma("GCC unroll 8") for (size_t v = 0; (v) < (step).vectors; (v)++)

struct step {
	uint32_t dtype;     /* a constant */
	bool alternate;     /* a constant: bf16 widens to its even and its odd elements */
	size_t vectors;     /* a constant; 1 at the ends */
	size_t bytes;       /* in each vector: fewer than VECTOR_BYTES only at the ends */
	size_t offset;      /* in bytes, into the inputs and outputs */
	unsigned streaming; /* as in the plan; 0 at the ends */
	size_t ahead;       /* a constant: how far beyond itself a whole step fetches */
};

/* ---- Arithmetic ----------------------------------------------------------------------------- */

/*
 * To nearest even, in the upper 16 bits. Instructions that do this flush denormals. It keeps a NaN
 * whose lower bits are 0, as they are in any that comes of adding and dividing bf16.
 */
ALWAYS_INLINE vector round_sum_to_bf16(vector bits)
{
	return bits + 0x7fff + (bits >> 16 & 1);
}

ALWAYS_INLINE vector round_to_bf16(vector bits)
{
	vector_i32 is_nan = (vector_i32)(bits & 0x7fffffff) > 0x7f800000;

	return choose(is_nan, bits | 0x00400000, round_sum_to_bf16(bits));
}

ALWAYS_INLINE struct wide widen(struct step step, vector value)
{
	if (step.dtype == KVL_F16)
		return widen_f16((const char *)&value);
	if (step.alternate)
		return (struct wide){value << 16, value & 0xffff0000};
	if (step.dtype == KVL_BF16)
		return unpack_upper(value);
	return (struct wide){.low = value};
}

ALWAYS_INLINE vector narrow(struct step step, struct wide value)
{
	if (step.dtype == KVL_F16)
		return narrow_f16(value);
	if (step.alternate)
		return round_sum_to_bf16(value.low) >> 16 |
		       (round_sum_to_bf16(value.high) & 0xffff0000);
	if (step.dtype == KVL_BF16)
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

/* Not memcpy, whose operands would be in memory until late, where a sanitizer guards each one. */
typedef vector unaligned_vector __attribute__((aligned(1), may_alias));

ALWAYS_INLINE vector load(const char *from, size_t bytes)
{
	if (bytes < VECTOR_BYTES)
		return load_partial(from, bytes);
	return *(const unaligned_vector *)from;
}

ALWAYS_INLINE void store(char *to, vector value, size_t bytes)
{
	if (bytes < VECTOR_BYTES)
		store_partial(to, value, bytes);
	else
		*(unaligned_vector *)to = value;
}

ALWAYS_INLINE size_t vector_offset(struct step step, size_t v)
{
	return step.offset + v * VECTOR_BYTES;
}

/* As an integer, since it may lie past the array's end, where a prefetch does no harm. */
ALWAYS_INLINE void prefetch_beyond(const char *array, size_t offset, size_t ahead)
{
	__builtin_prefetch((const void *)((uintptr_t)array + offset + ahead));
}

/*
 * Where a step is in an array. The compiler mustn't see through this, or it would keep an offset
 * for each vector, run out of registers, and spend most of the loop's instructions on addresses.
 */
ALWAYS_INLINE char *step_in(const void *array, struct step step)
{
	char *start = (char *)array + step.offset;

	__asm__("" : "+r"(start));
	return start;
}

/* `start` is from step_in. */
ALWAYS_INLINE struct wide load_input(const char *start, struct step step, size_t v)
{
	if (step.vectors > 1 && v * VECTOR_BYTES % CACHE_LINE == 0)
		prefetch_beyond(start, v * VECTOR_BYTES, step.ahead);
	if (step.dtype == KVL_F16 && step.vectors > 1)
		return widen_f16(start + v * VECTOR_BYTES);
	return widen(step, load(start + v * VECTOR_BYTES, step.bytes));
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
