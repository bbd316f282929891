/* SPDX-License-Identifier: Apache-2.0 */
/* A lane's part in the search for a deadlock, which cluster/deadlock.c explains. */
#include <stdio.h>

#include "server/lane.h"

/* One of the workers that something waits for, or -1. A paused one is preferred. */
struct blocker {
	int rank;
	bool paused;
};

static void consider(const struct control_probe *probe, unsigned rank, struct blocker *blocker)
{
	bool paused = rank_set_has(&probe->paused, rank);

	if (!blocker->paused && (paused || rank_set_has(&probe->stuck, rank)))
		*blocker = (struct blocker){(int)rank, paused};
}

static struct blocker round_blocker(struct lane *lane, const struct stripe *stripe,
				    const struct control_probe *probe)
{
	const bool *missing = kvi_round_mark_missing(&stripe->round, &lane->membership);
	struct blocker blocker = {-1, false};

	for (unsigned rank = 0; rank < lane->membership.workers; rank++)
		if (missing[rank])
			consider(probe, rank, &blocker);
	return blocker;
}

static struct blocker task_blocker(const struct lane *lane, const struct task *task,
				   const struct control_probe *probe)
{
	const struct stripe *stripe = task->stripe;
	unsigned own = list_first(&task->requests, struct request, seat.node)->peer->rank;
	struct blocker blocker = {-1, false};

	if (task->hold == HOLD_OWN_OP || (task->hold == HOLD_FIRST_VALUE && probe->is_everyone))
		blocker.rank = (int)own;
	for (unsigned rank = 0; task->hold == HOLD_STALENESS && rank < lane->membership.workers;
	     rank++)
		if (stripe->pushes[rank] < stripe->pushes[own] &&
		    stripe->pushes[own] - stripe->pushes[rank] >= stripe->tensor.spec.staleness)
			consider(probe, rank, &blocker);
	return blocker;
}

static void count(struct lane *lane, struct inquiry *inquiry, const struct list *requests,
		  struct blocker blocker)
{
	struct control_message *answer = &inquiry->answer;
	const struct request *first = list_first(requests, struct request, seat.node);
	uint64_t before = answer->findings.parked;
	char cause[300];

	if (blocker.rank < 0)
		return;
	list_for_each(struct request, request, requests, seat.node)
		answer->findings.parked +=
			rank_set_has(&inquiry->probe->stuck, request->peer->rank);
	if (blocker.paused ? answer->findings.paused >= 0
			   : answer->text[0] || answer->findings.parked == before)
		return;
	if (blocker.paused)
		answer->findings.paused = blocker.rank;
	kvi_stripe_describe_wait(lane, first->stripe, cause, sizeof(cause));
	snprintf(answer->text, sizeof(answer->text), "worker %u's %s of key \"%s\" waits %s",
		 first->peer->rank, kvi_op_name(first->record.kind),
		 first->stripe->tensor.spec.name, cause);
}

void kvi_lane_probe(struct lane *lane, void *argument)
{
	struct inquiry *inquiry = argument;

	list_for_each(struct stripe, stripe, &lane->stalls, stall_node) {
		if (stripe->round.count)
			count(lane, inquiry, &stripe->round.announcements,
			      round_blocker(lane, stripe, inquiry->probe));
		list_for_each(struct task, task, &stripe->held, node)
			count(lane, inquiry, &task->requests,
			      task_blocker(lane, task, inquiry->probe));
	}
}
