#include "server/report.h"

#include <stdio.h>

#include "server/waits.h"

enum { MAX_REPORTED_KEYS = 16 };

static size_t count_waiting_keys(const struct ordering *ordering)
{
	size_t count = 0;

	for (const struct list *at = ordering->stalls.next; at != &ordering->stalls; at = at->next)
		count++;
	return count;
}

static void report_stall(struct control_client *control, const struct ordering *ordering,
			 const struct stripe *stripe)
{
	const struct request *first = kvi_waits_first(stripe);
	struct control_message report = {.type = CONTROL_STALL, .stall.waiting = first->rank};
	size_t others = count_waiting_keys(ordering) - 1;
	char cause[400];

	report.stall.missing = kvi_waits_describe(ordering, stripe, cause, sizeof(cause));
	snprintf(report.text, sizeof(report.text), "a %s of key \"%s\" has waited %g s %s",
		 kvi_op_name(first->record.kind), stripe->store->spec.name,
		 stall_seconds(&stripe->stall, ordering->now), cause);
	if (others)
		kvi_text_append(report.text, sizeof(report.text), "; %zu more key%s too", others,
				others == 1 ? " waits" : "s wait");
	kvi_control_post(control, &report);
}

uint64_t kvi_report_stalls(struct control_client *control, struct ordering *ordering)
{
	if (list_empty(&ordering->stalls))
		return NEVER;

	struct stripe *oldest = list_first(&ordering->stalls, struct stripe, stall_node);

	if (stall_due(&oldest->stall, ordering_time(ordering)))
		report_stall(control, ordering, oldest);
	return oldest->stall.due;
}

struct report_link kvi_report_link(const struct peer *peer, unsigned lane)
{
	return (struct report_link){peer->rank, lane, peer->transport, 0, peer->counters};
}

void kvi_report_lane(const struct peers *peers, struct ordering *ordering,
		     struct kvl_object_usage usage, unsigned lane, uint32_t query)
{
	struct control_client *control = peers->control;
	struct control_message message = {
		.type = CONTROL_REPORT_LINK,
		.report.from = {query, KVL_ROLE_SERVER, (uint32_t)control->assign.server, lane},
	};
	unsigned shown = 0;

	for (unsigned rank = 0; rank < peers->count; rank++) {
		message.report.link = kvi_report_link(&peers->items[rank], lane);
		if (peers->items[rank].transport)
			kvi_control_post(control, &message);
	}
	message.type = CONTROL_REPORT_WAIT;
	list_for_each(struct stripe, stripe, &ordering->stalls, stall_node) {
		struct report_wait *wait = &message.report.wait;

		if (shown++ == MAX_REPORTED_KEYS)
			break;
		wait->kind = WAIT_KEY;
		wait->missing =
			kvi_waits_describe(ordering, stripe, message.text, sizeof(message.text));
		wait->time = ordering_time(ordering) - stripe->stall.since;
		memcpy(wait->key, stripe->store->spec.name, sizeof(wait->key));
		kvi_control_post(control, &message);
	}
	message.type = CONTROL_REPORT_END;
	message.report.backlog = count_waiting_keys(ordering);
	message.report.objects = usage;
	message.text[0] = '\0';
	kvi_control_post(control, &message);
}
