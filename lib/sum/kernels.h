/* What the files of this folder share. */
#pragma once

#include "base/dtype.h"
#include "sum/rows.h"

/*
 * Forced, so that a constant type or vector count selects its code at compile time. A debug build
 * drops no dead branch, and would need gigabytes to compile all the copies.
 */
#ifdef __OPTIMIZE__
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#else
#define ALWAYS_INLINE static inline
#endif

/* How one pass writes its outputs. */
struct store_plan {
	size_t head;        /* bytes before the first whole cache line */
	unsigned streaming; /* bit i: output i is aligned after the head, and bypasses the cache */
	bool scattered; /* it is a short row, and what follows its arrays isn't worth fetching */
};

typedef void sum_kernel(const struct sum_pass *pass, struct store_plan plan);

struct sum_kernels {
	enum isa isa;
	/* Any pass of a sum or a mean, but for an integer mean or an update. */
	sum_kernel *run;
	/* The last pass of a floating-point sum that has an update. */
	sum_kernel *run_update;
	/* The same for FORMULA_ROWWISE_ADAGRAD. */
	sum_kernel *run_rowwise;
	/* A pass whose `reduce` is set. */
	sum_kernel *run_reduction;
	/* As kvi_sum_rows, for one row or more. */
	void (*run_rows)(const struct sum_kernels *kernels, const struct sum_rows *batch,
			 const struct sum_row *rows, size_t count);
	void (*pack_2bit)(uint8_t *packed, const char *values, const float *residual,
			  float *next_residual, float threshold, size_t count);
	void (*unpack_2bit)(float *values, const uint8_t *packed, float threshold, size_t count);
};

extern const struct sum_kernels kvi_sum_portable, kvi_sum_avx2, kvi_sum_avx512, kvi_sum_neon;

void kvi_sum_integer_mean(const struct sum_pass *pass, struct store_plan plan);

sum_kernel *kvi_sum_kernel_for(const struct sum_kernels *kernels, const struct sum_pass *pass);

static inline bool dtype_is_half(uint32_t dtype)
{
	return dtype == KVL_F16 || dtype == KVL_BF16;
}

static inline bool dtype_is_integer(uint32_t dtype)
{
	return dtype == KVL_I32 || dtype == KVL_I64 || dtype == KVL_I8 || dtype == KVL_U8;
}

/* An exact sum of bytes fits in 32 bits up to 2^23 inputs; wider integers double. */
static inline size_t exact_sum_size(uint32_t dtype)
{
	return dtype_size(dtype) == 1 ? sizeof(int32_t) : 2 * dtype_size(dtype);
}
