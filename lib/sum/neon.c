/* NEON on AArch64. It doesn't stream: STNP is only a hint, and cores detect write streams. */
#include <arm_neon.h>

#define VECTOR_BYTES 16
#include "sum/row_loop.h"

ALWAYS_INLINE struct wide widen_f16(const char *from)
{
	vector halves = load(from, VECTOR_BYTES);

	return (struct wide){(vector)vcvt_f32_f16(vget_low_f16((float16x8_t)halves)),
			     (vector)vcvt_high_f32_f16((float16x8_t)halves)};
}

ALWAYS_INLINE vector narrow_f16(struct wide floats)
{
	return (vector)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)floats.low),
					 (float32x4_t)floats.high);
}

ALWAYS_INLINE struct wide unpack_upper(vector halves)
{
	return (struct wide){(vector)vshll_n_u16(vget_low_u16((uint16x8_t)halves), 16),
			     (vector)vshll_high_n_u16((uint16x8_t)halves, 16)};
}

ALWAYS_INLINE vector pack_upper(struct wide words)
{
	return (vector)vuzp2q_u16((uint16x8_t)words.low, (uint16x8_t)words.high);
}

ALWAYS_INLINE vector_f32 sqrt_f32(vector_f32 value)
{
	return vsqrtq_f32(value);
}

ALWAYS_INLINE vector_f64 sqrt_f64(vector_f64 value)
{
	return vsqrtq_f64(value);
}

const struct sum_kernels kvi_sum_neon = SUM_KERNELS(ISA_NEON);
