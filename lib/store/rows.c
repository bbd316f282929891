#include "store/rows.h"

#include "base/error.h"
#include "store/update.h"
#include "sum/initial.h"

/* Of a row; the CPU follows a longer one by itself. */
enum { FETCHED_BYTES = 8 * CACHE_LINE };
/* Of rows that are on their way from memory. */
enum { AHEAD_BYTES = 8192, MAX_AHEAD = 64 };

static struct store_context *context_of(const struct rows *rows)
{
	return rows->planes.store.context;
}

int kvi_rows_init(struct rows *rows)
{
	kvi_planes_init(&rows->planes);
	rows->planes.set = 1U << PLANE_VALUE;
	kvi_index_init(&rows->index);
	kvi_index_init(&rows->candidates);
	rows->floors = rows->candidate_floors = rows->pushes = kvi_column_chunked(sizeof(uint32_t));
	kvi_deletions_init(&rows->deletions, context_of(rows)->budget);
	return kvi_update_init(&rows->planes);
}

/* Every column, and the units that it needs at the present capacities. */
static size_t list_columns(struct rows *rows, struct column_demand *demands)
{
	uint64_t units = rows->planes.capacity, candidates = rows->candidate_capacity;
	size_t count = 0;

	for_each_plane(plane, rows->planes.set)
		demands[count++] = (struct column_demand){&rows->planes.data[plane], units};
	demands[count++] = (struct column_demand){&rows->index.headers, units};
	demands[count++] =
		(struct column_demand){&rows->index.heads, index_heads_for(&rows->index, units)};
	demands[count++] = (struct column_demand){&rows->candidates.headers, candidates};
	demands[count++] = (struct column_demand){&rows->candidates.heads,
						  index_heads_for(&rows->candidates, candidates)};
	demands[count++] = (struct column_demand){&rows->pushes, candidates};
	demands[count++] = (struct column_demand){&rows->floors, div_up(units, FLOOR_UNITS)};
	demands[count++] =
		(struct column_demand){&rows->candidate_floors, div_up(candidates, FLOOR_UNITS)};
	return count;
}

void kvi_rows_vacate(struct rows *rows)
{
	struct column_demand demands[MAX_COLUMNS];

	kvi_rows_clear(rows);
	rows->planes.capacity = rows->candidate_capacity = 0;
	for (size_t i = list_columns(rows, demands); i--;)
		kvi_column_free(context_of(rows), demands[i].column);
}

void kvi_rows_free(struct rows *rows)
{
	kvi_rows_vacate(rows);
	kvi_update_release(&rows->planes);
}

uint64_t kvi_rows_bytes(const struct rows *rows)
{
	struct column_demand demands[MAX_COLUMNS];
	struct rows copy = *rows;
	uint64_t bytes = 0;

	for (size_t i = list_columns(&copy, demands); i--;)
		bytes += kvi_column_bytes(demands[i].column);
	list_for_each(struct deletion_block, block, &rows->deletions.blocks, node)
		bytes += sizeof(*block);
	return bytes;
}

uint64_t kvi_rows_bytes_for(const struct rows *rows, unsigned set, struct rows_room room)
{
	struct column_demand demands[MAX_COLUMNS];
	struct rows copy = *rows;
	uint64_t bytes = 0;

	index_clear(&copy.index);
	index_clear(&copy.candidates);
	copy.planes.set = set;
	copy.planes.capacity = room.rows;
	copy.candidate_capacity = room.candidates;
	for (size_t i = list_columns(&copy, demands); i--;)
		bytes += kvi_column_bytes_for(demands[i].column, demands[i].units);
	return bytes;
}

uint64_t kvi_rows_bytes_each(const struct rows *rows)
{
	uint64_t indexed = sizeof(struct row_header) + sizeof(uint32_t);
	uint64_t bytes = rows_spec(rows)->admit_after ? 2 * indexed + sizeof(uint32_t) : indexed;

	for_each_plane(plane, rows->planes.set)
		bytes += plane_bytes(&rows->planes, plane, 1);
	return bytes;
}

static uint64_t candidates_with(const struct rows *rows, uint64_t more)
{
	return rows->candidates.count + (rows_spec(rows)->admit_after ? more : 0);
}

