#include "server/waits.h"

#include <stdio.h>

#include "server/turn.h"

const struct request *kvi_waits_first(const struct stripe *stripe)
{
	return first_request(stripe->round.count
				     ? &stripe->round.requests
				     : &list_first(&stripe->held, struct op, node)->requests);
}

int kvi_waits_describe(const struct ordering *ordering, const struct stripe *stripe, char *text,
		       size_t size)
{
	const struct request *first = kvi_waits_first(stripe);
	int missing = -1;

	switch (first->state) {
	case REQUEST_AWAITS_ROUND:
		return kvi_round_describe(&stripe->round, &ordering->membership, text, size);
	case REQUEST_AWAITS_STALENESS:
		missing = (int)kvi_turn_slowest_member(ordering, stripe, first->rank);
		snprintf(text, size, "for worker %d, which is %u pushes behind (staleness)",
			 missing, stripe->store->spec.staleness);
		break;
	case REQUEST_AWAITS_FIRST_VALUE:
		kvi_text_copy(text, size, "for its first set (KVL_KEY_NEEDS_INIT)");
		break;
	case REQUEST_AWAITS_RESTORE:
		kvi_text_copy(text, size, "for a restore to end");
		break;
	default:
		kvi_text_copy(text, size, "for another worker's write, which came first");
	}
	return missing;
}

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

static struct blocker find_blocker(const struct membership *membership,
				   const struct request *request, const struct control_probe *probe)
{
	const struct stripe *stripe = request->stripe;
	const uint64_t *pushes = stripe->pushes;
	struct blocker blocker = {-1, false};
	unsigned own = request->rank;

	if (request->state == REQUEST_AWAITS_ROUND) {
		const bool *missing = kvi_round_mark_missing(&stripe->round, membership);

		for (unsigned rank = 0; rank < membership->workers; rank++)
			if (missing[rank])
				consider(probe, rank, &blocker);
	} else if (request->state == REQUEST_AWAITS_STALENESS) {
		for (unsigned rank = 0; rank < membership->workers; rank++)
			if (pushes[rank] < pushes[own] &&
			    pushes[own] - pushes[rank] >= stripe->store->spec.staleness)
				consider(probe, rank, &blocker);
	} else if (request->state == REQUEST_AWAITS_OWN_OP ||
		   (request->state == REQUEST_AWAITS_FIRST_VALUE && probe->is_everyone)) {
		blocker.rank = (int)own;
	}
	return blocker;
}

static void count(const struct ordering *ordering, const struct list *requests,
		  const struct control_probe *probe, struct control_message *answer)
{
	const struct request *first = first_request(requests);
	struct blocker blocker = find_blocker(&ordering->membership, first, probe);
	uint64_t before = answer->findings.parked;
	char cause[300];

	if (blocker.rank < 0)
		return;
	for_each_request(request, requests)
		answer->findings.parked += rank_set_has(&probe->stuck, request->rank);
	if (blocker.paused ? answer->findings.paused >= 0
			   : answer->text[0] || answer->findings.parked == before)
		return;
	if (blocker.paused)
		answer->findings.paused = blocker.rank;
	kvi_waits_describe(ordering, first->stripe, cause, sizeof(cause));
	snprintf(answer->text, sizeof(answer->text), "worker %u's %s of key \"%s\" waits %s",
		 first->rank, kvi_op_name(first->record.kind), first->stripe->store->spec.name,
		 cause);
}

void kvi_waits_probe(const struct ordering *ordering, const struct control_probe *probe,
		     struct control_message *answer)
{
	list_for_each(struct stripe, stripe, &ordering->stalls, stall_node) {
		if (stripe->round.count)
			count(ordering, &stripe->round.requests, probe, answer);
		list_for_each(struct op, op, &stripe->held, node)
			count(ordering, &op->requests, probe, answer);
	}
}
