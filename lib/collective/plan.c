#include "collective/plan.h"

#include "collective/reducer.h"

/* For each host that it passes, a chain needs this much to keep its links busy. */
#define CHAIN_BYTES_PER_HOST (64 * KiB)

static const struct identity *identity_of(const struct member *member)
{
	return &member->neighbor->peer->identity;
}

void kvi_plan_find_hosts(kvl_group *group)
{
	group->hosts = 0;
	for (unsigned first = 0, end = 0; first < group->size; first = end, group->hosts++) {
		while (end < group->size && same_host(identity_of(&group->members[first]),
						      identity_of(&group->members[end])))
			end++;
		for (unsigned rank = first; rank < end; rank++) {
			group->members[rank].host_first = first;
			group->members[rank].host_size = end - first;
		}
	}
	if (group->hosts < group->size)
		return;
	group->hosts = 1;
	for_each_member(member, group)
	{
		member->host_first = 0;
		member->host_size = group->size;
	}
}

static struct outflow input_to(struct member *to, const char *source, uint64_t bytes)
{
	return (struct outflow){.to = to, .type = PEER_INPUT, .source = source, .bytes = bytes};
}

static struct outflow output_to(struct member *to, unsigned block, const char *source,
				uint64_t bytes)
{
	return (struct outflow){
		.to = to, .type = PEER_OUTPUT, .block = block, .source = source, .bytes = bytes};
}

static int copy_locally(struct group_op *op, char *target, const char *source, uint64_t bytes)
{
	struct outflow flow = output_to(group_self(op->group), 0, source, bytes);

	flow.target = target;
	return target == source ? 0 : kvi_outflow_add(op, flow);
}

/* To the other members of a run of ranks. */
static int pass_on(struct group_op *op, unsigned first, unsigned count, struct outflow flow,
		   struct outflow **feeds)
{
	int status = 0;

	for (unsigned rank = first; !status && rank < first + count; rank++) {
		flow.to = &op->group->members[rank];
		if (!member_is_self(flow.to))
			status = kvi_outflow_add_fed(op, flow, feeds);
	}
	return status;
}

static int plan_reduce_scatter(struct group_op *op)
{
	const kvl_group *group = op->group;
	uint64_t bytes = op->call.bytes;
	int status = 0;

	kvi_reducer_add(op, (struct reducer){.bytes = bytes,
					     .own = op->src + group->rank * bytes,
					     .target = op->dst,
					     .count = group->size});
	for_each_member(member, group) if (!status && !member_is_self(member)) status =
		kvi_outflow_add(op, input_to(member, op->src + member->rank * bytes, bytes));
	return status;
}

/* This member gives its part of a slice to that slice's reducer, and gets the result from it. */
static int contribute(struct group_op *op, struct member *owner, unsigned block, struct span slice)
{
	kvi_inflow_add(op, block,
		       (struct inflow){owner, op->dst + slice.offset, .bytes = slice.bytes});
	return kvi_outflow_add(op, input_to(owner, op->src + slice.offset, slice.bytes));
}

/* Each member reduces one slice, and sends the result to all. */
static int plan_direct_allreduce(struct group_op *op)
{
	const kvl_group *group = op->group;
	struct span own = slice_of(op->call.bytes, group->size, group->rank);

	op->plan->slices = group->size;
	kvi_reducer_add(op, (struct reducer){.bytes = own.bytes,
					     .own = op->src + own.offset,
					     .target = op->dst + own.offset,
					     .count = group->size});

	int status = pass_on(op, 0, group->size,
			     output_to(NULL, group->rank, op->dst + own.offset, own.bytes),
			     &op->plan->reducer.feeds);

	for_each_member(member, group) if (!status && !member_is_self(member)) status = contribute(
		op, member, member->rank, slice_of(op->call.bytes, group->size, member->rank));
	return status;
}

/*
 * This member reduces slice `index` for its host, between its like on the hosts before and after.
 */
static int plan_chain_reducer(struct group_op *op, unsigned index, struct span slice)
{
	const kvl_group *group = op->group;
	const struct member *self = group_self(group);
	unsigned first = self->host_first, end = first + self->host_size;
	struct member *before =
		first ? &group->members[group->members[first - 1].host_first + index] : NULL;
	struct member *after = end < group->size ? &group->members[end + index] : NULL;
	struct outflow result = output_to(before, index, op->dst + slice.offset, slice.bytes);
	struct outflow **feeds = after ? &op->plan->inflows[index].feeds : &op->plan->reducer.feeds;
	bool follows_loner = first == 1;
	int status = 0;

	if (end == 1) /* a first host of one rank has nothing to sum, and just contributes */
		return contribute(op, after, index, slice);
	kvi_reducer_add(op, (struct reducer){.bytes = slice.bytes,
					     .own = op->src + slice.offset,
					     .target = after ? NULL : op->dst + slice.offset,
					     .first = first - follows_loner,
					     .count = self->host_size + follows_loner,
					     .prior = follows_loner ? NULL : before});
	if (after) {
		kvi_inflow_add(
			op, index,
			(struct inflow){after, op->dst + slice.offset, .bytes = slice.bytes});
		status = kvi_outflow_add_fed(
			op, input_to(after, NULL, partial_bytes(&op->call, slice.bytes)),
			&op->plan->reducer.feeds);
	}
	if (!status && before)
		status = kvi_outflow_add_fed(op, result, feeds);
	return status ? status : pass_on(op, first, self->host_size, result, feeds);
}

