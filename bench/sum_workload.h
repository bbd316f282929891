/* The sum benchmark's data, and the ways in which it goes through them. */
#pragma once

#include "sum/sum.h"
#include "support/base.h"

typedef void saxpy_function(int count, float factor, const float *x, int x_stride, float *y,
			    int y_stride);

struct sum_spec {
	int inputs;
	uint64_t size; /* of each */
	uint32_t dtype;
	const struct sum_kernels *kernels;
	saxpy_function *saxpy; /* NULL: no such yardstick */
	const char *update;    /* NULL, or the name of `updater` */
	struct updater updater;
};

struct sum_workload {
	struct sum_spec spec;
	char **inputs;
	char *output, *saxpy_output, *carry;
	char *weights, *state[MAX_STATES]; /* for an update */
	uint64_t steps;                    /* that they have taken */
};

/* OpenBLAS's, on one thread; NULL, with kvl_error() set, if it isn't installed. */
saxpy_function *load_saxpy(void);

/* Close it even if this fails. */
int sum_workload_open(struct sum_workload *work, const struct sum_spec *spec);
void sum_workload_close(struct sum_workload *work);

void sum_with_kernels(struct sum_workload *work);
void sum_and_update(struct sum_workload *work);
void sum_with_saxpy(struct sum_workload *work);
void read_inputs(struct sum_workload *work);

/* Whether all that ran have left the right result. It overwrites the weights. */
bool sum_workload_verify(struct sum_workload *work);
