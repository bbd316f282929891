#include "collective/call.h"

#include <stdio.h>

#include "collective/device.h"
#include "collective/plan.h"
#include "collective/reducer.h"

/* A member's call. One that must wait is followed by a copy of its payload. */
struct arrival {
	struct list node;
	struct call call;
	struct kvl_part payload;
};
_Static_assert(sizeof(struct arrival) == CACHE_LINE, "the payload after it starts a line");

static struct arrival *arrival_of(const struct member *member)
{
	return list_first(&member->arrivals, struct arrival, node);
}

static void drop_arrival(struct member *member)
{
	struct arrival *arrival = container_of(list_shift(&member->arrivals), struct arrival, node);

	member->group->callers -= list_empty(&member->arrivals);
	if (arrival->payload.data == arrival + 1)
		kvi_buffer_cache_give(&member->group->collectives->buffers, arrival,
				      sizeof(*arrival) + arrival->payload.bytes);
}

/* What this member sends to another in its call. */
static struct kvl_part eager_output(const struct group_op *op, const struct member *to)
{
	struct kvl_part part = {op->src, op->call.bytes};

	if (op->call.kind == KVL_OP_ALLTOALL)
		part = op->exchanges[to->rank].send;
	else if (op->call.kind == KVL_OP_REDUCE_SCATTER && part.bytes)
		part.data = op->src + to->rank * part.bytes;
	else if (op->call.kind == KVL_OP_GROUP_BROADCAST && op->call.root != op->group->rank)
		part.bytes = 0;
	part.bytes = is_eager(op->group, part.bytes) ? part.bytes : 0;
	return part;
}

/* How much another's call carries, if the two agree. */
static uint64_t eager_input_bytes(const struct group_op *op, const struct member *from)
{
	uint64_t bytes = op->call.bytes;

	if (op->call.kind == KVL_OP_ALLTOALL)
		bytes = op->exchanges[from->rank].receive.bytes;
	else if (op->call.kind == KVL_OP_GROUP_BROADCAST && op->call.root != from->rank)
		bytes = 0;
	return is_eager(op->group, bytes) ? bytes : 0;
}

/* Whether both are all-to-alls, which differ in nothing but their sizes. */
static bool are_one_alltoall(const struct call *a, const struct call *b)
{
	return a->kind == KVL_OP_ALLTOALL && b->kind == KVL_OP_ALLTOALL && a->tag == b->tag;
}

static bool agrees(const struct group_op *op, const struct member *member, const struct call *call)
{
	if (!are_one_alltoall(&op->call, call))
		return memcmp(&op->call, call, sizeof(*call)) == 0;
	return call->bytes == op->exchanges[member->rank].receive.bytes &&
	       call->expected == op->exchanges[member->rank].send.bytes;
}

/* `other` is NULL if two others disagree on a size. */
COLD static void refuse(struct group_op *op, const struct member *other)
{
	const struct call *call = other ? &arrival_of(other)->call : NULL;
	const struct phrase self = kvi_member_name(group_self(op->group));
	char reason[REASON_MAX];

	snprintf(reason, sizeof(reason), "the members disagree on collective number %" PRIu64 ": ",
		 op->number);
	if (!call)
		kvi_text_append(
			reason, sizeof(reason),
			"two others differ on a size in an all-to-all, as their errors show");
	else if (!are_one_alltoall(&op->call, call))
		kvi_text_append(reason, sizeof(reason), "%s called %s, but %s called %s", self.text,
				kvi_call_text(&op->call).text, kvi_member_name(other).text,
				kvi_call_text(call).text);
	else
		kvi_text_append(
			reason, sizeof(reason),
			"%s sends %zu bytes to the other and expects %zu, but %s sends %" PRIu64
			" and expects %" PRIu64,
			self.text, op->exchanges[other->rank].send.bytes,
			op->exchanges[other->rank].receive.bytes, kvi_member_name(other).text,
			call->bytes, call->expected);
	kvi_text_append(reason, sizeof(reason),
			". Every member must make the same calls in one order");
	kvi_group_op_fail(op, -EINVAL, reason);
}

/* Where a member's small input goes, in a collective that only copies. */
static char *eager_target(const struct group_op *op, const struct member *from)
{
	if (op->call.kind == KVL_OP_ALLTOALL)
		return op->exchanges[from->rank].receive.data;
	return op->dst + (op->call.kind == KVL_OP_ALLGATHER ? from->rank * op->call.bytes : 0);
}

static void use_payloads(const struct group_op *op)
{
	const kvl_group *group = op->group;
	const struct member *self = group_self(group);
	const struct kvl_part own = eager_output(op, self);

	if (call_reduces(op->call.kind)) {
		for_each_member(member, group) group->inputs[member->rank] =
			member == self ? own.data : arrival_of(member)->payload.data;
		if (own.bytes)
			kvi_reduce_whole(op, own.bytes, op->dst);
		return;
	}
	if (op->call.kind == KVL_OP_ALLGATHER && own.bytes && own.data != eager_target(op, self))
		memcpy(eager_target(op, self), own.data, own.bytes);
	for_each_member(member, group) if (member != self && arrival_of(member)->payload.bytes)
		memcpy(eager_target(op, member), arrival_of(member)->payload.data,
		       arrival_of(member)->payload.bytes);
}

