/* Says whom the ops on groups wait for, and times them out. */
#pragma once

#include "collective/state.h"

/* A group's oldest collective, or its oldest send or receive. */
struct group_wait {
	const char *group;
	uint64_t since;
	int missing;           /* the lowest worker that it waits for, or -1 */
	char text[REASON_MAX]; /* "for worker 2 to call an all-reduce (sum) of 4 f32" */
};

void kvi_group_wait_describe(const struct group_op *op, struct group_wait *wait);
/* Logs the stalls and fails the groups that are due, and sets `next_look`. */
void kvi_groups_watch(struct collectives *collectives, uint64_t now);

/* NULL if the list is empty. */
static inline struct group_op *oldest_op(const struct list *pending)
{
	return list_empty(pending) ? NULL : list_first(pending, struct group_op, age_node);
}

static inline uint64_t group_op_deadline(const struct group_op *op)
{
	uint64_t timeout = op->group->timeout;

	return timeout == NEVER || op->is_untimed ? NEVER : op->stall.since + timeout;
}

/* When an op must next be looked at. */
static inline uint64_t group_op_due(const struct group_op *op)
{
	return min_u64(op->stall.due, group_op_deadline(op));
}
