/* AVX2 with F16C. */
#include <immintrin.h>

#define VECTOR_BYTES 32
#define VECTOR_HAS_MASKS
#define VECTOR_HAS_STREAMING
#include "sum/row_loop.h"

ALWAYS_INLINE struct wide widen_f16(const char *from)
{
	return (struct wide){(vector)_mm256_cvtph_ps(_mm_loadu_si128((const void *)from)),
			     (vector)_mm256_cvtph_ps(_mm_loadu_si128((const void *)(from + 16)))};
}

ALWAYS_INLINE vector narrow_f16(struct wide floats)
{
	return (vector)_mm256_set_m128i(
		_mm256_cvtps_ph((__m256)floats.high, _MM_FROUND_TO_NEAREST_INT),
		_mm256_cvtps_ph((__m256)floats.low, _MM_FROUND_TO_NEAREST_INT));
}

/* Packing and unpacking work within each 128 bits; this puts the quarters back in order. */
ALWAYS_INLINE __m256i swap_middle_quarters(__m256i value)
{
	return _mm256_permute4x64_epi64(value, _MM_SHUFFLE(3, 1, 2, 0));
}

ALWAYS_INLINE struct wide unpack_upper(vector halves)
{
	__m256i swapped = swap_middle_quarters((__m256i)halves), zero = _mm256_setzero_si256();

	return (struct wide){(vector)_mm256_unpacklo_epi16(zero, swapped),
			     (vector)_mm256_unpackhi_epi16(zero, swapped)};
}

ALWAYS_INLINE vector pack_upper(struct wide words)
{
	return (vector)swap_middle_quarters(
		_mm256_packus_epi32((__m256i)(words.low >> 16), (__m256i)(words.high >> 16)));
}

/*
 * Masks select whole words, so the ends of narrower types may have to be copied. So must an end if
 * its vector may reach another page: AMD lets a word that is masked off fault, and QEMU's do.
 */
ALWAYS_INLINE bool can_mask(const char *start, size_t bytes)
{
	const size_t page = 4096;

	return bytes && bytes % sizeof(int) == 0 && (uintptr_t)start % page <= page - VECTOR_BYTES;
}

ALWAYS_INLINE __m256i first_words(size_t bytes)
{
	return (__m256i)((vector_i32){0, 4, 8, 12, 16, 20, 24, 28} < (int32_t)bytes);
}

/* Not inline: there are hundreds of ends, and a copy is a call anyway. */
static __attribute__((noinline)) vector copy_in(const char *from, size_t bytes)
{
	vector value = {0};

	memcpy(&value, from, bytes);
	return value;
}

static __attribute__((noinline)) void copy_out(char *to, vector value, size_t bytes)
{
	memcpy(to, &value, bytes);
}

ALWAYS_INLINE vector load_partial(const char *from, size_t bytes)
{
	if (can_mask(from, bytes))
		return (vector)_mm256_maskload_epi32((const int *)from, first_words(bytes));
	return copy_in(from, bytes);
}

ALWAYS_INLINE void store_partial(char *to, vector value, size_t bytes)
{
	if (can_mask(to, bytes))
		_mm256_maskstore_epi32((int *)to, first_words(bytes), (__m256i)value);
	else
		copy_out(to, value, bytes);
}

ALWAYS_INLINE void store_streaming(char *to, vector value)
{
	_mm256_stream_si256((__m256i *)to, (__m256i)value);
}

ALWAYS_INLINE void fence_streaming(void)
{
	_mm_sfence();
}

ALWAYS_INLINE vector_f32 sqrt_f32(vector_f32 value)
{
	return _mm256_sqrt_ps(value);
}

ALWAYS_INLINE vector_f64 sqrt_f64(vector_f64 value)
{
	return _mm256_sqrt_pd(value);
}

const struct sum_kernels kvi_sum_avx2 = SUM_KERNELS(ISA_AVX2);