int kvi_rows_check_room(struct rows_room room)
{
	if (max_u64(room.rows, room.candidates) <= MAX_UNITS)
		return 0;
	return kvi_fail(-ENOMEM, "a lane can have at most %u rows of a table: add lanes or servers",
			MAX_UNITS);
}

int kvi_rows_reserve(struct rows *rows, struct rows_room room, const char *what)
{
	uint64_t had = rows->planes.capacity, had_candidates = rows->candidate_capacity;
	struct column_demand demands[MAX_COLUMNS];

	if (room.rows <= had && room.candidates <= had_candidates)
		return 0;
	if (kvi_rows_check_room(room))
		return -ENOMEM;
	rows->planes.capacity = max_u64(room.rows, had);
	rows->candidate_capacity = max_u64(room.candidates, had_candidates);

	int status = kvi_columns_grow(context_of(rows), demands, list_columns(rows, demands), what);

	if (status) {
		rows->planes.capacity = had;
		rows->candidate_capacity = had_candidates;
	}
	return status;
}

int kvi_rows_make_room(struct rows *rows, uint64_t more, const char *what)
{
	return kvi_rows_reserve(
		rows, (struct rows_room){rows->index.count + more, candidates_with(rows, more)},
		what);
}

bool kvi_rows_trim(struct rows *rows, uint64_t more)
{
	struct column_demand demands[MAX_COLUMNS];

	rows->planes.capacity = min_u64(rows->planes.capacity, rows->index.count + more);
	rows->candidate_capacity = min_u64(rows->candidate_capacity, candidates_with(rows, more));
	for (size_t i = list_columns(rows, demands); i--;)
		if (kvi_column_trim(context_of(rows), demands[i].column, demands[i].units))
			return true;
	return false;
}

void kvi_rows_find(const struct rows *rows, const uint64_t *ids, size_t count, uint32_t *units)
{
	kvi_index_find_batch(&rows->index, ids, count, units);
	for (size_t i = 0; rows_spec(rows)->expire_after && i < count; i++)
		if (units[i] != NO_ROW &&
		    rows_has_expired(rows, index_header(&rows->index, units[i])->stamp))
			units[i] = NO_ROW;
}

void kvi_rows_prefetch(const struct rows *rows, enum plane plane, uint32_t unit)
{
	const char *start = unit == NO_ROW ? NULL : plane_at(&rows->planes, plane, unit);

	if (start)
		prefetch_bytes(start, min_u64(plane_bytes(&rows->planes, plane, 1), FETCHED_BYTES));
}

static void initial_value(const struct rows *rows, uint64_t id, char *to)
{
	const struct spec *spec = rows_spec(rows);
	const struct initial_rows initial = {spec->dtype, spec->count, spec->init_range,
					     spec->seed};

	kvi_initial_row(context_of(rows)->kernels, &initial, id, to);
}

/* The master copy of a row that was never written is its initial value. */
static void read_unwritten_state(const struct rows *rows, enum plane plane, uint64_t id, char *to)
{
	const struct store_context *context = context_of(rows);

	if (plane == PLANE_MASTER) {
		initial_value(rows, id, context->carry);
		kvi_sum_convert(context->kernels, to, KVL_F32, context->carry,
				rows_spec(rows)->dtype, rows_spec(rows)->count);
	} else {
		memset(to, 0, plane_bytes(&rows->planes, plane, 1));
	}
}

/* A call for each short row would cost as much as its copy. */
static inline void copy_row(char *to, const char *from, size_t bytes)
{
	if (bytes % CACHE_LINE || bytes > 2 * CACHE_LINE) {
		memcpy(to, from, bytes);
		return;
	}
	memcpy(to, from, CACHE_LINE);
	if (bytes > CACHE_LINE)
		memcpy(to + CACHE_LINE, from + CACHE_LINE, CACHE_LINE);
}

