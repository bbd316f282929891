/* What a table remembers of its last full save, to tell what has changed since. */
#pragma once

#include "store/rows.h"

/* All zeros is none. */
struct table_base {
	bool exists;
	bool lost_candidates; /* to a deletion, which leaves no trace of them */
	unsigned planes;
	uint64_t step, resets;
	uint64_t deletions; /* that there had ever been */
	uint64_t units[HOLDING_COUNT];

	/*
	 * Rows that were set just before the save have the stamp of the step after it, as have
	 * those that the step goes on to write. If there are any, the latter set a bit here, by
	 * their hash.
	 */
	uint8_t *rewritten;
	uint64_t rewritten_mask;
};

/* `units` is how many entries of each kind were saved. */
void kvi_table_base_set(struct table_base *base, const struct rows *rows, const uint64_t *units);
void kvi_table_base_forget(struct table_base *base);
/* Whether stamps and deletions tell all that has changed. */
bool kvi_table_base_is_usable(const struct table_base *base, const struct rows *rows);

/* Whether a write must call kvi_table_base_note_write first. */
static inline bool table_base_watches(const struct table_base *base, const struct rows *rows)
{
	return base->rewritten && rows->step == base->step;
}

void kvi_table_base_note_write(struct table_base *base, struct row_list list);
/* False only if the row of that id and step is as it was saved. */
bool kvi_table_base_lacks(const struct table_base *base, uint64_t id, uint64_t step);
