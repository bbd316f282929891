#include "store/sweep.h"

/* In a row's life. A steady stream of new ids then leaves at most 1/16 more units than rows. */
enum { LAPS = 16, MOST_SEEN = 4096 };

void kvi_sweep_plan_step(struct sweep *sweep, const struct rows *rows)
{
	uint64_t life = rows_spec(rows)->expire_after ? rows_spec(rows)->expire_after : MAX_AGE;
	uint64_t steps = max_u64(life / LAPS, 1);

	sweep->rows.due = div_up(rows->index.count, steps);
	sweep->candidates.due = div_up(rows->candidates.count, steps);
}

void kvi_sweep_plan_lap(struct sweep *sweep, const struct rows *rows)
{
	*sweep = (struct sweep){.rows.due = rows->index.count,
				.candidates.due = rows->candidates.count};
}

/* Lists the ids that have expired. */
static struct swept look(struct sweep_hand *hand, const struct rows *rows,
			 const struct row_index *index, uint64_t *ids, size_t room)
{
	struct swept swept = {0};

	if (!hand->place || hand->place > index->count)
		hand->place = index->count;

	size_t most = min_u64(min_u64(hand->due, hand->place), MOST_SEEN);

	for (; swept.seen < most && swept.removed < room; swept.seen++) {
		struct row_header *header = index_header(index, --hand->place);

		if (rows_has_expired(rows, header->stamp))
			ids[swept.removed++] = header->id;
		else if (rows_age(rows, header->stamp) > MAX_AGE)
			header->stamp = rows_next_stamp(rows) - MAX_AGE;
	}
	hand->due = swept.seen ? hand->due - swept.seen : 0;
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