/*
 * Each host adds its ranks to the partial sums of the host before it, which is still the sum from
 * left to right. The last host's result goes back the same way. So a host sends the data twice at
 * most, however many ranks it has. The slices are as many as the smallest host has ranks, and each
 * has a chain of its own.
 */
static int plan_chained_allreduce(struct group_op *op)
{
	const kvl_group *group = op->group;
	unsigned first = group_self(group)->host_first, slices = group->size;
	uint64_t widening = partial_bytes(&op->call, CACHE_LINE) / CACHE_LINE;
	int status = 0;

	op->plan->step = group->chunk_bytes / widening / CACHE_LINE * CACHE_LINE;
	for_each_member(member, group) slices = min_u64(slices, member->host_size);
	op->plan->slices = slices;
	for (unsigned index = 0; !status && index < slices; index++) {
		struct span slice = slice_of(op->call.bytes, slices, index);

		status = first + index == group->rank
				 ? plan_chain_reducer(op, index, slice)
				 : contribute(op, &group->members[first + index], index, slice);
	}
	return status;
}

/* The member by which a block enters a host, so that it crosses the wire once for the host. */
static struct member *entrance(const struct member *on_host, unsigned block)
{
	return &on_host->group->members[on_host->host_first + block % on_host->host_size];
}

static int plan_allgather(struct group_op *op)
{
	const kvl_group *group = op->group;
	const struct member *self = group_self(group);
	uint64_t bytes = op->call.bytes;
	int status = copy_locally(op, op->dst + group->rank * bytes, op->src, bytes);

	for (unsigned block = 0; !status && block < group->size; block++) {
		struct member *member = &group->members[block];
		bool is_near = member->host_first == self->host_first;
		bool enters_here = !is_near && entrance(self, block) == self;
		char *target = op->dst + block * bytes;

		if (member == self)
			continue;
		kvi_inflow_add(
			op, block,
			(struct inflow){is_near || enters_here ? member : entrance(self, block),
					target, .bytes = bytes});
		if (is_near || entrance(member, group->rank) == member)
			status =
				kvi_outflow_add(op, output_to(member, group->rank, op->src, bytes));
		if (!status && enters_here)
			status = pass_on(op, self->host_first, self->host_size,
					 output_to(NULL, block, target, bytes),
					 &op->plan->inflows[block].feeds);
	}
	return status;
}

/* Down a binary tree or, with a chunk for each member to keep it full, along a chain. */
static int plan_broadcast(struct group_op *op)
{
	const kvl_group *group = op->group;
	uint64_t bytes = op->call.bytes;
	unsigned size = group->size, root = (unsigned)op->call.root;
	unsigned fanout = bytes / size >= group->chunk_bytes ? 1 : 2;
	unsigned place = (group->rank + size - root) % size;
	int status = 0;

	if (place)
		kvi_inflow_add(
			op, 0,
			(struct inflow){&group->members[(root + (place - 1) / fanout) % size],
					op->dst, .bytes = bytes});
	for (unsigned child = place * fanout + 1;
	     !status && child <= (place + 1) * fanout && child < size; child++)
		status = kvi_outflow_add_fed(
			op, output_to(&group->members[(root + child) % size], 0, op->dst, bytes),
			place ? &op->plan->inflows[0].feeds : NULL);
	return status;
}

static int plan_alltoall(struct group_op *op)
{
	const kvl_group *group = op->group;
	int status = 0;

	for_each_member(member, group)
	{
		const struct exchange *pair = &op->exchanges[member->rank];

		if (status)
			break;
		if (member_is_self(member)) {
			status = copy_locally(op, pair->receive.data, pair->send.data,
					      pair->send.bytes);
			continue;
		}
		if (!is_eager(group, pair->receive.bytes))
			kvi_inflow_add(op, member->rank,
				       (struct inflow){member, pair->receive.data,
						       .bytes = pair->receive.bytes});
		if (!is_eager(group, pair->send.bytes))
			status = kvi_outflow_add(op, output_to(member, group->rank, pair->send.data,
							       pair->send.bytes));
	}
	return status;
}

int kvi_plan_collective(struct group_op *op)
{
	const kvl_group *group = op->group;
	int status = kvi_group_op_add_plan(op, group->size);

	if (status)
		return status;
	op->plan->step = group->chunk_bytes;
	op->plan->slices = 1;
	if (group->size == 1 && call_reduces(op->call.kind))
		return copy_locally(op, op->dst, op->src, op->call.bytes);
	switch (op->call.kind) {
	case KVL_OP_ALLREDUCE:
		return group->hosts > 1 && op->call.bytes / group->hosts >= CHAIN_BYTES_PER_HOST
			       ? plan_chained_allreduce(op)
			       : plan_direct_allreduce(op);
	case KVL_OP_REDUCE_SCATTER:
		return plan_reduce_scatter(op);
	case KVL_OP_ALLGATHER:
		return plan_allgather(op);
	case KVL_OP_GROUP_BROADCAST:
		return plan_broadcast(op);
	default:
		return plan_alltoall(op);
	}
}
