#include "store/sweep.h"

/* In a row's life. A steady stream of new ids then leaves about 1/512 more units than rows. */
enum { LAPS = 512 };
/* Rows that expire together take this part of a life or more to go, so that no push waits long. */
enum { CLEARINGS = 16 };
enum { MOST_SEEN = 4096 };

static uint64_t life_of(const struct rows *rows)
{
	return rows_spec(rows)->expire_after ? rows_spec(rows)->expire_after : MAX_AGE;
}

static uint64_t floors_of(const struct row_index *index)
{
	return div_up(index->count, FLOOR_UNITS);
}

static void plan_share(struct sweep_hand *hand, const struct row_index *index, uint64_t life,
		       uint64_t pushed)
{
	hand->due = div_up(floors_of(index), max_u64(life / LAPS, 1));
	hand->quota = 2 * pushed + div_up(index->count, max_u64(life / CLEARINGS, 1));
}

void kvi_sweep_plan_step(struct sweep *sweep, const struct rows *rows, uint64_t pushed)
{
	plan_share(&sweep->rows, &rows->index, life_of(rows), pushed);
	plan_share(&sweep->candidates, &rows->candidates, life_of(rows), pushed);
}

void kvi_sweep_plan_lap(struct sweep *sweep, const struct rows *rows)
{
	sweep->rows = (struct sweep_hand){.due = floors_of(&rows->index), .quota = UINT64_MAX};
	sweep->candidates =
		(struct sweep_hand){.due = floors_of(&rows->candidates), .quota = UINT64_MAX};
}

/* Lists the expired ids of one floor, from `first` on, and raises the floor to the rest. */
static size_t list_expired(const struct rows *rows, const struct row_index *index, uint64_t first,
			   uint64_t *ids, size_t room)
{
	uint32_t oldest = 0;
	size_t listed = 0;

	for (uint64_t unit = min_u64(first + FLOOR_UNITS, index->count); unit-- > first;) {
		struct row_header *header = index_header(index, unit);

		if (rows_has_expired(rows, header->stamp) && listed < room) {
			ids[listed++] = header->id;
			continue;
		}
		if (rows_age(rows, header->stamp) > MAX_AGE)
			header->stamp = rows_next_stamp(rows) - MAX_AGE;
		oldest = (uint32_t)max_u64(oldest, rows_age(rows, header->stamp));
	}
	*rows_floor(rows, index, first) = rows_next_stamp(rows) - oldest;
	return listed;
}

static struct swept look(struct sweep_hand *hand, const struct rows *rows,
			 const struct row_index *index, uint64_t *ids, size_t most_removed)
{
	size_t room = min_u64(most_removed, hand->quota);
	uint64_t life = life_of(rows);
	struct swept swept = {0};

	if (!hand->place || hand->place > floors_of(index))
		hand->place = floors_of(index);
	for (; hand->due && hand->place && swept.seen < MOST_SEEN && swept.removed < room;
	     swept.seen++) {
		uint64_t first = (hand->place - 1) * FLOOR_UNITS;

		/* It stays at a floor until it finds it young, as the list may have been too short.
		 */
		if (rows_age(rows, *rows_floor(rows, index, first)) > life) {
			swept.removed += list_expired(rows, index, first, ids + swept.removed,
						      room - swept.removed);
			swept.seen += FLOOR_UNITS;
			continue;
		}
		hand->place--;
		hand->due--;
	}
	hand->quota -= swept.removed;
	return swept;
}

struct swept kvi_sweep_run(struct sweep *sweep, struct rows *rows, size_t most_removed)
{
	uint64_t ids[INDEX_BATCH];
	struct swept swept = look(&sweep->rows, rows, &rows->index, ids, most_removed);

	if (swept.removed)
		kvi_rows_delete(rows, ids, swept.removed);
	if (swept.seen)
		return swept;
	swept = look(&sweep->candidates, rows, &rows->candidates, ids, most_removed);
	if (swept.removed)
		kvi_rows_delete_candidates(rows, ids, swept.removed);
	return swept;
}
