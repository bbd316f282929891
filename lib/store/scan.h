/*
 * Lists the ids of a table's rows, changes or deletions, a page at a time, and changes no row.
 *
 * It goes from the last unit to the first. A removal moves the last unit down, so a scan that is
 * under way never misses a row, though it may meet one again.
 */
#pragma once

#include "store/rows.h"

/* Where to go on from, which is 0 both at the start and at the end; and the ids. */
struct scan_page {
	uint64_t place, count;
	uint64_t ids[];
};

/* -ESTALE if the deletions after that step aren't all known. */
int kvi_scan_check_since(const struct rows *rows, uint64_t since);

/* Looks a little further, for a request of one of the scans' kinds. Returns at how many. */
size_t kvi_scan_run(struct rows *rows, const struct request_record *record, struct scan_page *page);

/* How many of the units from `first` on, up to `end`, have rows that haven't expired. */
uint64_t kvi_scan_count(const struct rows *rows, uint64_t first, uint64_t end);