static void read_values(const struct rows *rows, struct row_list list, const uint32_t *units)
{
	/* The fields of a copy can stay in registers. */
	const struct column values = rows->planes.data[PLANE_VALUE];
	size_t bytes = values.unit_bytes, fetched = min_u64(bytes, FETCHED_BYTES);
	size_t ahead = clamp_u64(AHEAD_BYTES / fetched, 1, MAX_AHEAD);

	for (size_t next = 0; next < list.count + ahead; next++) {
		size_t i = next - ahead;

		if (next < list.count && units[next] != NO_ROW)
			prefetch_bytes(column_at(&values, units[next]), fetched);
		if (next < ahead)
			continue;
		if (units[i] == NO_ROW)
			initial_value(rows, list.ids[i], row_list_at(list, i, bytes));
		else
			copy_row(row_list_at(list, i, bytes), column_at(&values, units[i]), bytes);
	}
}

static void read_state(const struct rows *rows, enum plane plane, struct row_list list,
		       const uint32_t *units)
{
	enum { AHEAD = 16 };
	size_t bytes = plane_bytes(&rows->planes, plane, 1);

	for (size_t i = 0; i < list.count; i++) {
		char *to = row_list_at(list, i, bytes);

		if (i + AHEAD < list.count)
			kvi_rows_prefetch(rows, plane, units[i + AHEAD]);
		if (units[i] == NO_ROW)
			read_unwritten_state(rows, plane, list.ids[i], to);
		else
			kvi_planes_read(&rows->planes, plane, (struct span){units[i], 1}, to);
	}
	kvi_update_reveal_initial(&rows->planes, plane, list.rows, list.count);
}

void kvi_rows_read(const struct rows *rows, enum plane plane, struct row_list list)
{
	uint32_t units[INDEX_BATCH];

	kvi_rows_find(rows, list.ids, list.count, units);
	if (plane == PLANE_VALUE)
		read_values(rows, list, units);
	else
		read_state(rows, plane, list, units);
}

static void lower_floor(struct rows *rows, const struct row_index *index, uint32_t unit)
{
	uint32_t *floor = rows_floor(rows, index, unit), stamp = index_header(index, unit)->stamp;

	if (rows_age(rows, stamp) > rows_age(rows, *floor))
		*floor = stamp;
}

uint32_t kvi_rows_add_unit(struct rows *rows, struct row_index *index, uint64_t id, uint32_t stamp)
{
	uint32_t unit = kvi_index_add(index, id, stamp);

	if (unit % FLOOR_UNITS)
		lower_floor(rows, index, unit);
	else
		*rows_floor(rows, index, unit) = stamp;
	return unit;
}

/* The last unit takes its place. */
static void remove_unit(struct rows *rows, struct row_index *index, uint32_t unit)
{
	kvi_index_remove(index, unit);
	if (unit < index->count)
		lower_floor(rows, index, unit);
}

/* A row with no state, and no value yet. */
static uint32_t occupy(struct rows *rows, uint64_t id, uint32_t unit)
{
	const struct planes *planes = &rows->planes;

	if (unit == NO_ROW)
		unit = kvi_rows_add_unit(rows, &rows->index, id, rows_next_stamp(rows));
	index_header(&rows->index, unit)->stamp = rows_next_stamp(rows);
	for_each_plane(plane, planes->set & ~(1U << PLANE_VALUE | 1U << PLANE_MASTER))
		memset(plane_at(planes, plane, unit), 0, plane_bytes(planes, plane, 1));
	return unit;
}

uint32_t kvi_rows_create(struct rows *rows, uint64_t id, uint32_t unit)
{
	unit = occupy(rows, id, unit);
	initial_value(rows, id, plane_at(&rows->planes, PLANE_VALUE, unit));
	kvi_planes_refresh_master(&rows->planes, (struct span){unit, 1});
	return unit;
}

