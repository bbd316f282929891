/* Batches of rows, bit for bit: against single passes, or row-wise Adagrad in plain arithmetic. */
#include "sum/rows.h"

#include <math.h>

#include "base/error.h"
#include "checks.h"
#include "optimizers.h"
#include "trial.h"

enum { MAX_ROWS = 40, MAX_INPUTS = 19, MAX_WIDTH = 300, GUARD_VALUE = 0xa5 };
/* Odd, so that the rows have every alignment. */
enum { ARRAY_BYTES = MAX_WIDTH * sizeof(double) + 1 };
/* After the updaters' forms come the two that need no update. */
enum { FORM_PLAIN_ADD = FORM_COUNT + ROWWISE_FORMS, FORM_PLAIN_ASSIGN, ROW_FORMS };

struct row {
	char value[ARRAY_BYTES], master[ARRAY_BYTES], state[MAX_STATES][ARRAY_BYTES];
};

struct table {
	struct sum_rows batch;
	struct updater updater;
	struct update update;
	bool has_master;
	size_t row_count;
	struct row_input lists[MAX_ROWS][MAX_INPUTS];
	char inputs[MAX_INPUTS][ARRAY_BYTES];
	char carry[SUM_CARRY_FACTOR * ARRAY_BYTES];
	struct row got[MAX_ROWS], wanted[MAX_ROWS];
};

static uint32_t wide_dtype(const struct table *table)
{
	return table->batch.dtype == KVL_F64 ? KVL_F64 : KVL_F32;
}

static bool is_rowwise(const struct table *table)
{
	return table->updater.kind == KVL_UPDATE_ROWWISE_ADAGRAD;
}

static double get(uint32_t dtype, const void *array, size_t index)
{
	return decode_float(dtype, element_bits(dtype, array, index));
}

static void put(uint32_t dtype, void *array, size_t index, double value)
{
	set_element_bits(dtype, array, index, encode_float(dtype, value));
}

/* What the row lacks is NULL, so that touching it is a crash. */
static struct sum_row addresses(const struct table *table, struct row *rows, size_t index)
{
	struct row *row = &rows[index];
	unsigned states = is_rowwise(table) ? 1 : kvi_updater_states(&table->updater);

	return (struct sum_row){
		table->lists[index],
		row->value,
		table->has_master ? (void *)row->master : NULL,
		{states > 0 ? row->state[0] : NULL, states > 1 ? row->state[1] : NULL}};
}

/* ---- The oracles ---------------------------------------------------------------------------- */

static void update_by_passes(const struct sum_kernels *portable, const struct table *table,
			     struct sum_row row)
{
	struct sum_pass pass = {.dtype = table->batch.dtype,
				.count = table->batch.count,
				.input_count = 1,
				.carry = table->batch.carry,
				.divisor = table->batch.divisor,
				.base = table->batch.assigns ? NULL : row.value,
				.outputs = {row.value},
				.update = table->batch.update,
				.master = row.master,
				.state = {row.state[0], row.state[1]}};

	for (const struct row_input *input = row.inputs; input; input = input->next) {
		pass.inputs[0] = input->row;
		pass.output_count = !input->next;
		kvi_sum_run(portable, &pass);
		pass.resume = true;
	}
}

/* One operation in double, rounded to float, gives what it would in float. */
#define R(value) (table->batch.dtype == KVL_F64 ? (double)(value) : (double)(float)(value))

static double gradient_of(const struct table *table, struct sum_row row, size_t j, double weight)
{
	const struct updater *updater = &table->updater;
	double g = get(table->batch.dtype, row.inputs->row, j);

	for (const struct row_input *input = row.inputs->next; input; input = input->next)
		g = R(g + get(table->batch.dtype, input->row, j));
	g = R(R(updater->rescale) * R(g / fmax(table->batch.divisor, 1)));
	if (updater->clip != 0)
		g = fmax(-R(updater->clip), fmin(g, R(updater->clip)));
	if (updater->flags & KVL_UPDATER_DECOUPLED_DECAY)
		return g;
	return R(g + R(R(updater->weight_decay) * weight));
}

/* In the order that docs/updaters.md gives. */
static double sum_of_squares(const struct table *table, const double *gradients)
{
	size_t count = table->batch.dtype == KVL_F64 ? 8 : 16;
	double sums[16] = {0};

	for (size_t j = 0; j < table->batch.count; j++)
		sums[j % count] = R(sums[j % count] + R(gradients[j] * gradients[j]));
	while (count /= 2)
		for (size_t i = 0; i < count; i++)
			sums[i] = R(sums[i] + sums[i + count]);
	return sums[0];
}

