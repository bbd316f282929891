/* Sums for many scattered rows of one width, each of which updates its row in place. */
#pragma once

#include "sum/sum.h"

/* A row's inputs are summed in the order of their list. */
struct row_input {
	const char *row;
	const struct row_input *next;
};

/* What a row lacks is NULL, and all rows of a batch lack the same. */
struct sum_row {
	const struct row_input *inputs; /* at least one */
	void *value;
	float *master;
	void *state[MAX_STATES];
};

/* What the rows of a batch share. The fields are those of a pass. */
struct sum_rows {
	uint32_t dtype;
	size_t count; /* of elements in a row */
	void *carry;  /* for one row */
	uint32_t divisor;
	const struct update *update; /* if NULL, a row's sum is added to it */
	bool assigns;                /* or replaces it */
};

/* Each row gets the bits that passes would give it. No two may overlap. */
void kvi_sum_rows(const struct sum_kernels *kernels, const struct sum_rows *batch,
		  const struct sum_row *rows, size_t count);

/*
 * Makes `pass` the last of these inputs' sum, by running those that come before it into its carry.
 * It must have no outputs yet.
 */
static inline void sum_take_inputs(const struct sum_kernels *kernels, struct sum_pass *pass,
				   const struct row_input *input)
{
	unsigned outputs = pass->output_count, count = 0;

	pass->resume = false;
	for (; input; input = input->next) {
		if (count == SUM_MAX_INPUTS) {
			pass->input_count = count;
			pass->output_count = count = 0;
			kvi_sum_run(kernels, pass);
			pass->output_count = outputs;
			pass->resume = true;
		}
		pass->inputs[count++] = input->row;
	}
	pass->input_count = count;
}