/* False, and the op is over, if the calls differ. */
static bool judge(struct group_op *op)
{
	uint64_t checksum = op->call.checksum;

	for_each_member(member, op->group)
	{
		if (member_is_self(member))
			continue;

		const struct arrival *arrival = arrival_of(member);

		if (!agrees(op, member, &arrival->call)) {
			refuse(op, member);
			return false;
		}
		if (arrival->payload.bytes != eager_input_bytes(op, member)) {
			if (!member->is_gone)
				kvi_link_fail(member->neighbor->peer->link, -EPROTO,
					      "it broke the protocol: a call carries %zu bytes",
					      arrival->payload.bytes);
			kvi_group_op_fail(op, -EPROTO, "another member broke the protocol");
			return false;
		}
		checksum += arrival->call.checksum;
	}
	if (checksum)
		refuse(op, NULL);
	return !checksum;
}

/* A result may overwrite its input, so this member's own call must have gone to all. */
static struct group_op *next_to_decide(const kvl_group *group)
{
	struct group_op *op = group->window[group->decided % CALL_WINDOW];

	return group->decided < group->launched && !op->unsent ? op : NULL;
}

static void decide(struct group_op *op)
{
	kvl_group *group = op->group;

	group->decided++;
	if (!list_empty(&group->waiting))
		group_wake(group);
	if (judge(op)) {
		use_payloads(op);
		if (op->plan)
			kvi_flows_start(op);
		group_op_advance(op);
	}
	for_each_member(member, group) if (!member_is_self(member)) drop_arrival(member);
}

static void decide_what_is_complete(kvl_group *group)
{
	for (struct group_op *op;
	     group->callers + 1 == group->size && (op = next_to_decide(group));)
		decide(op);
}

int kvi_call_take(struct member *from, const struct call *call, struct kvl_part payload)
{
	kvl_group *group = from->group;
	uint64_t number = from->calls_received++;
	bool is_next = list_empty(&from->arrivals);

	if (number >= group->end)
		return 0;
	if (number >= group->launched + CALL_WINDOW)
		return kvi_fail(-EPROTO, "it has more than %d calls open", CALL_WINDOW);

	struct group_op *op =
		is_next && group->callers + 2 == group->size ? next_to_decide(group) : NULL;
	struct arrival in_link, *arrival = &in_link;

	if (!op) {
		arrival = kvi_buffer_cache_take(&group->collectives->buffers,
						sizeof(*arrival) + payload.bytes);
		if (!arrival)
			return kvi_fail_memory("a call that came early");
		payload.data = memcpy(arrival + 1, payload.data, payload.bytes);
	}
	arrival->call = *call;
	arrival->payload = payload;
	list_append(&from->arrivals, &arrival->node);
	group->callers += is_next;
	if (op)
		decide(op);
	return 0;
}

bool kvi_call_send(struct member *member)
{
	struct group_op *op = member->group->window[member->calls_sent % CALL_WINDOW];
	const struct kvl_part payload = eager_output(op, member);
	struct peer_record record;

	record.call = op->call;
	if (op->exchanges) {
		record.call.bytes = op->exchanges[member->rank].send.bytes;
		record.call.expected = op->exchanges[member->rank].receive.bytes;
	}
	if (!member_send(member, PEER_CALL, &record, payload.data, payload.bytes))
		return false;
	member->calls_sent++;
	if (!--op->unsent)
		decide_what_is_complete(member->group);
	return true;
}

COLD static void fail_for_closer(struct group_op *op)
{
	const struct member *closer = &op->group->members[op->group->closer];
	char reason[REASON_MAX];

	snprintf(reason, sizeof(reason), "%s %s, and didn't call collective number %" PRIu64,
		 kvi_member_name(closer).text,
		 closer->handle ? "has closed the group" : "is no longer in the job, or not yet",
		 op->number);
	kvi_group_op_fail(op, -ENOTCONN, reason);
}

void kvi_call_issue(struct group_op *op)
{
	kvl_group *group = op->group;

	op->number = group->issued++;
	if (op->number >= group->end) {
		fail_for_closer(op);
		return;
	}
	list_append(&group->waiting, &op->node);
	if (!list_empty(&group->launch_node))
		return;
	/* It can't be decided before the earlier ones, so later calls may yet share its write. */
	if (group->decided < group->launched)
		list_append(&group->collectives->gathering, &group->launch_node);
	else
		group_wake(group);
}

int kvi_calls_launch(kvl_group *group)
{
	uint64_t before = group->launched;

	list_remove(&group->launch_node);
	if (group->unpaired || group->unlinked)
		return 0;
	while (!list_empty(&group->waiting) && !group->window[group->launched % CALL_WINDOW]) {
		struct group_op *op = list_first(&group->waiting, struct group_op, node);

		if (group_op_awaits_source(op))
			break;

		int status = op->exchanges || !is_eager(group, op->call.bytes)
				     ? kvi_plan_collective(op)
				     : 0;

		if (status)
			return status;
		if (op->stage && op->plan)
			kvi_group_op_pipe(op);
		list_remove(&op->node);
		op->state = OP_AWAITS_CALLS;
		op->unsent = group->size - 1;
		group->window[group->launched++ % CALL_WINDOW] = op;
	}
	if (group->launched == before)
		return 0;
	for_each_member(member, group) member_wake(member);
	if (group->size == 1)
		decide_what_is_complete(group);
	return 0;
}

/* Nobody can have agreed on those, so none of their data has moved. */
void kvi_calls_end(struct member *closer, unsigned first)
{
	kvl_group *group = closer->group;

	if (closer->calls_received >= group->end)
		return;
	group->end = closer->calls_received;
	group->closer = first < group->size ? first : closer->rank;
	group->launched = min_u64(group->launched, group->end);
	list_for_each(struct group_op, op, &group->pending_calls, age_node)
		if (op->number >= group->end)
			fail_for_closer(op);
}

void kvi_calls_forget(kvl_group *group)
{
	group->launched = group->decided = group->end = 0;
	list_remove(&group->launch_node);
	for_each_member(member, group) while (!list_empty(&member->arrivals)) drop_arrival(member);
}
