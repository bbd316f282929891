/*
 * A row is so short that setting up a pass would cost more than running it, and in a large table
 * it is a cache miss. So a batch has one pass and one kernel, and fetches rows some turns early.
 */
#include "sum/rows.h"

#include "sum/kernels.h"

/* About as many lines are kept on their way as a core can wait for. */
enum { AHEAD_BYTES = 4096, MIN_AHEAD = 2, MAX_AHEAD = 32 };
/* Of each array of a row. The kernel, or the processor, follows a longer one by itself. */
enum { FETCHED_BYTES = 1024 };

/* How much to fetch of each of a row's arrays. */
struct extents {
	size_t value, master, state[MAX_STATES];
};

static struct extents extents_of(const struct sum_rows *batch, const struct sum_row *row)
{
	size_t wide = batch->count * kvi_sum_carry_size(batch->dtype, false);
	struct extents extents = {
		.value = min_u64(batch->count * dtype_size(batch->dtype), FETCHED_BYTES)};

	wide = min_u64(wide, FETCHED_BYTES);
	extents.master = row->master ? wide : 0;
	for (size_t i = 0; i < MAX_STATES; i++)
		extents.state[i] = row->state[i] ? wide : 0;
	if (batch->update && batch->update->formula == FORMULA_ROWWISE_ADAGRAD)
		extents.state[0] = 1;
	return extents;
}

/* Forced inline, or GCC finds that it has no effect and drops the calls. */
ALWAYS_INLINE void fetch(const void *array, size_t bytes)
{
	uintptr_t end = (uintptr_t)array + bytes;

	for (uintptr_t line = (uintptr_t)array & -(uintptr_t)CACHE_LINE; line < end;
	     line += CACHE_LINE)
		prefetch((const void *)line);
}

ALWAYS_INLINE void fetch_row(const struct sum_row *row, const struct extents *extents)
{
	fetch(row->value, extents->value);
	fetch(row->master, extents->master);
	fetch(row->state[0], extents->state[0]);
	fetch(row->state[1], extents->state[1]);
	fetch(row->inputs->row, extents->value);
}

static inline void take_inputs(const struct sum_kernels *kernels, struct sum_pass *pass,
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

void kvi_sum_take_inputs(const struct sum_kernels *kernels, struct sum_pass *pass,
			 const struct row_input *inputs)
{
	take_inputs(kernels, pass, inputs);
}

void kvi_sum_rows(const struct sum_kernels *kernels, const struct sum_rows *batch,
		  const struct sum_row *rows, size_t count)
{
	if (!count)
		return;

	struct sum_pass pass = {.dtype = batch->dtype,
				.count = batch->count,
				.carry = batch->carry,
				.divisor = batch->divisor,
				.output_count = 1,
				.update = batch->update};
	sum_kernel *kernel = kvi_sum_kernel_for(kernels, &pass);
	const struct extents extents = extents_of(batch, rows);
	size_t ahead = clamp_u64(AHEAD_BYTES / extents.value, MIN_AHEAD, MAX_AHEAD);

	for (size_t i = 0; i < min_u64(ahead, count); i++)
		fetch_row(&rows[i], &extents);
	for (size_t i = 0; i < count; i++) {
		const struct sum_row *row = &rows[i];

		if (i + ahead < count)
			fetch_row(row + ahead, &extents);
		take_inputs(kernels, &pass, row->inputs);
		pass.outputs[0] = row->value;
		pass.base = batch->assigns ? NULL : row->value;
		pass.master = row->master;
		memcpy(pass.state, row->state, sizeof(pass.state));
		kernel(&pass, (struct store_plan){.scattered = extents.value < FETCHED_BYTES});
	}
}
