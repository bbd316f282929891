/* Every worker works out in double what a key with an updater must hold, and compares. */
#include "store.h"

#include <math.h>

enum { DENSE_ELEMENTS = 4096, SPARSE_STRIDE = 61, LEVELS = 32 };

uint64_t row_id(size_t index)
{
	static const uint64_t extremes[] = {0, UINT64_C(1) << 32, UINT64_C(1) << 63, UINT64_MAX};

	if (index < ARRAY_SIZE(extremes))
		return extremes[index];
	if (index % 3 == 0)
		return index;
	return index % 3 == 1 ? (uint64_t)index << 32 : UINT64_MAX - index;
}

/* ---- One worker's side of an op ------------------------------------------------------------- */

static bool is_table(const struct mirror *mirror)
{
	return mirror->spec.flags & KVL_KEY_TABLE;
}

static bool is_async(const struct mirror *mirror)
{
	return mirror->spec.mode == KVL_MODE_ASYNC;
}

static size_t cell_count(const struct mirror *mirror)
{
	return div_up(mirror->units, mirror->stride) * mirror->width;
}

/* SIZE_MAX if the unit isn't followed. */
static size_t first_cell(const struct mirror *mirror, size_t unit)
{
	return unit % mirror->stride ? SIZE_MAX : unit / mirror->stride * mirror->width;
}

static uint64_t draw(const struct change *change, int rank, size_t index)
{
	uint64_t state = change->seed << 40 ^ (uint64_t)rank << 32 ^ index;

	return next_random(&state);
}

/* Sixteenths in [-1, 1), so that every type holds them and their sums are exact. */
static double level(uint64_t bits)
{
	return (double)(bits % LEVELS) / 16 - 1;
}

static size_t unit_count(const struct mirror *mirror, const struct change *change)
{
	return change->units ? change->units : mirror->units - change->first;
}

/* Without a change, every unit in order. */
static size_t unit_at(const struct mirror *mirror, const struct change *change, int rank,
		      size_t index)
{
	if (!change)
		return index;
	return is_table(mirror) ? (draw(change, rank, index) >> 8) % mirror->units
				: change->first + index;
}

static double tolerance(const struct mirror *mirror)
{
	/* With no master copy, a rounding that falls the other way stays in the weight. */
	double last_places = mirror->spec.flags & KVL_KEY_MASTER_COPY ? 0.55 : 3;

	switch (mirror->spec.dtype) {
	case KVL_F64:
		return 1e-11;
	case KVL_F16:
		return last_places / 1024;
	case KVL_BF16:
		return last_places / 128;
	default:
		return 2e-5;
	}
}

static void compare(const struct mirror *mirror, const struct change *change, size_t units,
		    const void *data)
{
	int rank = kvl_rank(mirror->node);

	for (size_t i = 0; i < units; i++) {
		size_t unit = unit_at(mirror, change, rank, i), cell = first_cell(mirror, unit);

		for (size_t column = 0; cell != SIZE_MAX && column < mirror->width; column++) {
			double got =
				load_float(mirror->spec.dtype, data, i * mirror->width + column);
			double wanted = mirror->cells[cell + column].weight;

			if (!(fabs(got - wanted) <= tolerance(mirror) * fmax(1, fabs(wanted))))
				FAIL("\"%s\", updater %#x, step %" PRIu64
				     ": unit %zu, column %zu is %.12g, not %.12g",
				     mirror->name, mirror->updater.kind, mirror->step, unit, column,
				     got, wanted);
		}
	}
}

/* Returns the buffer, with what was pulled. */
static struct buffer perform(const struct mirror *mirror, uint32_t kind,
			     const struct change *change, size_t units)
{
	uint32_t dtype = mirror->spec.dtype;
	size_t size = dtype_size(dtype), count = units * mirror->width;
	struct buffer buffer =
		buffer_open(mirror->node, change ? change->memory : PLAIN, count * size);
	uint64_t *ids = is_table(mirror) ? calloc(units, sizeof(*ids)) : NULL;
	int rank = kvl_rank(mirror->node);
	uint64_t levels[LEVELS];

	for (size_t i = 0; i < LEVELS; i++)
		levels[i] = encode_float(dtype, level(i));
	for (size_t i = 0; ids && i < units; i++)
		ids[i] = row_id(unit_at(mirror, change, rank, i));
	for (size_t i = 0; change && i < count; i++)
		set_element_bits(dtype, buffer.data, i, levels[draw(change, rank, i) % LEVELS]);
	CHECK_OK(kvl_submit(mirror->node,
			    &KVL_OP(.kind = kind, .key = mirror->key, .ids = ids,
				    .src = kind == KVL_OP_PULL ? NULL : buffer.data,
				    .dst = kind == KVL_OP_SET ? NULL : buffer.data,
				    .offset = change ? change->first * size : 0,
				    .bytes = buffer.bytes),
			    1, NULL));
	free(ids);
	return buffer;
}

