/* No intrinsics: the compiler maps these vectors to whatever the baseline processor has. */
#include <math.h>

#define VECTOR_BYTES 16
#include "sum/row_loop.h"

/* Magnitudes as the bits of an f32, and how an f16's fields move to become them. */
enum {
	F32_INFINITY = 255 << 23,
	F32_TWO_TO_16 = (127 + 16) << 23,       /* beyond every finite f16 */
	F32_TWO_TO_MINUS_14 = (127 - 14) << 23, /* the least normal f16 */
	F32_ONE_HALF = (127 - 1) << 23,
	EXPONENT_REBIAS = (127 - 15) << 23,
	EXTRA_FRACTION_BITS = 23 - 10,
};

/* A struct wide as one vector, so that a conversion can go between it and a vector of halves. */
union words {
	struct wide wide;
	uint32_t all __attribute__((vector_size(2 * VECTOR_BYTES)));
};

ALWAYS_INLINE struct wide unpack_upper(vector halves)
{
	union words words;

	words.all = __builtin_convertvector((vector_u16)halves, __typeof__(words.all));
	return (struct wide){words.wide.low << 16, words.wide.high << 16};
}

ALWAYS_INLINE vector pack_upper(struct wide words)
{
	union words shifted = {.wide = {words.low >> 16, words.high >> 16}};

	return (vector) __builtin_convertvector(shifted.all, vector_u16);
}

/* Here and below, each f16 is in the upper half of a word. */
ALWAYS_INLINE vector f16_to_f32(vector halves)
{
	vector normal = ((halves & 0x7fff0000) >> (16 - EXTRA_FRACTION_BITS)) + EXPONENT_REBIAS;
	/* Give a denormal the implicit one that it lacks, and subtract that again. */
	vector denormal = (vector)((vector_f32)(normal + (1 << 23)) - 0x1p-14f);
	vector bits = choose((vector_i32)normal < F32_TWO_TO_MINUS_14, denormal, normal);

	bits = choose((vector_i32)normal >= F32_TWO_TO_16, normal | F32_INFINITY, bits);
	return bits | (halves & 0x80000000);
}

ALWAYS_INLINE vector f32_to_f16(vector floats)
{
	vector magnitude = floats & 0x7fffffff;
	vector odd = magnitude >> EXTRA_FRACTION_BITS & 1;
	vector normal = (magnitude - EXPONENT_REBIAS + 0xfff + odd) >> EXTRA_FRACTION_BITS;
	/* The last place of 0.5 is that of a denormal f16, so this addition does the rounding. */
	vector denormal = (vector)((vector_f32)magnitude + 0.5f) - F32_ONE_HALF;
	vector quiet = (vector)((vector_i32)magnitude > F32_INFINITY) & 0x0200;
	vector bits = choose((vector_i32)magnitude < F32_TWO_TO_MINUS_14, denormal, normal);

	bits = choose((vector_i32)magnitude >= F32_TWO_TO_16, quiet | 0x7c00, bits);
	return bits << 16 | (floats & 0x80000000);
}

ALWAYS_INLINE struct wide widen_f16(const char *from)
{
	struct wide words = unpack_upper(load(from, VECTOR_BYTES));

	return (struct wide){f16_to_f32(words.low), f16_to_f32(words.high)};
}

ALWAYS_INLINE vector narrow_f16(struct wide floats)
{
	return pack_upper((struct wide){f32_to_f16(floats.low), f32_to_f16(floats.high)});
}

ALWAYS_INLINE vector_f32 sqrt_f32(vector_f32 value)
{
	return (vector_f32){sqrtf(value[0]), sqrtf(value[1]), sqrtf(value[2]), sqrtf(value[3])};
}

ALWAYS_INLINE vector_f64 sqrt_f64(vector_f64 value)
{
	return (vector_f64){sqrt(value[0]), sqrt(value[1])};
}

const struct sum_kernels kvi_sum_portable = SUM_KERNELS(ISA_PORTABLE);
