/* Decides how a pass writes its outputs, and hands it to a kernel. */
#include "sum/kernels.h"

/* Below this, the extra step that aligns the stores and the fence cost more than they save. */
enum { PLANNED_MIN_BYTES = 4096 };

static size_t bytes_to_line(const void *pointer)
{
	return -(uintptr_t)pointer % CACHE_LINE;
}

/* An output that the pass also reads is in the cache already: streaming would only evict it. */
static bool is_read(const struct sum_pass *pass, const void *output)
{
	for (unsigned i = 0; i < pass->input_count; i++) {
		if (pass->inputs[i] == output)
			return true;
	}
	return pass->base == output;
}

/*
 * Steps can be aligned to one output only. That is the first that can stream, and those that share
 * its alignment stream with it; if none can, it is the first of all.
 */
static struct store_plan plan_stores(const struct sum_pass *pass)
{
	size_t element = dtype_size(pass->dtype);
	struct store_plan plan = {0};

	if (pass->count * element < PLANNED_MIN_BYTES)
		return plan;
	for (unsigned i = 0; i < pass->output_count; i++) {
		size_t head = bytes_to_line(pass->outputs[i]);
		bool streams = pass->streaming >> i & 1 && !is_read(pass, pass->outputs[i]);

		if (head & (element - 1))
			continue; /* its lines begin in the middle of elements */
		if (i == 0 || (streams && !plan.streaming))
			plan.head = head;
		if (streams && head == plan.head)
			plan.streaming |= 1u << i;
	}
	return plan;
}

sum_kernel *kvi_sum_kernel_for(const struct sum_kernels *kernels, const struct sum_pass *pass)
{
	if (pass->reduce)
		return kernels->run_reduction;
	if (pass->divisor && dtype_is_integer(pass->dtype))
		return kvi_sum_integer_mean;
	if (!pass->update || !pass->output_count || !dtype_is_float(pass->dtype))
		return kernels->run;
	return pass->update->formula == FORMULA_ROWWISE_ADAGRAD ? kernels->run_rowwise
								: kernels->run_update;
}

void kvi_sum_run(const struct sum_kernels *kernels, const struct sum_pass *pass)
{
	kvi_sum_kernel_for(kernels, pass)(pass, plan_stores(pass));
}

void kvi_sum_rows(const struct sum_kernels *kernels, const struct sum_rows *batch,
		  const struct sum_row *rows, size_t count)
{
	if (count)
		kernels->run_rows(kernels, batch, rows, count);
}

size_t kvi_sum_carry_size(uint32_t dtype, bool mean)
{
	if (mean && dtype_is_integer(dtype))
		return exact_sum_size(dtype);
	return dtype_is_half(dtype) ? sizeof(float) : dtype_size(dtype);
}
