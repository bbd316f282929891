/*
 * A push to a table. It first gathers all of its lists by id, in rank order, and then updates each
 * row once. Nothing else may use the rows from its beginning until the last has been updated.
 */
#pragma once

#include "store/rows.h"
#include "sum/update.h"

/* Starts as zeros. */
struct push {
	struct row_input *inputs;
	struct row_target *targets;
	size_t capacity, input_count, target_count, updated;
	uint32_t divisor;
};

/* For so many ids in all. `divisor` is a mean's, or 0. End it whatever this returns. */
int kvi_push_begin(struct push *push, const struct rows *rows, size_t ids, uint32_t divisor);
void kvi_push_end(struct push *push, const struct rows *rows);

/* It may add a row or a candidate for each id. The list must last until its rows are updated. */
void kvi_push_gather(struct push *push, struct rows *rows, struct row_list list);
/* After the last list: the table and its updater take their step. */
void kvi_push_take_step(struct rows *rows);
/* Updates at most so many rows, and returns how many. */
size_t kvi_push_update(struct push *push, struct rows *rows, size_t most);
