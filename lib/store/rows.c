/*
 * The index is an open-addressed hash of ids, at most half full. In a large table every look-up
 * and every row is a cache miss, so each loop prefetches for the rows that come a little later.
 */
#include "store/rows.h"

#include <sodium.h>

#include "base/array.h"
#include "base/error.h"

enum { AHEAD = 12, MIN_INDEX_SIZE = 64 };
enum { INDEX_BYTES_PER_ROW = 48 }; /* on average: 16 in an index that is 1/4 to 1/2 full */

struct row_entry {
	uint64_t id;
	uint32_t row;    /* its unit + 1; 0 if the entry is free */
	uint32_t target; /* during a push: its place in the batch + 1 */
};

struct row_input {
	const char *row;
	size_t next; /* of the same id; 0 at the end */
};

struct row_target {
	struct row_entry *entry;
	uint64_t unit;
	size_t first, last; /* inputs */
};

static struct store_context *context_of(const struct table *table)
{
	return table->planes.store.context;
}

void kvi_rows_init(struct table *table)
{
	table->planes.set = 1U << PLANE_VALUE | 1U << PLANE_IDS;
	table->planes.overhead = INDEX_BYTES_PER_ROW;
	/* So that no pattern of ids, nor the order of another index, makes long runs here. */
	randombytes_buf(&table->index_salt, sizeof(table->index_salt));
}

static void free_index(const struct table *table, struct row_entry *index, uint64_t size)
{
	char *memory = (char *)index;

	kvi_plane_resize(context_of(table), &memory, size * sizeof(*index), 0);
}

void kvi_rows_clear(struct table *table)
{
	unsigned set = table->planes.set;

	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		kvi_planes_drop(&table->planes, plane);
	free_index(table, table->index, table->index_size);
	table->index = NULL;
	table->planes.set = set;
	table->planes.units = table->planes.capacity = table->index_size = 0;
	kvi_planes_charge(&table->planes, set, 0, NULL);
}

static uint64_t home_of(const struct table *table, uint64_t id)
{
	return mix_bits(id ^ table->index_salt) & (table->index_size - 1);
}

/* The id's entry, or the free one where it would go. */
static struct row_entry *find(const struct table *table, uint64_t id)
{
	uint64_t at = home_of(table, id);

	while (table->index[at].row && table->index[at].id != id)
		at = (at + 1) & (table->index_size - 1);
	return &table->index[at];
}

static bool grow_index(struct table *table, uint64_t rows)
{
	struct row_entry *old = table->index;
	uint64_t old_size = table->index_size;
	uint64_t size = max_u64(old_size, MIN_INDEX_SIZE);
	char *memory = NULL;

	while (size < 2 * rows)
		size *= 2;
	if (size == old_size)
		return true;
	if (!kvi_plane_resize(context_of(table), &memory, 0, size * sizeof(*old)))
		return false;
	table->index = (struct row_entry *)memory;
	table->index_size = size;
	for (uint64_t at = 0; at < old_size; at++)
		if (old[at].row)
			*find(table, old[at].id) = old[at];
	free_index(table, old, old_size);
	return true;
}

bool kvi_rows_reserve(struct table *table, size_t rows)
{
	uint64_t units = table->planes.units + rows;

	if (units >= UINT32_MAX) {
		kvi_error_set("a lane can have at most %u rows of a table: add lanes or servers",
			      UINT32_MAX - 1);
		return false;
	}
	if (units > table->planes.charged_units &&
	    !kvi_planes_charge(&table->planes, table->planes.set, units, "more rows"))
		return false;
	if (!grow_index(table, units))
		return false;
	if (kvi_planes_reserve(&table->planes, units))
		return true;
	kvi_rows_clear(table);
	return false;
}

static void occupy(struct table *table, struct row_entry *entry, uint64_t id)
{
	((uint64_t *)table->planes.data[PLANE_IDS])[table->planes.units] = id;
	*entry = (struct row_entry){id, (uint32_t)++table->planes.units, 0};
}

uint64_t kvi_rows_add(struct table *table, uint64_t id)
{
	struct row_entry *entry = find(table, id);

	if (!entry->row)
		occupy(table, entry, id);
	return entry->row - 1;
}

/* A function of the seed, the id and the column alone; checkpoints rely on it never changing. */
static void initial_row(const struct table *table, uint64_t id, char *row)
{
	const struct spec *spec = &table->planes.store.spec;
	const uint64_t golden = UINT64_C(0x9e3779b97f4a7c15);
	uint64_t counter = mix_bits(mix_bits(spec->seed + golden) ^ id);
	float *floats = spec->dtype == KVL_F32 ? (float *)row : (float *)context_of(table)->sum;

	if (spec->init_range == 0) {
		memset(row, 0, spec_bytes(spec));
		return;
	}
	for (size_t column = 0; column < spec->count; column++) {
		double unit = (double)(mix_bits(counter += golden) >> 40) * 0x1p-23 - 1;

		floats[column] = (float)(unit * spec->init_range);
	}
	if (spec->dtype != KVL_F32)
		kvi_sum_convert(context_of(table)->kernels, row, spec->dtype, floats, KVL_F32,
				spec->count);
}

static void create_row(struct table *table, struct row_entry *entry, uint64_t id)
{
	occupy(table, entry, id);
	initial_row(table, id, plane_at(&table->planes, PLANE_VALUE, entry->row - 1));
	kvi_planes_refresh_master(&table->planes, (struct span){entry->row - 1, 1});
}

