#include "collective/op.h"

#include <stdio.h>

#include "wire/kind.h"

struct group_op *kvi_group_op_new(kvl_group *group)
{
	struct group_op *op = slab_take(&group->collectives->ops);

	if (!op)
		return NULL;
	op->group = group;
	op->state = OP_AWAITS_LAUNCH;
	op->users[0] = op->users[1] = NULL;
	op->plan = NULL;
	op->exchanges = NULL;
	op->mailbox = NULL;
	op->stage = NULL;
	op->unfinished = 1;
	list_init(&op->node);
	list_init(&op->age_node);
	group->pending++;
	group->collectives->pending++;
	return op;
}

struct staged *kvi_staged_new(struct collectives *collectives, size_t bytes)
{
	struct staged *staged =
		kvi_buffer_cache_take(&collectives->buffers, sizeof(*staged) + bytes);

	if (staged) {
		list_init(&staged->node);
		staged->bytes = bytes;
	}
	return staged;
}

void kvi_staged_free(struct collectives *collectives, struct staged *staged)
{
	list_remove(&staged->node);
	kvi_buffer_cache_give(&collectives->buffers, staged, sizeof(*staged) + staged->bytes);
}

static size_t plan_bytes(unsigned size)
{
	return sizeof(struct op_plan) + size * (sizeof(struct inflow) + sizeof(struct input));
}

int kvi_group_op_add_plan(struct group_op *op, unsigned size)
{
	struct op_plan *plan =
		kvi_buffer_cache_take(&op->group->collectives->buffers, plan_bytes(size));

	if (!plan)
		return kvi_fail_memory("a collective");
	memset(plan, 0, plan_bytes(size));
	plan->size = size;
	plan->inputs = (struct input *)(plan->inflows + size);
	list_init(&plan->reducer.partials);
	for (unsigned i = 0; i < size; i++)
		list_init(&plan->inputs[i].staged);
	op->plan = plan;
	return 0;
}

static void free_plan(struct collectives *collectives, struct op_plan *plan)
{
	for (struct outflow *flow = plan->outflows, *next; flow; flow = next) {
		next = flow->next;
		list_remove(&flow->node);
		slab_give(&collectives->outflows, flow);
	}
	for (unsigned i = 0; i < plan->size; i++)
		list_drain(struct staged, staged, &plan->inputs[i].staged, node)
			kvi_staged_free(collectives, staged);
	list_drain(struct staged, staged, &plan->reducer.partials, node)
		kvi_staged_free(collectives, staged);
	kvi_buffer_cache_give(&collectives->buffers, plan, plan_bytes(plan->size));
}

static void let_go(unsigned *users[2])
{
	for (int i = 0; i < 2; i++)
		if (users[i])
			--*users[i];
}

void kvi_group_op_free(struct group_op *op)
{
	kvl_group *group = op->group;
	struct collectives *collectives = group->collectives;

	if (op->stage)
		kvi_stage_close(op->stage);
	if (op->plan)
		free_plan(collectives, op->plan);
	if (op->exchanges) {
		for (unsigned rank = 0; rank < group->size; rank++)
			let_go(op->exchanges[rank].users);
		kvi_buffer_cache_give(&collectives->buffers, op->exchanges,
				      group->size * sizeof(*op->exchanges));
	}
	let_go(op->users);
	list_remove(&op->node);
	list_remove(&op->age_node);
	group->pending--;
	collectives->pending--;
	slab_give(&collectives->ops, op);
}

static void end(struct group_op *op, int status, const char *message)
{
	kvl_group *group = op->group;

	if (!group_op_is_message(op) && op->state != OP_AWAITS_LAUNCH) {
		group->window[op->number % CALL_WINDOW] = NULL;
		if (!list_empty(&group->waiting))
			group_wake(group);
	}
	kvi_completion_finish(&op->completion, status, message, 0);
	kvi_group_op_free(op);
}

void kvi_group_op_succeed(struct group_op *op)
{
	if (op->stage) {
		op->state = OP_AWAITS_COPY_BACK;
		kvi_stage_allow(op->stage, TO_DEVICE);
		if (!op->stage->job.is_idle)
			return;
	}
	end(op, 0, NULL);
}

void kvi_group_op_fail(struct group_op *op, int status, const char *reason)
{
	char message[ERROR_MAX];

	snprintf(message, sizeof(message), "%s in group \"%s\": %s", kvi_op_name(op->call.kind),
		 op->group->name, reason);
	end(op, status, message);
}

struct phrase kvi_group_op_text(const struct group_op *op)
{
	bool sends = op->call.kind == KVL_OP_GROUP_SEND;
	struct phrase phrase = {""};

	if (!group_op_is_message(op))
		return kvi_call_text(&op->call);
	kvi_text_append(phrase.text, sizeof(phrase), "a %s of %" PRIu64 " bytes %s ",
			kvi_op_name(op->call.kind), op->call.bytes, sends ? "to" : "from");
	if (op->peer == KVL_ANY_MEMBER)
		kvi_text_append(phrase.text, sizeof(phrase), "any member with tag %u",
				op->call.tag);
	else
		kvi_text_append(phrase.text, sizeof(phrase), "rank %d with tag %u", op->peer,
				op->call.tag);
	return phrase;
}

struct phrase kvi_member_name(const struct member *member)
{
	const struct peer *peer = member->neighbor->peer;
	struct phrase name = {""};

	if (member->rank != peer->rank)
		kvi_text_append(name.text, sizeof(name), "rank %u, ", member->rank);
	kvi_text_append(name.text, sizeof(name), "%s", kvi_peer_name(peer).text);
	return name;
}
