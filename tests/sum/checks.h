/* What every variant must pass. It needs no test framework, so that it can be cross-compiled. */
#pragma once

#include "sum/sum.h"

struct check {
	const char *name;
	/* 0, or a negative errno with the reason in kvl_error(). */
	int (*run)(const struct sum_kernels *kernels);
};

enum { CHECK_COUNT = 18 };
extern const struct check checks[CHECK_COUNT];

/* In examples.c. */
int check_examples(const struct sum_kernels *kernels);
int check_fp_environment_reset(const struct sum_kernels *kernels);
int check_guest(const struct sum_kernels *kernels);

/* In updates.c. */
int check_training(const struct sum_kernels *kernels);
int check_nan_gradients(const struct sum_kernels *kernels);
int check_small_updates(const struct sum_kernels *kernels);
int check_update_bits(const struct sum_kernels *kernels);

/* In rows.c. */
int check_rows(const struct sum_kernels *kernels);

/* In encodings.c. */
int check_conversions(const struct sum_kernels *kernels);
int check_two_bit(const struct sum_kernels *kernels);
