/* A table's rows, found by id. False means that memory ran out, and sets the error. */
#pragma once

#include "store/update.h"

struct table {
	struct planes planes;
	struct row_entry *index;
	uint64_t index_size, index_salt;
};

/* Some ids, and room for a row each. Both are aligned for their type. */
struct row_list {
	const uint64_t *ids;
	char *rows;
	size_t count;
};

void kvi_rows_init(struct table *table);
/* Frees every row; it can be filled again. */
void kvi_rows_clear(struct table *table);

/* Makes room for that many more rows, which the calls that add rows rely on. */
bool kvi_rows_reserve(struct table *table, size_t rows);
/* The unit of a row, which is all zeros if it is new. */
uint64_t kvi_rows_add(struct table *table, uint64_t id);
/* Likewise, but a new row has its initial value. */
uint64_t kvi_rows_touch(struct table *table, uint64_t id);

#define NO_ROW UINT64_MAX

/* The unit of a row, or NO_ROW if it was never written. */
uint64_t kvi_rows_find(const struct table *table, uint64_t id);

/* Copies at most `room` ids, from the unit `first` on, and returns how many. */
size_t kvi_rows_scan(const struct table *table, uint64_t first, uint64_t *ids, size_t room);

void kvi_rows_pull(const struct table *table, struct row_list list);
void kvi_rows_set(struct table *table, struct row_list list);

/* Reserve for all of a push's lists, gather each in rank order, and then apply. */
bool kvi_rows_begin_push(struct table *table, size_t rows);
void kvi_rows_gather(struct table *table, struct row_list list);
void kvi_rows_apply(struct table *table, struct step step, uint32_t divisor);