static void give_no_value(const struct mirror *mirror, const struct change *change)
{
	size_t size = dtype_size(mirror->spec.dtype);

	if (is_table(mirror))
		CHECK_OK(kvl_push_rows(mirror->key, NULL, 0, NULL, 0, NULL));
	else
		run_op(mirror->node, KVL_OP(.kind = KVL_OP_PUSH, .key = mirror->key,
					    .offset = change->first * size,
					    .bytes = unit_count(mirror, change) * size));
}

static void meet(const struct mirror *mirror)
{
	if (!mirror->offline)
		CHECK_OK(kvl_barrier(mirror->node));
}

static int chosen_rank(const struct mirror *mirror, const struct change *change)
{
	return (int)(change->seed % (uint64_t)kvl_num_workers(mirror->node));
}

static bool acts(const struct mirror *mirror, int rank)
{
	return !mirror->offline && rank == kvl_rank(mirror->node);
}

/* ---- The mirror ----------------------------------------------------------------------------- */

struct mirror mirror_open(kvl_node *node, const struct kvl_key_spec *spec, size_t rows)
{
	struct mirror mirror = {
		.node = node,
		.key = declare(node, spec),
		.spec = *spec,
		.units = rows ? rows : spec->count,
		.width = rows ? spec->count : 1,
		.stride = rows || spec->count <= DENSE_ELEMENTS ? 1 : SPARSE_STRIDE,
		.updater.kind = spec->update ? spec->update : KVL_UPDATE_ASSIGN,
	};

	snprintf(mirror.name, sizeof(mirror.name), "%s", spec->name);
	mirror.spec.dtype = spec->dtype ? spec->dtype : KVL_F32;
	mirror.cells = calloc(cell_count(&mirror), sizeof(*mirror.cells));
	CHECK(mirror.cells);
	if (spec->init_range != 0) {
		struct buffer initial = perform(&mirror, KVL_OP_PULL, NULL, rows);

		for (size_t i = 0; i < cell_count(&mirror); i++)
			mirror.cells[i].weight = load_float(mirror.spec.dtype, initial.data, i);
		buffer_close(&initial);
		meet(&mirror);
	}
	return mirror;
}

void mirror_close(struct mirror *mirror)
{
	CHECK_OK(kvl_undeclare(mirror->key));
	free(mirror->cells);
}

struct mirror mirror_copy(const struct mirror *mirror)
{
	size_t bytes = cell_count(mirror) * sizeof(*mirror->cells);
	struct mirror copy = *mirror;

	copy.cells = malloc(bytes);
	CHECK(copy.cells);
	memcpy(copy.cells, mirror->cells, bytes);
	return copy;
}

void mirror_set_updater(struct mirror *mirror, const struct kvl_updater *given)
{
	struct updater updater = with_defaults(given);

	if (updater.kind != mirror->updater.kind ||
	    (updater.flags ^ mirror->updater.flags) & KVL_UPDATER_PYTORCH) {
		mirror->step = 0;
		for (size_t i = 0; i < cell_count(mirror); i++)
			mirror->cells[i] = (struct parameter){.weight = mirror->cells[i].weight};
	}
	mirror->updater = updater;
	if (is_async(mirror))
		meet(mirror);
	if (acts(mirror, is_async(mirror) ? 0 : kvl_rank(mirror->node)))
		CHECK_OK(kvl_set_updater(mirror->key, given, NULL));
}

