/* A tensor whose units are rows, found by id. False means that memory ran out, and sets the error.
 */
#pragma once

#include "store/tensor.h"

/* Some ids, and room for a row each. Both are aligned for their type. */
struct row_list {
	const uint64_t *ids;
	char *rows;
	size_t count;
};

/* The rows of one push, from any number of lists, gathered by id. A lane reuses it. */
struct row_batch {
	struct row_input *inputs;
	size_t input_count, input_capacity;
	struct row_target *targets;
	size_t target_count, target_capacity;
};

void kvi_table_init(struct tensor *table);
/* Frees every row; it can be filled again. */
void kvi_table_clear(struct tensor *table);

/* Makes room for that many more rows, so that kvi_table_add can't fail. */
bool kvi_table_reserve(struct tensor *table, size_t rows);
/* The unit of a row, which is all zeros if it is new. */
uint64_t kvi_table_add(struct tensor *table, uint64_t id);

/* Likewise, but a new row has its initial value. */
uint64_t kvi_table_touch(struct tensor *table, const struct scratch *scratch, uint64_t id);

#define NO_ROW UINT64_MAX

/* The unit of a row, or NO_ROW if it was never written. */
uint64_t kvi_table_find(const struct tensor *table, uint64_t id);

/* Copies at most `room` ids, from the unit `first` on, and returns how many. */
size_t kvi_table_scan(const struct tensor *table, uint64_t first, uint64_t *ids, size_t room);

void kvi_table_pull(const struct tensor *table, const struct scratch *scratch,
		    struct row_list list);
bool kvi_table_set(struct tensor *table, const struct scratch *scratch, struct row_list list);

/* Reserve for all of a push's lists, gather each in rank order, and then apply. */
bool kvi_table_begin_push(struct tensor *table, struct row_batch *batch, size_t rows);
void kvi_table_gather(struct tensor *table, const struct scratch *scratch, struct row_batch *batch,
		      struct row_list list);
void kvi_table_apply(struct tensor *table, const struct scratch *scratch, struct row_batch *batch,
		     const struct step *step, uint32_t divisor);
void kvi_row_batch_destroy(struct row_batch *batch);
