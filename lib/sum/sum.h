/*
 * Fused many-input sums. A sum of any number of inputs is a sequence of passes of at most
 * SUM_MAX_INPUTS, folded strictly left to right, so its bits depend on the order of the inputs and
 * on nothing else: not on the grouping into passes, and not on the instruction set.
 */
#pragma once

#include "base/options.h"
#include "sum/update.h"

enum { SUM_MAX_INPUTS = 8, SUM_MAX_OUTPUTS = 9 };
/* How far ahead a pass fetches. Processors' own prefetchers stop at each page boundary. */
enum { SUM_PREFETCH_BYTES = 512 };

/*
 * No pointer needs any alignment. An output may be exactly an input or the base; nothing else may
 * overlap.
 */
struct sum_pass {
	uint32_t dtype;
	/*
	 * 0 for a sum or a mean. Else KVL_REDUCE_MIN or a later one, with no divisor, base or
	 * update; the bitwise ones are for integers only.
	 */
	uint32_t reduce;
	size_t count; /* of elements */

	const void *inputs[SUM_MAX_INPUTS];
	unsigned input_count; /* at least 1, unless the pass resumes */

	/* The partial sum between passes, in a wider type: kvi_sum_carry_size() per element. */
	void *carry;
	bool resume; /* start from the carry, not from the first input */

	/* 0 for a sum, else the mean's divisor. The same in every pass of one sum. */
	uint32_t divisor;

	/* A pass with no outputs leaves its sum in the carry. The last pass has some. */
	const void *base; /* if not NULL, the result is base + the sum or mean, rounded once */
	void *outputs[SUM_MAX_OUTPUTS];
	unsigned output_count;
	unsigned streaming; /* bit i: nobody reads output i soon, so it may bypass the cache */

	/*
	 * In the last pass of a floating-point sum: the result is then the updater's new weight,
	 * from the sum or mean as its gradient, unrounded, and from `master` or else `base` as the
	 * old one. A pass of row-wise Adagrad is a whole row. It needs a carry, has one output, and
	 * its state is one number.
	 */
	const struct update *update;
	float *master;  /* NULL, or a 16-bit value's f32 copy, which gets the result unrounded */
	void *state[2]; /* those that the updater uses: double for f64, and else float */
};

struct sum_kernels; /* one instruction set's */

/* ISA_AUTO gives the best that this CPU has; -ENOTSUP names what it lacks. */
int kvi_sum_select(enum isa isa, const struct sum_kernels **kernels);
enum isa kvi_sum_isa(const struct sum_kernels *kernels);

/* Streaming stores are ordered before later ordinary stores by the time this returns. */
void kvi_sum_run(const struct sum_kernels *kernels, const struct sum_pass *pass);

/* At most SUM_CARRY_FACTOR times the element's size. */
size_t kvi_sum_carry_size(uint32_t dtype, bool mean);
enum { SUM_CARRY_FACTOR = 4 };

/* Round to nearest, and keep denormals, on this thread: it may have inherited another mode. */
void kvi_sum_reset_fp_environment(void);
/*
 * kvi_sum_run on a thread of the program's, whose floating-point mode it neither uses nor changes.
 * Like any arithmetic, it may set the sticky flags of exceptions, but it never traps.
 */
void kvi_sum_run_as_guest(const struct sum_kernels *kernels, const struct sum_pass *pass);

/* Between f32 and any floating-point type, either way, rounding to nearest even. No overlap. */
void kvi_sum_convert(const struct sum_kernels *kernels, void *to, uint32_t to_dtype,
		     const void *from, uint32_t from_dtype, size_t count);

/*
 * 2-bit compression of f32. Element i is bits 2 * (i % 4) and up of byte i / 4: 1 for +threshold, 2
 * for -threshold, and 0 (or, from a peer, 3) for 0. Unused bits of the last byte are 0.
 *
 * What is still owed goes to `next_residual`, which may be `residual`. Where that would not be
 * finite, it is what was owed before.
 */
void kvi_sum_pack_2bit(const struct sum_kernels *kernels, uint8_t *packed, const void *values,
		       const float *residual, float *next_residual, float threshold, size_t count);
void kvi_sum_unpack_2bit(const struct sum_kernels *kernels, float *values, const uint8_t *packed,
			 float threshold, size_t count);