void mirror_set(struct mirror *mirror, const struct change *change)
{
	size_t units = unit_count(mirror, change);
	int rank = chosen_rank(mirror, change);

	for (size_t i = 0; i < units; i++) {
		size_t cell = first_cell(mirror, unit_at(mirror, change, rank, i));

		for (size_t column = 0; cell != SIZE_MAX && column < mirror->width; column++)
			mirror->cells[cell + column].weight =
				level(draw(change, rank, i * mirror->width + column));
	}
	meet(mirror);
	if (acts(mirror, rank)) {
		struct buffer buffer = perform(mirror, KVL_OP_SET, change, units);

		buffer_close(&buffer);
	}
	meet(mirror);
}

static void update_cell(struct mirror *mirror, size_t unit, size_t column, double sum)
{
	struct parameter *p = &mirror->cells[first_cell(mirror, unit) + column];
	uint64_t position = (is_table(mirror) ? row_id(unit) : unit) + column;
	double velocity = p->state[0];

	if (mirror->updater.kind == KVL_UPDATE_CUSTOM)
		drift_one(mirror->updater.learning_rate, mirror->step, position, sum, p);
	else
		reference_update(&mirror->updater, mirror->step, sum, p);
	/* As in PyTorch, steps with no momentum leave an earlier one as it is. */
	if (mirror->updater.kind == KVL_UPDATE_SGD && mirror->updater.momentum == 0)
		p->state[0] = velocity;
}

static void update_unit(struct mirror *mirror, size_t unit, const double *sums)
{
	struct parameter *cells = &mirror->cells[first_cell(mirror, unit)];
	uint32_t dtype = mirror->spec.dtype;

	if (mirror->updater.kind == KVL_UPDATE_ROWWISE_ADAGRAD) {
		reference_update_row(&mirror->updater, sums, cells, mirror->width);
	} else {
		for (size_t column = 0; column < mirror->width; column++)
			update_cell(mirror, unit, column, sums[column]);
	}
	for (size_t i = 0; i < mirror->width && !(mirror->spec.flags & KVL_KEY_MASTER_COPY); i++)
		cells[i].weight = decode_float(dtype, encode_float(dtype, cells[i].weight));
}

static void apply(struct mirror *mirror, const struct change *change, uint64_t ranks)
{
	int divisor = mirror->spec.reduce == KVL_REDUCE_MEAN ? __builtin_popcountll(ranks) : 1;
	double *totals = calloc(cell_count(mirror), sizeof(*totals));
	bool *touched = calloc(cell_count(mirror), sizeof(*touched));

	CHECK(totals && touched);
	mirror->step += ranks != 0;
	for (; ranks; ranks &= ranks - 1) {
		int rank = __builtin_ctzll(ranks);

		for (size_t i = 0; i < unit_count(mirror, change); i++) {
			size_t cell = first_cell(mirror, unit_at(mirror, change, rank, i));

			for (size_t at = 0; cell != SIZE_MAX && at < mirror->width; at++) {
				totals[cell + at] +=
					level(draw(change, rank, i * mirror->width + at));
				touched[cell + at] = true;
			}
		}
	}
	for (size_t cell = 0; divisor && cell < cell_count(mirror); cell++)
		totals[cell] /= divisor;
	for (size_t unit = 0; unit < mirror->units; unit += mirror->stride)
		if (touched[first_cell(mirror, unit)])
			update_unit(mirror, unit, &totals[first_cell(mirror, unit)]);
	free(touched);
	free(totals);
}

void mirror_push(struct mirror *mirror, const struct change *change)
{
	uint64_t everyone = (UINT64_C(1) << kvl_num_workers(mirror->node)) - 1;
	uint64_t ranks = is_async(mirror) ? UINT64_C(1) << chosen_rank(mirror, change)
					  : everyone & ~change->absent;
	size_t units = unit_count(mirror, change);

	apply(mirror, change, ranks);
	if (mirror->offline)
		return;
	if (is_async(mirror))
		meet(mirror);
	if (ranks >> kvl_rank(mirror->node) & 1) {
		struct buffer buffer = perform(mirror, KVL_OP_PUSHPULL, change, units);

		compare(mirror, change, units, buffer.data);
		buffer_close(&buffer);
	} else if (!is_async(mirror)) {
		give_no_value(mirror, change);
	}
	if (is_async(mirror))
		meet(mirror);
}

void mirror_check(const struct mirror *mirror)
{
	struct buffer buffer = perform(mirror, KVL_OP_PULL, NULL, mirror->units);

	compare(mirror, NULL, mirror->units, buffer.data);
	buffer_close(&buffer);
}