void kvi_rows_write(struct rows *rows, enum plane plane, struct row_list list)
{
	const struct planes *planes = &rows->planes;
	uint32_t units[INDEX_BATCH];

	kvi_rows_delete_candidates(rows, list.ids, list.count);
	kvi_index_find_batch(&rows->index, list.ids, list.count, units);
	for (size_t i = 0; i < list.count; i++) {
		uint64_t id = list.ids[i];
		/* An id that the batch repeats may have been added since. */
		uint32_t unit = units[i] == NO_ROW ? kvi_index_find(&rows->index, id) : units[i];

		if (unit == NO_ROW ||
		    rows_has_expired(rows, index_header(&rows->index, unit)->stamp))
			unit = plane == PLANE_VALUE ? occupy(rows, id, unit)
						    : kvi_rows_create(rows, id, unit);
		index_header(&rows->index, unit)->stamp = rows_next_stamp(rows);
		kvi_planes_write(planes, plane, (struct span){unit, 1},
				 row_list_at(list, i, plane_bytes(planes, plane, 1)));
		if (plane == PLANE_VALUE)
			kvi_planes_refresh_master(planes, (struct span){unit, 1});
	}
	kvi_index_balance(&rows->index);
}

static uint32_t *pushes_of(const struct rows *rows, uint64_t candidate)
{
	return column_at(&rows->pushes, candidate);
}

static void remove_candidate(struct rows *rows, uint32_t candidate)
{
	remove_unit(rows, &rows->candidates, candidate);
	*pushes_of(rows, candidate) = *pushes_of(rows, rows->candidates.count);
}

bool kvi_rows_admit(struct rows *rows, uint64_t id)
{
	uint32_t candidate = kvi_index_find(&rows->candidates, id);

	if (candidate == NO_ROW) {
		candidate = kvi_rows_add_unit(rows, &rows->candidates, id, rows_next_stamp(rows));
		*pushes_of(rows, candidate) = 1;
		return false;
	}

	struct row_header *header = index_header(&rows->candidates, candidate);
	uint32_t *pushes = pushes_of(rows, candidate);

	if (header->stamp == rows_next_stamp(rows))
		return false;
	*pushes = rows_has_expired(rows, header->stamp) ? 1 : *pushes + 1;
	header->stamp = rows_next_stamp(rows);
	if (*pushes < rows_spec(rows)->admit_after)
		return false;
	remove_candidate(rows, candidate);
	return true;
}

void kvi_rows_balance(struct rows *rows)
{
	kvi_index_balance(&rows->index);
	kvi_index_balance(&rows->candidates);
}

static void remove_row(struct rows *rows, uint32_t unit)
{
	const struct planes *planes = &rows->planes;
	const struct row_header header = *index_header(&rows->index, unit);

	remove_unit(rows, &rows->index, unit);
	for_each_plane(plane, unit == rows->index.count ? 0 : planes->set)
		memcpy(plane_at(planes, plane, unit), plane_at(planes, plane, rows->index.count),
		       plane_bytes(planes, plane, 1));
	kvi_deletions_add(&rows->deletions, header.id,
			  rows_has_expired(rows, header.stamp) ? rows_expiry_of(rows, header.stamp)
							       : rows->step + 1,
			  rows->index.count);
}

/* Each removal moves a unit, so the batch's look-up only fills the cache. */
static void remove_ids(struct rows *rows, struct row_index *index, const uint64_t *ids,
		       size_t count, void (*remove)(struct rows *, uint32_t))
{
	uint32_t units[INDEX_BATCH];
	size_t found = 0;

	kvi_index_find_batch(index, ids, count, units);
	for (size_t i = 0; i < count; i++)
		found += units[i] != NO_ROW;
	kvi_index_prepare_removals(index, found);
	for (size_t i = 0; i < count; i++)
		if (units[i] != NO_ROW && (units[i] = kvi_index_find(index, ids[i])) != NO_ROW)
			remove(rows, units[i]);
	kvi_index_balance(index);
}

void kvi_rows_delete(struct rows *rows, const uint64_t *ids, size_t count)
{
	remove_ids(rows, &rows->index, ids, count, remove_row);
}

void kvi_rows_delete_candidates(struct rows *rows, const uint64_t *ids, size_t count)
{
	if (rows->candidates.count)
		remove_ids(rows, &rows->candidates, ids, count, remove_candidate);
}

void kvi_rows_clear(struct rows *rows)
{
	struct deletions *deletions = &rows->deletions;

	kvi_deletions_clear(deletions);
	if (rows->index.count)
		deletions->horizon = max_u64(deletions->horizon, rows->step + 1);
	index_clear(&rows->index);
	index_clear(&rows->candidates);
}
