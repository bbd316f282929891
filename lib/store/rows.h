/*
 * A table's rows on one lane: their memory, and how they come and go.
 *
 * A header's stamp is the low half of the step that last wrote its row. A row expires by its stamp
 * alone, so it is gone at the same step on any number of lanes, though its unit stays until the
 * sweep finds it. Candidates are ids with too few pushes to be admitted, and expire likewise.
 */
#pragma once

#include "store/deletions.h"
#include "store/index.h"
#include "store/planes.h"

/* So many units in a row share a floor: a stamp that none of theirs is older than. */
enum { FLOOR_UNITS = 32 };

struct rows {
	struct planes planes;
	struct row_index index;
	struct row_index candidates;
	struct column floors, candidate_floors;
	struct column pushes;        /* of each candidate, as a uint32_t */
	uint64_t candidate_capacity; /* as the planes' */
	struct deletions deletions;
	uint64_t step;   /* pushes so far. Any other write belongs to the next */
	uint64_t undone; /* a step before this may be one that a restore has undone */
};

/* At most INDEX_BATCH ids, and room for a row each. Both are aligned for their type. */
struct row_list {
	const uint64_t *ids;
	char *rows;
	size_t count;
	const uint32_t *places; /* of the rows; NULL if they are in order */
};

static inline char *row_list_at(struct row_list list, size_t at, size_t row_bytes)
{
	return list.rows + (list.places ? list.places[at] : at) * row_bytes;
}

static inline const struct spec *rows_spec(const struct rows *rows)
{
	return &rows->planes.store.spec;
}

static inline uint32_t rows_next_stamp(const struct rows *rows)
{
	return (uint32_t)(rows->step + 1);
}

/* The sweep keeps every age within this, so that stamps can wrap. */
#define MAX_AGE (UINT32_C(1) << 31)

/* 1 for a row that the last push wrote. */
static inline uint32_t rows_age(const struct rows *rows, uint32_t stamp)
{
	return rows_next_stamp(rows) - stamp;
}

static inline uint64_t rows_step_of(const struct rows *rows, uint32_t stamp)
{
	return rows->step + 1 - rows_age(rows, stamp);
}

static inline bool rows_has_expired(const struct rows *rows, uint32_t stamp)
{
	return rows_spec(rows)->expire_after &&
	       rows_age(rows, stamp) > rows_spec(rows)->expire_after;
}

/* The step that ended a row which has expired. */
static inline uint64_t rows_expiry_of(const struct rows *rows, uint32_t stamp)
{
	return rows_step_of(rows, stamp) + rows_spec(rows)->expire_after;
}

/* `index` is that of the rows, or of the candidates. */
static inline uint32_t *rows_floor(const struct rows *rows, const struct row_index *index,
				   uint64_t unit)
{
	return column_at(index == &rows->index ? &rows->floors : &rows->candidate_floors,
			 unit / FLOOR_UNITS);
}

/* Free them whatever this returns. */
int kvi_rows_init(struct rows *rows);
void kvi_rows_free(struct rows *rows);

/* What one more id may cost. */
uint64_t kvi_rows_bytes_each(const struct rows *rows);
/*
 * Makes room for so many more rows, or candidates, which the calls that add them rely on. `what` is
 * as for kvi_columns_grow.
 */
int kvi_rows_make_room(struct rows *rows, uint64_t more, const char *what);

/* In all, for a restore. */
struct rows_room {
	uint64_t rows, candidates;
};

/* -ENOMEM if a lane can't number so many. */
int kvi_rows_check_room(struct rows_room room);
int kvi_rows_reserve(struct rows *rows, struct rows_room room, const char *what);
/* What they take, deletions included; and what they would with that room and set of planes. */
uint64_t kvi_rows_bytes(const struct rows *rows);
uint64_t kvi_rows_bytes_for(const struct rows *rows, unsigned set, struct rows_room room);
/* Leaves no row, no deletion and no room. */
void kvi_rows_vacate(struct rows *rows);

/* Frees some of the memory beyond the room for `more`. True if there is more to free. */
bool kvi_rows_trim(struct rows *rows, uint64_t more);

/* NO_ROW for the ids that have no row, or one that has expired. */
void kvi_rows_find(const struct rows *rows, const uint64_t *ids, size_t count, uint32_t *units);
void kvi_rows_prefetch(const struct rows *rows, enum plane plane, uint32_t unit);
/* The value, or a state or the master copy. */
void kvi_rows_read(const struct rows *rows, enum plane plane, struct row_list list);
void kvi_rows_write(struct rows *rows, enum plane plane, struct row_list list);

/* As kvi_index_add, to either index. The caller fills in the unit. */
uint32_t kvi_rows_add_unit(struct rows *rows, struct row_index *index, uint64_t id, uint32_t stamp);
/* Gives an id a row with its initial value and no state. `unit` is its expired one, or NO_ROW. */
uint32_t kvi_rows_create(struct rows *rows, uint64_t id, uint32_t unit);
/* Counts the next step's push for an id with no row, at most once. True if that admits it. */
bool kvi_rows_admit(struct rows *rows, uint64_t id);
/* After each batch of those two. */
void kvi_rows_balance(struct rows *rows);

/* These two take at most INDEX_BATCH ids, and pass over those that they don't have. */
void kvi_rows_delete(struct rows *rows, const uint64_t *ids, size_t count);
void kvi_rows_delete_candidates(struct rows *rows, const uint64_t *ids, size_t count);
/* It frees no memory, which takes longer. */
void kvi_rows_clear(struct rows *rows);
