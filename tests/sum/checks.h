/* What every variant must pass. It needs no test framework, so that it can be cross-compiled. */
#pragma once

#include "sum/sum.h"

struct check {
	const char *name;
	/* 0, or a negative errno with the reason in kvl_error(). */
	int (*run)(const struct sum_kernels *kernels);
};

enum { CHECK_COUNT = 9 };
extern const struct check checks[CHECK_COUNT];

/* In examples.c. */
int check_examples(const struct sum_kernels *kernels);
int check_fp_environment_reset(const struct sum_kernels *kernels);
