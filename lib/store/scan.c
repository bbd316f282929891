/*
 * A scan of deletions first lists the rows that have expired but are still there, and then the
 * deletions that are kept, newest first. In that order it can't miss a row that is swept meanwhile.
 */
#include "store/scan.h"

#include "base/error.h"

enum { MOST_SEEN = 4096 };

/* The rest of such a place is the low bits of how many deletions come before it. */
#define IN_DELETIONS (SCAN_PLACES / 2)

int kvi_scan_check_since(const struct rows *rows, uint64_t since)
{
	if (since > rows->step)
		return kvi_fail(-ESTALE,
				"it is at step %" PRIu64 ", and has not had step %" PRIu64
				"; read all of its rows afresh",
				rows->step, since);
	if (since < rows->undone)
		return kvi_fail(-ESTALE,
				"a restore has replaced what it had up to step %" PRIu64
				"; read all of its rows afresh",
				rows->undone - 1);
	if (since < rows->deletions.horizon)
		return kvi_fail(-ESTALE,
				"it knows its deletions only after step %" PRIu64
				", and not after step %" PRIu64 "; read all of its rows afresh",
				rows->deletions.horizon, since);
	return 0;
}

static bool is_wanted(const struct rows *rows, const struct request_record *record, uint32_t stamp)
{
	if (rows_has_expired(rows, stamp))
		return record->kind == OP_SCAN_DELETIONS &&
		       rows_expiry_of(rows, stamp) > record->since;
	return record->kind == OP_SCAN_ROWS ||
	       (record->kind == OP_SCAN_CHANGES && rows_step_of(rows, stamp) > record->since);
}

static size_t scan_units(const struct rows *rows, const struct request_record *record,
			 struct scan_page *page)
{
	uint64_t start = page->place ? min_u64(page->place, rows->index.count) : rows->index.count;
	uint64_t unit = start, stop = start - min_u64(start, MOST_SEEN);

	while (unit > stop && page->count < record->bytes) {
		const struct row_header *header = index_header(&rows->index, --unit);

		page->ids[page->count] = header->id;
		page->count += is_wanted(rows, record, header->stamp);
	}
	page->place = unit;
	return start - unit;
}

static uint64_t deletion_place(uint64_t number)
{
	return IN_DELETIONS | (number & (IN_DELETIONS - 1));
}

/* The block of the newest deletion before `end` that may be of a later step, or NULL. */
static const struct deletion_block *block_before(struct deletions *deletions, uint64_t end,
						 uint64_t since)
{
	const struct deletion_block *block = deletions->last_scanned;
	const struct list *at =
		block && end <= block->first + block->count ? &block->node : deletions->blocks.prev;

	for (; at != &deletions->blocks; at = at->prev) {
		block = container_of(at, struct deletion_block, node);
		if (block->first < end && block->newest > since)
			return deletions->last_scanned = block;
	}
	return NULL;
}

/* Drops the ids from `first` on that have a row again. */
static void drop_present(const struct rows *rows, struct scan_page *page, uint64_t first)
{
	uint64_t end = page->count;
	uint32_t units[INDEX_BATCH];

	page->count = first;
	for (; first < end; first += INDEX_BATCH) {
		size_t count = min_u64(end - first, INDEX_BATCH);

		kvi_rows_find(rows, &page->ids[first], count, units);
		for (size_t i = 0; i < count; i++)
			if (units[i] == NO_ROW)
				page->ids[page->count++] = page->ids[first + i];
	}
}

static size_t scan_deletions(struct rows *rows, const struct request_record *record,
			     struct scan_page *page)
{
	struct deletions *deletions = &rows->deletions;
	uint64_t behind = (deletions->total - page->place) & (IN_DELETIONS - 1);
	uint64_t end = deletions->total - min_u64(behind, deletions->total), listed = page->count;
	const struct deletion_block *block = block_before(deletions, end, record->since);

	if (!block) {
		page->place = 0;
		return 0;
	}

	size_t at = min_u64(end - block->first, block->count);

	while (at && page->count < record->bytes)
		if (deletion_step(block, --at) > record->since)
			page->ids[page->count++] = block->ids[at];
	drop_present(rows, page, listed);
	page->place = deletion_place(block->first + at);
	return MOST_SEEN * 4; /* a look-up costs far more than a stamp */
}

size_t kvi_scan_run(struct rows *rows, const struct request_record *record, struct scan_page *page)
{
	if (record->kind != OP_SCAN_DELETIONS)
		return scan_units(rows, record, page);
	if (page->place & IN_DELETIONS)
		return scan_deletions(rows, record, page);

	size_t seen = 0;

	if (rows_spec(rows)->expire_after)
		seen = scan_units(rows, record, page);
	else
		page->place = 0;
	if (!page->place)
		page->place = deletion_place(rows->deletions.total);
	return seen;
}

uint64_t kvi_scan_count(const struct rows *rows, uint64_t first, uint64_t end)
{
	uint64_t count = 0;

	for (uint64_t unit = first; unit < end; unit++)
		count += !rows_has_expired(rows, index_header(&rows->index, unit)->stamp);
	return count;
}
