/*
 * A row is so short that setting up a pass would cost more than running it, and in a large table
 * it is a cache miss. So a batch has one pass and one kernel, and fetches rows some turns early.
 */
#pragma once

#include "sum/loop.h"
#include "sum/rows.h"

/* About as many lines are kept on their way as a core can wait for. */
enum { AHEAD_BYTES = 4096, MIN_AHEAD = 2, MAX_AHEAD = 32 };
/* Of each array of a row. The kernel, or the processor, follows a longer one by itself. */
enum { FETCHED_BYTES = 1024 };

/* Always a constant. The first two are the usual rows, of f32, for which a call costs too much. */
enum row_kernel { ROW_ROWWISE, ROW_UPDATE, ROW_CALLED };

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

ALWAYS_INLINE void fetch_row(enum row_kernel kernel, const struct sum_row *row,
			     const struct extents *extents)
{
	prefetch_bytes(row->value, extents->value);
	prefetch_bytes(row->inputs->row, extents->value);
	if (kernel == ROW_ROWWISE) {
		prefetch(row->state[0]);
		return;
	}
	prefetch_bytes(row->master, extents->master);
	prefetch_bytes(row->state[0], extents->state[0]);
	prefetch_bytes(row->state[1], extents->state[1]);
}

/* Its pass is its own, so that it stays in registers. */
ALWAYS_INLINE void run_lone_input(enum row_kernel kernel, const struct sum_rows *batch,
				  const struct update *update, const struct sum_row *row)
{
	struct sum_pass pass;

	pass.count = batch->count;
	pass.inputs[0] = row->inputs->row;
	pass.input_count = pass.output_count = 1;
	pass.carry = batch->carry;
	pass.resume = false;
	pass.divisor = batch->divisor;
	pass.base = pass.outputs[0] = row->value;
	pass.update = update;
	pass.master = NULL;
	memcpy(pass.state, row->state, sizeof(pass.state));
	if (kernel == ROW_ROWWISE)
		run_rowwise_as(KVL_F32, &pass, update);
	else
		run_steps_as(KVL_F32, false, PASS_UPDATE, 0, &pass, (struct store_plan){0});
}

ALWAYS_INLINE void run_rows_as(enum row_kernel kernel, const struct sum_kernels *kernels,
			       const struct sum_rows *given, const struct sum_row *rows,
			       size_t count)
{
	/* Copies, which no store to a row can be thought to change. */
	const struct sum_rows batch = *given;
	const struct update update = kernel == ROW_CALLED ? (struct update){0} : *batch.update;
	struct sum_pass pass = {.dtype = batch.dtype,
				.count = batch.count,
				.carry = batch.carry,
				.divisor = batch.divisor,
				.output_count = 1,
				.update = batch.update};
	sum_kernel *called = kvi_sum_kernel_for(kernels, &pass);
	const struct extents extents = extents_of(&batch, rows);
	size_t ahead = clamp_u64(AHEAD_BYTES / extents.value, MIN_AHEAD, MAX_AHEAD);

	for (size_t i = 0; i < min_u64(ahead, count); i++)
		fetch_row(kernel, &rows[i], &extents);
	for (size_t i = 0; i < count; i++) {
		const struct sum_row *row = &rows[i];

		if (i + ahead < count)
			fetch_row(kernel, row + ahead, &extents);
		if (kernel != ROW_CALLED && !row->inputs->next) {
			run_lone_input(kernel, &batch, &update, row);
			continue;
		}
		sum_take_inputs(kernels, &pass, row->inputs);
		pass.outputs[0] = row->value;
		pass.base = batch.assigns ? NULL : row->value;
		pass.master = row->master;
		memcpy(pass.state, row->state, sizeof(pass.state));
		called(&pass, (struct store_plan){.scattered = extents.value < FETCHED_BYTES});
	}
}

static void run_rows(const struct sum_kernels *kernels, const struct sum_rows *batch,
		     const struct sum_row *rows, size_t count)
{
	bool is_usual = batch->dtype == KVL_F32 && batch->update && !batch->assigns;

	if (is_usual && batch->update->formula == FORMULA_ROWWISE_ADAGRAD)
		run_rows_as(ROW_ROWWISE, kernels, batch, rows, count);
	else if (is_usual && batch->count * sizeof(float) < FETCHED_BYTES)
		run_rows_as(ROW_UPDATE, kernels, batch, rows, count);
	else
		run_rows_as(ROW_CALLED, kernels, batch, rows, count);
}

/* What a variant exports. */
#define SUM_KERNELS(isa)                                                                           \
	{                                                                                          \
		(isa), run_pass, run_update_pass, run_rowwise_pass, run_reduction_pass, run_rows,  \
			pack_2bit, unpack_2bit                                                     \
	}
