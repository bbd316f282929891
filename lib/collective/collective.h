/*
 * A worker's groups and their ops. docs/internals/architecture.md has the design.
 *
 * It has no thread of its own for data. Whoever drives the worker's links copies and sums, as the
 * records come, and calls kvi_collectives_advance after each poll. Unless a function says
 * otherwise, its caller holds the node's lock.
 */
#pragma once

#include "collective/watch.h"

void kvi_collectives_init(struct collectives *collectives, struct node_lock *lock);
/* Closes the links, and fails every op with the job's failure, if there is one. */
void kvi_collectives_stop(struct collectives *collectives, const struct failure *failure);
/* Without the lock, and after that. */
void kvi_collectives_destroy(struct collectives *collectives);

/* `workers` may be NULL, for all. */
int kvi_collectives_open_group(struct collectives *collectives, const char *name,
			       const int *workers, size_t count, kvl_group **opened);
int kvi_collectives_close_group(kvl_group *group);
void kvi_collectives_abort_group(kvl_group *group, const char *reason);
void kvi_collectives_set_timeout(kvl_group *group, uint64_t timeout);
/* TRANSPORT_AUTO if there has been no link. */
enum transport kvi_collectives_transport(const kvl_group *group, unsigned rank);

static inline int group_check_open(const kvl_group *group)
{
	return group->is_open ? 0 : kvi_fail(-EINVAL, "the group was closed");
}

/*
 * Checks an op on a group, and appends it to `batch`. Start the batch or discard it. It may release
 * the lock for an op on device memory.
 */
int kvi_collectives_prepare(struct collectives *collectives, const struct kvl_op *args,
			    struct waitable *target, struct list *batch);
void kvi_collectives_discard(struct list *batch);
void kvi_collectives_start(struct collectives *collectives, struct list *batch, uint64_t now);

/* Whether there is work that needs no news, so that the driver must not sleep. */
static inline bool collectives_have_work(const struct collectives *collectives)
{
	return !list_empty(&collectives->sending) || !list_empty(&collectives->launching) ||
	       !list_empty(&collectives->copying) || !list_empty(&collectives->mesh.hang_ups);
}

/* After each poll. */
static inline void collectives_end_gathering(struct collectives *collectives)
{
	while (!list_empty(&collectives->gathering))
		group_wake(list_first(&collectives->gathering, kvl_group, launch_node));
}

/* Does a bounded part of the work. Flush the poll group afterwards. */
void kvi_collectives_advance(struct collectives *collectives);

static inline bool collectives_need_driver(const struct collectives *collectives)
{
	return collectives->pending || collectives->mesh.unsettled ||
	       collectives_have_work(collectives) || collectives->starved;
}

/* Returns when to call it again. */
static inline uint64_t collectives_watch(struct collectives *collectives, uint64_t now)
{
	if (now >= collectives->next_look)
		kvi_groups_watch(collectives, now);
	return collectives->next_look;
}

/* CONTROL_CONTACT. False if it makes no sense. */
bool kvi_collectives_take_contact(struct collectives *collectives,
				  const struct control_message *message);

/* With no op pending. Closes every group. The worker may leave once it needs no driver. */
void kvi_collectives_leave(struct collectives *collectives);

/* Calls `visit` for each group's oldest collective, and its oldest send or receive. */
void kvi_collectives_list_waits(const struct collectives *collectives,
				void (*visit)(void *context, const struct group_wait *wait),
				void *context);
/*
 * Whether nothing here can happen until a record comes. If so, and an op is pending, `where` gets
 * the oldest: `a barrier of group "world"`.
 */
bool kvi_collectives_are_stuck(const struct collectives *collectives, char *where, size_t size);
