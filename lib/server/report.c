/* What a lane says of itself: to the log when a key stalls, and to an inspector that asks. */
#include <stdio.h>

#include "server/lane.h"

enum { MAX_REPORTED_KEYS = 16 };

static const struct request *first_waiting(const struct stripe *stripe)
{
	const struct list *requests = &stripe->round.announcements;

	if (!stripe->round.count)
		requests = &list_first(&stripe->held, struct task, node)->requests;
	return list_first(requests, struct request, seat.node);
}

int kvi_stripe_describe_wait(struct lane *lane, const struct stripe *stripe, char *text,
			     size_t size)
{
	const struct request *first = first_waiting(stripe);
	int missing = -1;

	if (stripe->round.count)
		return kvi_round_describe(&stripe->round, &lane->membership, text, size);

	enum hold hold = list_first(&stripe->held, struct task, node)->hold;

	if (hold == HOLD_STALENESS) {
		missing = (int)kvi_stripe_slowest_member(lane, stripe, first->peer->rank);
		snprintf(text, size, "for worker %d, which is %u pushes behind (staleness)",
			 missing, stripe->tensor.spec.staleness);
	} else {
		snprintf(text, size, "%s",
			 hold == HOLD_FIRST_VALUE ? "for its first set (KVL_KEY_NEEDS_INIT)"
			 : hold == HOLD_RESTORE   ? "for a restore to end"
						  : "for another worker's write, which came first");
	}
	return missing;
}

static size_t count_waiting_keys(const struct lane *lane)
{
	size_t count = 0;

	for (const struct list *at = lane->stalls.next; at != &lane->stalls; at = at->next)
		count++;
	return count;
}

static void report_stall(struct lane *lane, const struct stripe *stripe)
{
	const struct request *first = first_waiting(stripe);
	struct control_message report = {.type = CONTROL_STALL, .stall.waiting = first->peer->rank};
	size_t others = count_waiting_keys(lane) - 1;
	char cause[400];

	report.stall.missing = kvi_stripe_describe_wait(lane, stripe, cause, sizeof(cause));
	snprintf(report.text, sizeof(report.text), "a %s of key \"%s\" has waited %g s %s",
		 kvi_op_name(first->record.kind), stripe->tensor.spec.name,
		 stall_seconds(&stripe->stall, lane->now), cause);
	if (others)
		kvi_text_append(report.text, sizeof(report.text), "; %zu more key%s too", others,
				others == 1 ? " waits" : "s wait");
	kvi_control_post(lane->config.control, &report);
}

uint64_t kvi_lane_watch_stalls(struct lane *lane)
{
	if (list_empty(&lane->stalls))
		return NEVER;

	struct stripe *oldest = list_first(&lane->stalls, struct stripe, stall_node);

	if (stall_due(&oldest->stall, lane->now))
		report_stall(lane, oldest);
	return oldest->stall.due;
}

struct report_link kvi_peer_report(const struct peer *peer)
{
	return (struct report_link){peer->rank, peer->lane->config.index, peer->transport, 0,
				    peer->counters};
}

void kvi_lane_report(struct lane *lane, uint32_t query)
{
	struct control_client *control = lane->config.control;
	struct control_message message = {
		.type = CONTROL_REPORT_LINK,
		.report.from = {query, KVL_ROLE_SERVER, (uint32_t)control->assign.server,
				lane->config.index},
	};
	unsigned shown = 0;

	for (unsigned rank = 0; rank < lane->membership.workers; rank++) {
		message.report.link = kvi_peer_report(&lane->peers[rank]);
		if (lane->peers[rank].transport)
			kvi_control_post(control, &message);
	}
	message.type = CONTROL_REPORT_WAIT;
	list_for_each(struct stripe, stripe, &lane->stalls, stall_node) {
		struct report_wait *wait = &message.report.wait;

		if (shown++ == MAX_REPORTED_KEYS)
			break;
		wait->kind = WAIT_KEY;
		wait->missing =
			kvi_stripe_describe_wait(lane, stripe, message.text, sizeof(message.text));
		wait->time = lane_time(lane) - stripe->stall.since;
		memcpy(wait->key, stripe->tensor.spec.name, sizeof(wait->key));
		kvi_control_post(control, &message);
	}
	message.type = CONTROL_REPORT_END;
	message.report.backlog = count_waiting_keys(lane);
	message.text[0] = '\0';
	kvi_control_post(control, &message);
}
