/*
 * The primitives that an instruction set gives to loop.h. Other arithmetic is written
 * once, with the compiler's vector types.
 *
 * A variant defines VECTOR_BYTES, and VECTOR_HAS_MASKS or VECTOR_HAS_STREAMING if they apply,
 * before it includes loop.h. It then defines the functions that are only declared here.
 */
#pragma once

#include "sum/kernels.h"

typedef int8_t vector_i8 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t vector_u8 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vector_u16 __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vector_i32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vector_u32 __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t vector_i64 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t vector_u64 __attribute__((vector_size(VECTOR_BYTES)));
typedef float vector_f32 __attribute__((vector_size(VECTOR_BYTES)));
typedef double vector_f64 __attribute__((vector_size(VECTOR_BYTES)));

/* Bits of any type. A cast between vector types changes none of them. */
typedef vector_u32 vector;

/* A vector's elements in the type that they are summed in. Only f16 and bf16 reach `high`. */
struct wide {
	vector low, high;
};

/*
 * Between f16 and f32: to nearest even, denormals kept, and a NaN stays one. Widening reads a whole
 * vector from memory, where each half can be had without a shuffle.
 */
ALWAYS_INLINE struct wide widen_f16(const char *from);
ALWAYS_INLINE vector narrow_f16(struct wide floats);

/* Between 16-bit elements and the upper halves of 32-bit ones, whose lower halves become 0. */
ALWAYS_INLINE struct wide unpack_upper(vector halves);
ALWAYS_INLINE vector pack_upper(struct wide words);

/* Correctly rounded, never an estimate. */
ALWAYS_INLINE vector_f32 sqrt_f32(vector_f32 value);
ALWAYS_INLINE vector_f64 sqrt_f64(vector_f64 value);

/* These touch only the first `bytes`, fewer than VECTOR_BYTES. A load zeroes the rest. */
#ifdef VECTOR_HAS_MASKS
ALWAYS_INLINE vector load_partial(const char *from, size_t bytes);
ALWAYS_INLINE void store_partial(char *to, vector value, size_t bytes);
#else
_Static_assert(VECTOR_BYTES == 16, "wider vectors need their own partial loads and stores");

/* Word by word if it can be: short rows are all ends, and a copy costs a call and a stall. */
static inline vector load_partial(const char *from, size_t bytes)
{
	uint32_t first, middle, last;
	vector value = {0};

	if (bytes == 0 || bytes % 4) {
		memcpy(&value, from, bytes);
		return value;
	}
	memcpy(&first, from, 4);
	memcpy(&middle, from + bytes / 8 * 4, 4);
	memcpy(&last, from + bytes - 4, 4);
	return (vector){first, bytes > 4 ? middle : 0, bytes > 8 ? last : 0, 0};
}

static inline void store_partial(char *to, vector value, size_t bytes)
{
	const char *from = (const char *)&value;

	if (bytes == 0 || bytes % 4) {
		memcpy(to, from, bytes);
		return;
	}
	memcpy(to, from, 4);
	memcpy(to + bytes / 8 * 4, from + bytes / 8 * 4, 4);
	memcpy(to + bytes - 4, from + bytes - 4, 4);
}
#endif

/* An aligned store that bypasses the cache, and the fence that orders it before later stores. */
#ifdef VECTOR_HAS_STREAMING
ALWAYS_INLINE void store_streaming(char *to, vector value);
ALWAYS_INLINE void fence_streaming(void);
#else
ALWAYS_INLINE void store_streaming(char *to, vector value)
{
	memcpy(to, &value, sizeof(value));
}

ALWAYS_INLINE void fence_streaming(void)
{
}
#endif

/* `mask` is a comparison's result: all ones or all zeros in each element. */
ALWAYS_INLINE vector choose(vector_i32 mask, vector if_set, vector if_clear)
{
	return ((vector)mask & if_set) | (~(vector)mask & if_clear);
}
