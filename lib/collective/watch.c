#include "collective/watch.h"

#include <stdio.h>

#include "collective/group.h"
#include "collective/op.h"

/* For links that are being made. All that they would carry is how the groups ended. */
#define LEAVING_PATIENCE (2 * SECOND)

static bool owes_data(const struct group_op *op, const struct member *member)
{
	const struct op_plan *plan = op->plan;
	const struct reducer *reducer = &plan->reducer;

	for (unsigned block = 0; block < plan->size; block++)
		if (plan->inflows[block].from == member &&
		    plan->inflows[block].received < plan->inflows[block].bytes)
			return true;
	for (const struct outflow *flow = plan->outflows; flow; flow = flow->next)
		if (flow->to == member && flow->sent < flow->ready)
			return true;
	return (member == reducer->prior || member->rank - reducer->first < reducer->count) &&
	       plan->inputs[member->rank].received < reducer->bytes;
}

enum reason { FOR_LINK, FOR_OPEN, FOR_CALL, FOR_MATCH, FOR_DATA };

static bool is_missing(const struct group_op *op, const struct member *member, enum reason reason)
{
	bool is_message = group_op_is_message(op);
	bool is_partner = is_message && (op->peer == (int)member->rank ||
					 (op->peer == KVL_ANY_MEMBER && !member->has_closed));

	if (member_is_self(member))
		return reason == FOR_MATCH && op->peer == (int)member->rank && is_message;
	switch (reason) {
	case FOR_LINK:
		return member->awaits_link;
	case FOR_OPEN:
		return !member->handle && !member->has_closed && (is_partner || !is_message);
	case FOR_CALL:
		return !is_message && member->calls_received <= op->number;
	case FOR_MATCH:
		return is_partner && op->state == OP_AWAITS_MATCH;
	default:
		return is_partner || (!is_message && (op->state == OP_AWAITS_DATA
							      ? owes_data(op, member)
							      : member->calls_sent <= op->number));
	}
}

void kvi_group_wait_describe(const struct group_op *op, struct group_wait *wait)
{
	static const char *const actions[] = {"make a link for", "open the group for", "call",
					      "match", "move the data of"};
	const kvl_group *group = op->group;
	const struct member *first = NULL;
	bool chosen[MAX_WORKERS] = {false};
	enum reason reason = FOR_LINK;
	unsigned count = 0;

	if (op->state == OP_AWAITS_DEVICE || op->state == OP_AWAITS_COPY_BACK ||
	    (op->state == OP_AWAITS_LAUNCH && group_op_awaits_source(op))) {
		*wait = (struct group_wait){group->name, op->stall.since, -1, ""};
		snprintf(wait->text, sizeof(wait->text), "for the work on the CUDA stream of %s",
			 kvi_group_op_text(op).text);
		return;
	}
	for (;; reason++) {
		for_each_member(member, group)
		{
			if (!is_missing(op, member, reason))
				continue;
			chosen[member->neighbor->peer->rank] = true;
			if (!count++ || member->neighbor->peer->rank < first->neighbor->peer->rank)
				first = member;
		}
		if (count || reason == FOR_DATA)
			break;
	}
	*wait = (struct group_wait){group->name, op->stall.since,
				    first ? (int)first->neighbor->peer->rank : -1, ""};
	snprintf(wait->text, sizeof(wait->text), "for %s to %s %s",
		 count == 1 ? kvi_member_name(first).text
		 : count    ? kvi_ranks_text("worker", chosen, MAX_WORKERS).text
			    : "this worker",
		 actions[reason], kvi_group_op_text(op).text);
	if (!group_op_is_message(op))
		kvi_text_append(wait->text, sizeof(wait->text), ", collective number %" PRIu64,
				op->number);
}

/* Returns when to look at it again. */
static uint64_t watch_op(struct group_op *op, uint64_t now)
{
	kvl_group *group = op->group;
	const struct logger *logger = group->collectives->mesh.control->logger;
	struct group_wait wait;

	if (now < group_op_due(op))
		return group_op_due(op);
	kvi_group_wait_describe(op, &wait);
	if (now >= group_op_deadline(op)) {
		kvi_error_set("%s has waited %g s, the group's timeout, %s",
			      kvi_member_name(group_self(group)).text, in_seconds(group->timeout),
			      wait.text);
		kvi_group_fail(group, -ETIMEDOUT, kvl_error());
		poll_group_wake(group->collectives->mesh.group); /* its waiter is about to sleep */
		return NEVER;
	}
	stall_due(&op->stall, now);
	kvi_log(logger, LOG_WARN, "has waited %g s in group \"%s\" %s",
		stall_seconds(&op->stall, now), group->name, wait.text);
	return group_op_due(op);
}

static struct group_op *oldest_timed_op(const struct list *pending)
{
	list_for_each(struct group_op, op, pending, age_node)
		if (!op->is_untimed)
			return op;
	return NULL;
}

/* The ops behind the oldest are looked at when it is over, so that must cause a look. */
static uint64_t watch_list(const struct list *pending, uint64_t now)
{
	if (list_empty(pending))
		return NEVER;

	uint64_t next = watch_op(oldest_op(pending), now);
	struct group_op *timed = oldest_timed_op(pending);

	if (timed && timed != oldest_op(pending))
		next = min_u64(next, watch_op(timed, now));
	return pending->next == pending->prev ? next : min_u64(next, now + SECOND);
}

static uint64_t watch_leaving(struct collectives *collectives, uint64_t now)
{
	struct mesh *mesh = &collectives->mesh;

	if (mesh->is_leaving && now >= collectives->leaving.since + LEAVING_PATIENCE)
		kvi_mesh_decline(mesh);
	if (!mesh->is_leaving || !mesh->unsettled)
		return NEVER;
	if (stall_due(&collectives->leaving, now))
		kvi_log(mesh->control->logger, LOG_WARN,
			"has waited %g s for %s to read the last of its link",
			stall_seconds(&collectives->leaving, now),
			kvi_peer_name(kvi_mesh_find_unsettled(mesh)).text);
	return min_u64(collectives->leaving.due, now + LEAVING_PATIENCE);
}

void kvi_groups_watch(struct collectives *collectives, uint64_t now)
{
	uint64_t next = watch_leaving(collectives, now);

	slab_for_each(kvl_group, group, &collectives->groups) {
		next = min_u64(next, watch_list(&group->pending_calls, now));
		next = min_u64(next, watch_list(&group->pending_messages, now));
	}
	collectives->next_look = next;
}