static void update_rowwise(const struct table *table, struct sum_row row)
{
	const struct updater *updater = &table->updater;
	uint32_t dtype = table->batch.dtype, wide = wide_dtype(table);
	size_t width = table->batch.count;
	double weights[MAX_WIDTH], gradients[MAX_WIDTH], h = get(wide, row.state[0], 0);

	for (size_t j = 0; j < width; j++) {
		weights[j] = row.master ? get(wide, row.master, j) : get(dtype, row.value, j);
		gradients[j] = gradient_of(table, row, j, weights[j]);
	}
	h = R((h == 0 ? R(updater->initial_accumulator) : h) +
	      R(sum_of_squares(table, gradients) / (double)width));
	put(wide, row.state[0], 0, h);

	double rate = R(R(updater->learning_rate) / R(R(sqrt(h)) + R(updater->epsilon)));
	double decay = R(updater->learning_rate * updater->weight_decay);

	for (size_t j = 0; j < width; j++) {
		double change = R(rate * gradients[j]);

		if (updater->flags & KVL_UPDATER_DECOUPLED_DECAY)
			change = R(change + R(decay * weights[j]));
		put(dtype, row.value, j, R(weights[j] - change));
		if (row.master)
			put(wide, row.master, j, weights[j] - change);
	}
}

/* ---- Trials --------------------------------------------------------------------------------- */

/* Floats are in [low, low + 1), with all their bits, so that the order of a sum shows. */
static void randomize(uint32_t dtype, char *array, size_t count, double low, uint64_t *random)
{
	for (size_t j = 0; j < count; j++) {
		uint64_t bits = next_random(random);

		if (is_float(dtype))
			bits = encode_float(dtype, low + (double)bits * 0x1p-64);
		set_element_bits(dtype, array, j, bits);
	}
}

static void fill_rows(struct table *table, uint64_t *random)
{
	size_t width = table->batch.count;

	for (size_t i = 0; i < MAX_INPUTS; i++)
		randomize(table->batch.dtype, table->inputs[i], width, -0.5, random);
	memset(table->got, GUARD_VALUE, table->row_count * sizeof(struct row));
	for (size_t i = 0; i < table->row_count; i++) {
		struct row *row = &table->got[i];
		size_t inputs = 1 + next_random(random) % (i % 2 ? 2 : MAX_INPUTS);

		for (size_t k = 0; k < inputs; k++)
			table->lists[i][k] =
				(struct row_input){table->inputs[next_random(random) % MAX_INPUTS],
						   k + 1 < inputs ? &table->lists[i][k + 1] : NULL};
		randomize(table->batch.dtype, row->value, width, -0.5, random);
		randomize(wide_dtype(table), row->master, width, -0.5, random);
		for (size_t state = 0; state < MAX_STATES; state++) {
			randomize(wide_dtype(table), row->state[state], width, 0, random);
			if (i % 3 == 1) /* it hasn't begun */
				put(wide_dtype(table), row->state[state], 0, 0);
		}
	}
	memcpy(table->wanted, table->got, table->row_count * sizeof(struct row));
}

static int try_batch(const struct sum_kernels *kernels, struct table *table, uint32_t dtype,
		     unsigned form, size_t width)
{
	uint64_t random = width * ROW_FORMS + form;
	const struct sum_kernels *portable;
	struct sum_row rows[MAX_ROWS];
	int status = kvi_sum_select(ISA_PORTABLE, &portable);

	table->batch = (struct sum_rows){.dtype = dtype,
					 .count = width,
					 .carry = table->carry,
					 .divisor = next_random(&random) % 2 * 3,
					 .update = form < FORM_PLAIN_ADD ? &table->update : NULL,
					 .assigns = form == FORM_PLAIN_ASSIGN};
	table->updater = random_updater(table->batch.update ? form : 0, next_random(&random));
	table->has_master =
		table->batch.update && dtype_size(dtype) == 2 && next_random(&random) % 2;
	table->row_count = width == 1 ? MAX_ROWS : 3;
	kvi_update_prepare(&table->updater, 1 + width, &table->update);
	fill_rows(table, &random);
	for (size_t i = 0; i < table->row_count; i++)
		rows[i] = addresses(table, table->got, i);
	kvi_sum_rows(kernels, &table->batch, rows, table->row_count);
	for (size_t i = 0; i < table->row_count && !status; i++) {
		if (is_rowwise(table))
			update_rowwise(table, addresses(table, table->wanted, i));
		else
			update_by_passes(portable, table, addresses(table, table->wanted, i));
		if (memcmp(&table->got[i], &table->wanted[i], sizeof(struct row)) != 0)
			status = kvi_fail(-EDOM, "form %u, %zu x %s, master %d: row %zu differs",
					  form, width, dtype_name(dtype), table->has_master, i);
	}
	return status;
}

static int try_widths(const struct sum_kernels *kernels, struct table *table, uint32_t dtype,
		      unsigned form)
{
	/* Each width leaves row-wise Adagrad's partial sums another way. */
	size_t all_up_to = form >= FORM_COUNT && form < FORM_PLAIN_ADD ? 66 : 1;
	int status = 0;

	for (size_t width = 1; width <= MAX_WIDTH && !status;
	     width = width < all_up_to ? width + 1 : 4 * width + 3)
		status = try_batch(kernels, table, dtype, form, width);
	return status;
}

int check_rows(const struct sum_kernels *kernels)
{
	struct table *table = malloc(sizeof(*table));
	int status = 0;

	if (!table)
		return kvi_fail_memory("a table");
	for (uint32_t dtype = KVL_F32; dtype_valid(dtype); dtype++)
		for (unsigned form = is_float(dtype) ? 0 : FORM_PLAIN_ADD;
		     form < ROW_FORMS && !status; form++)
			status = try_widths(kernels, table, dtype, form);
	free(table);
	return status;
}
