/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Pulls of a sync key that must see one version of it, and hold no writer up.
 *
 * An observer's pull reads from the value itself until a writer comes, and then from a copy of what
 * it has yet to read. That keeps its part of one stripe whole.
 *
 * Across stripes the worker compares the replies' stamps, and asks again if they differ. If it
 * reaches the lanes too far apart in time for that ever to succeed, it asks them to linger until a
 * write whose number is a multiple of a period: that is the same write on every stripe.
 */
#include "server/lane.h"

#define MAX_LINGER (2 * SECOND)

static void move_to_copy(struct lane *lane, struct task *task)
{
	const struct tensor *tensor = &task->stripe->tensor;
	uint64_t done = task->next - task->part.offset, bytes = task->part.bytes - done;

	if (!bytes)
		return;
	if (!kvi_budget_take(tensor->home.budget, bytes, "a copy")) {
		task->copy = kvi_buffer_cache_take(&lane->payloads, bytes);
		if (!task->copy)
			kvi_budget_give(tensor->home.budget, bytes);
	}
	if (!task->copy) {
		task->torn = true;
		return;
	}
	memcpy(task->copy, task->value + done, bytes);
	task->copy_bytes = bytes;
	task->value = task->copy;
	task->value_offset = task->next;
}

void kvi_readers_detach(struct lane *lane, struct stripe *stripe)
{
	list_drain(struct task, task, &stripe->observers, node)
		move_to_copy(lane, task);
}

void kvi_reader_finish(struct lane *lane, struct task *task)
{
	list_remove(&task->node);
	if (!task->copy)
		return;
	kvi_buffer_cache_give(&lane->payloads, task->copy, task->copy_bytes);
	kvi_budget_give(task->stripe->tensor.home.budget, task->copy_bytes);
	task->copy = NULL;
}

void kvi_readers_free_copies(struct lane *lane)
{
	for (uint32_t index = 0; index < lane->tasks.capacity; index++) {
		struct task *task = slab_at(&lane->tasks, index);

		if (task && task->copy)
			kvi_buffer_cache_give(&lane->payloads, task->copy, task->copy_bytes);
	}
}

/* The patience outgrows the period, so that in the end it covers writes of any pace. */
void kvi_reader_linger(struct lane *lane, struct task *task)
{
	uint64_t period = min_u64(task->period, UINT16_MAX);

	task->linger_until = lane_time(lane) + min_u64(period * period * MILLISECOND, MAX_LINGER);
	list_append(&lane->lingering, &task->node);
}

static void stop_lingering(struct task *task, struct list *woken)
{
	task->period = 0;
	list_remove(&task->node);
	list_append(woken, &task->node);
}

void kvi_readers_wake(struct lane *lane, const struct stripe *stripe, uint32_t number,
		      struct list *woken)
{
	list_for_each(struct task, task, &lane->lingering, node)
		if (task->stripe == stripe && number % task->period == 0)
			stop_lingering(task, woken);
}

uint64_t kvi_readers_expire(struct lane *lane, struct list *woken)
{
	uint64_t next = NEVER;

	list_for_each(struct task, task, &lane->lingering, node) {
		if (task->linger_until <= lane_time(lane))
			stop_lingering(task, woken);
		else
			next = min_u64(next, task->linger_until);
	}
	return next;
}