uint64_t kvi_rows_touch(struct table *table, uint64_t id)
{
	struct row_entry *entry = find(table, id);

	if (!entry->row)
		create_row(table, entry, id);
	return entry->row - 1;
}

uint64_t kvi_rows_find(const struct table *table, uint64_t id)
{
	uint32_t row = table->planes.units ? find(table, id)->row : 0;

	return row ? row - 1 : NO_ROW;
}

size_t kvi_rows_scan(const struct table *table, uint64_t first, uint64_t *ids, size_t room)
{
	size_t count = first < table->planes.units ? min_u64(room, table->planes.units - first) : 0;

	if (count)
		memcpy(ids, plane_at(&table->planes, PLANE_IDS, first), count * sizeof(*ids));
	return count;
}

static void prefetch_entry(const struct table *table, struct row_list list, size_t at)
{
	if (at < list.count)
		__builtin_prefetch(&table->index[home_of(table, list.ids[at])]);
}

static void prefetch_unit(const struct table *table, enum plane plane, uint64_t unit)
{
	const char *start = plane_at(&table->planes, plane, unit);
	/* The CPU follows a longer row by itself. */
	size_t bytes = min_u64(plane_bytes(&table->planes, plane, 1), 4 * CACHE_LINE);

	for (size_t at = 0; start && at < bytes; at += CACHE_LINE)
		__builtin_prefetch(start + at);
}

void kvi_rows_pull(const struct table *table, struct row_list list)
{
	size_t row_bytes = spec_bytes(&table->planes.store.spec);
	uint32_t found[AHEAD] = {0};

	/* Row i is looked up AHEAD turns before it is copied. */
	for (size_t at = 0; at < list.count + AHEAD; at++) {
		uint32_t *row = &found[at % AHEAD];

		if (at >= AHEAD && *row)
			memcpy(list.rows + (at - AHEAD) * row_bytes,
			       plane_at(&table->planes, PLANE_VALUE, *row - 1), row_bytes);
		else if (at >= AHEAD)
			initial_row(table, list.ids[at - AHEAD],
				    list.rows + (at - AHEAD) * row_bytes);
		if (at >= list.count || !table->planes.units)
			continue;
		prefetch_entry(table, list, at + AHEAD);
		*row = find(table, list.ids[at])->row;
		if (*row)
			prefetch_unit(table, PLANE_VALUE, *row - 1);
	}
}

void kvi_rows_set(struct table *table, struct row_list list)
{
	size_t row_bytes = spec_bytes(&table->planes.store.spec);

	for (size_t at = 0; at < list.count; at++) {
		uint64_t unit = kvi_rows_add(table, list.ids[at]);

		prefetch_entry(table, list, at + AHEAD);
		memcpy(plane_at(&table->planes, PLANE_VALUE, unit), list.rows + at * row_bytes,
		       row_bytes);
		kvi_planes_refresh_master(&table->planes, (struct span){unit, 1});
	}
}

bool kvi_rows_begin_push(struct table *table, size_t rows)
{
	struct row_batch *batch = &context_of(table)->batch;

	batch->input_count = batch->target_count = 0;
	if (array_reserve(batch->inputs, batch->input_capacity, rows) &&
	    array_reserve(batch->targets, batch->target_capacity, rows))
		return kvi_rows_reserve(table, rows);
	kvi_error_set("it can't list a push of %zu rows", rows);
	return false;
}

void kvi_rows_gather(struct table *table, struct row_list list)
{
	struct row_batch *batch = &context_of(table)->batch;
	size_t row_bytes = spec_bytes(&table->planes.store.spec);

	for (size_t at = 0; at < list.count; at++) {
		struct row_entry *entry = find(table, list.ids[at]);
		size_t input = batch->input_count++;

		prefetch_entry(table, list, at + AHEAD);
		if (!entry->row)
			create_row(table, entry, list.ids[at]);
		batch->inputs[input] = (struct row_input){list.rows + at * row_bytes, 0};
		if (entry->target) {
			struct row_target *target = &batch->targets[entry->target - 1];

			target->last = batch->inputs[target->last].next = input;
		} else {
			batch->targets[batch->target_count++] =
				(struct row_target){entry, entry->row - 1, input, input};
			entry->target = (uint32_t)batch->target_count;
		}
	}
}

static void prefetch_target(const struct table *table, const struct row_batch *batch, size_t at)
{
	if (at >= batch->target_count)
		return;
	__builtin_prefetch(batch->targets[at].entry);
	for (enum plane plane = 0; plane < PLANE_IDS; plane++)
		prefetch_unit(table, plane, batch->targets[at].unit);
}

void kvi_rows_apply(struct table *table, struct step step, uint32_t divisor)
{
	const struct row_batch *batch = &context_of(table)->batch;

	for (size_t at = 0; at < batch->target_count; at++) {
		const struct row_target *target = &batch->targets[at];
		struct sum_pass pass = {.dtype = table->planes.store.spec.dtype,
					.count = table->planes.store.spec.count,
					.carry = context_of(table)->carry,
					.divisor = divisor};
		size_t input = target->first;

		prefetch_target(table, batch, at + AHEAD);
		do {
			if (pass.input_count == SUM_MAX_INPUTS) {
				kvi_sum_run(context_of(table)->kernels, &pass);
				pass.resume = true;
				pass.input_count = 0;
			}
			pass.inputs[pass.input_count++] = batch->inputs[input].row;
		} while ((input = batch->inputs[input].next));
		kvi_update_aim(&table->planes, step, target->unit, target->entry->id, &pass);
		if (pass.output_count)
			kvi_sum_run(context_of(table)->kernels, &pass);
		target->entry->target = 0;
	}
}
