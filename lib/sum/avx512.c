/* AVX-512 F and BW. */
#include <immintrin.h>

#define VECTOR_BYTES 64
#define VECTOR_HAS_MASKS
#define VECTOR_HAS_STREAMING
#include "sum/row_loop.h"

ALWAYS_INLINE struct wide widen_f16(const char *from)
{
	return (struct wide){
		(vector)_mm512_cvtph_ps(_mm256_loadu_si256((const void *)from)),
		(vector)_mm512_cvtph_ps(_mm256_loadu_si256((const void *)(from + 32)))};
}

ALWAYS_INLINE vector narrow_f16(struct wide floats)
{
	__m256i low = _mm512_cvtps_ph((__m512)floats.low, _MM_FROUND_TO_NEAREST_INT);
	__m256i high = _mm512_cvtps_ph((__m512)floats.high, _MM_FROUND_TO_NEAREST_INT);

	return (vector)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

/* Packing and unpacking work within each 128 bits, so the eighths are reordered around them. */
ALWAYS_INLINE struct wide unpack_upper(vector halves)
{
	__m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), zero = _mm512_setzero_si512();
	__m512i spread = _mm512_permutexvar_epi64(order, (__m512i)halves);

	return (struct wide){(vector)_mm512_unpacklo_epi16(zero, spread),
			     (vector)_mm512_unpackhi_epi16(zero, spread)};
}

ALWAYS_INLINE vector pack_upper(struct wide words)
{
	__m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
	__m512i packed =
		_mm512_packus_epi32((__m512i)(words.low >> 16), (__m512i)(words.high >> 16));

	return (vector)_mm512_permutexvar_epi64(order, packed);
}

ALWAYS_INLINE __mmask64 first_bytes(size_t bytes)
{
	return (UINT64_C(1) << bytes) - 1;
}

ALWAYS_INLINE vector load_partial(const char *from, size_t bytes)
{
	return (vector)_mm512_maskz_loadu_epi8(first_bytes(bytes), from);
}

ALWAYS_INLINE void store_partial(char *to, vector value, size_t bytes)
{
	_mm512_mask_storeu_epi8(to, first_bytes(bytes), (__m512i)value);
}

ALWAYS_INLINE void store_streaming(char *to, vector value)
{
	_mm512_stream_si512((void *)to, (__m512i)value);
}

ALWAYS_INLINE void fence_streaming(void)
{
	_mm_sfence();
}

ALWAYS_INLINE vector_f32 sqrt_f32(vector_f32 value)
{
	return _mm512_sqrt_ps(value);
}

ALWAYS_INLINE vector_f64 sqrt_f64(vector_f64 value)
{
	return _mm512_sqrt_pd(value);
}

const struct sum_kernels kvi_sum_avx512 = SUM_KERNELS(ISA_AVX512);
