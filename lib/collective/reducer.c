#include "collective/reducer.h"

/* Which of the group's `inputs` to fold, and where the sum starts and ends. */
struct fold {
	unsigned first, count;
	size_t bytes;
	char *carry;
	bool resumes;
	char *target; /* NULL leaves the sum in the carry */
};

static void run_fold(const struct group_op *op, struct fold fold)
{
	const kvl_group *group = op->group;
	const struct call *call = &op->call;
	struct sum_pass pass = {
		.dtype = call->dtype,
		.reduce = call->reduce > KVL_REDUCE_MEAN ? call->reduce : 0,
		.count = dtype_count(call->dtype, fold.bytes),
		.carry = fold.carry,
		.resume = fold.resumes,
		.divisor = call->reduce == KVL_REDUCE_MEAN && group->size > 1 ? group->size : 0,
		.outputs = {fold.target},
	};

	for (unsigned done = 0; done < fold.count; pass.resume = true) {
		pass.input_count = min_u64(fold.count - done, SUM_MAX_INPUTS);
		for (unsigned i = 0; i < pass.input_count; i++)
			pass.inputs[i] = group->inputs[fold.first + done++];
		pass.output_count = fold.target && done == fold.count;
		kvi_sum_run_as_guest(group->collectives->kernels, &pass);
	}
}

void kvi_reduce_whole(const struct group_op *op, size_t bytes, char *target)
{
	run_fold(op, (struct fold){.count = op->group->size,
				   .bytes = bytes,
				   .carry = op->group->collectives->carry,
				   .target = target});
}

void kvi_reducer_add(struct group_op *op, struct reducer reducer)
{
	struct reducer *own = &op->plan->reducer;

	if (!reducer.bytes)
		return;
	*own = reducer;
	own->awaited = reducer.count - 1 + (reducer.prior != NULL);
	list_init(&own->partials);
	op->unfinished++;
}

static void owe_credit(struct member *member)
{
	if (2 * ++member->owed >= member->group->input_window)
		member_wake(member);
}

/* For one chunk of each input. */
static void owe_credits(const kvl_group *group, const struct reducer *reducer)
{
	for (unsigned rank = reducer->first; rank < reducer->first + reducer->count; rank++)
		if (rank != group->rank)
			owe_credit(&group->members[rank]);
	if (reducer->prior)
		owe_credit(reducer->prior);
}

static struct staged *oldest_staged(const struct op_plan *plan, unsigned rank)
{
	return list_first(&plan->inputs[rank].staged, struct staged, node);
}

/* Takes it off its list. */
static struct staged *take_staged(struct op_plan *plan, unsigned rank)
{
	struct staged *staged = oldest_staged(plan, rank);

	list_remove(&staged->node);
	plan->reducer.present -= list_empty(&plan->inputs[rank].staged);
	return staged;
}

/* Every input has its next chunk staged, but for `last`, if that isn't NULL. */
static int reduce_chunk(struct group_op *op, const struct member *last, const void *last_input)
{
	kvl_group *group = op->group;
	struct collectives *collectives = group->collectives;
	struct op_plan *plan = op->plan;
	struct reducer *reducer = &plan->reducer;
	size_t bytes = min_u64(plan->step, reducer->bytes - reducer->done);
	unsigned end = reducer->first + reducer->count;
	struct staged *partial = NULL;

	if (reducer->prior)
		partial = take_staged(plan, reducer->prior->rank);
	else if (!reducer->target &&
		 !(partial = kvi_staged_new(collectives, partial_bytes(&op->call, bytes))))
		return kvi_fail_memory("a partial sum");
	for (unsigned rank = reducer->first; rank < end; rank++)
		group->inputs[rank] = rank == group->rank ? reducer->own + reducer->done
				      : &group->members[rank] == last
					      ? last_input
					      : oldest_staged(plan, rank)->data;
	run_fold(op, (struct fold){reducer->first, reducer->count, bytes,
				   partial ? partial->data : collectives->carry, reducer->prior,
				   reducer->target ? reducer->target + reducer->done : NULL});
	for (unsigned rank = reducer->first; rank < end; rank++)
		if (rank != group->rank && &group->members[rank] != last)
			kvi_staged_free(collectives, take_staged(plan, rank));

	reducer->done += bytes;
	if (reducer->target) {
		if (partial)
			kvi_staged_free(collectives, partial);
		owe_credits(group, reducer);
		kvi_flows_feed(reducer->feeds, reducer->done);
		if (reducer->to_device)
			kvi_copy_allow(reducer->to_device, reducer->done);
	} else { /* the credits wait until it has gone, so that a slow host holds up those before it
		  */
		list_append(&reducer->partials, &partial->node);
		kvi_flows_feed(reducer->feeds, partial_bytes(&op->call, reducer->done));
	}
	if (reducer->done == reducer->bytes)
		group_op_advance(op);
	return 0;
}

static bool has_own_chunk(const struct op_plan *plan)
{
	const struct reducer *reducer = &plan->reducer;

	return !reducer->from_device ||
	       reducer->from_device->done >= min_u64(reducer->done + plan->step, reducer->bytes);
}

int kvi_reducer_resume(struct group_op *op)
{
	const struct reducer *reducer = &op->plan->reducer;
	int status = 0;

	while (!status && reducer->done < reducer->bytes && reducer->present == reducer->awaited &&
	       has_own_chunk(op->plan))
		status = reduce_chunk(op, NULL, NULL);
	return status;
}

static bool is_expected(const struct group_op *op, const struct member *from, uint64_t offset,
			size_t bytes)
{
	const struct reducer *reducer = &op->plan->reducer;
	uint64_t received = op->plan->inputs[from->rank].received;
	uint64_t step = min_u64(op->plan->step, reducer->bytes - received);

	if (from == reducer->prior)
		return offset == partial_bytes(&op->call, received) &&
		       bytes == partial_bytes(&op->call, step);
	return from->rank - reducer->first < reducer->count && offset == received && bytes == step;
}

int kvi_reducer_take_input(struct group_op *op, struct member *from, const struct peer_chunk *chunk,
			   struct kvl_part payload)
{
	if (!op || !op->plan || !is_expected(op, from, chunk->offset, payload.bytes))
		return kvi_fail(-EPROTO, "it sent an input that no op expects");
	if (++from->held > from->group->input_window)
		return kvi_fail(-EPROTO, "it sent an input with no credit");

	struct reducer *reducer = &op->plan->reducer;
	struct input *input = &op->plan->inputs[from->rank];
	bool is_next = list_empty(&input->staged);
	bool completes =
		is_next && reducer->present + 1 == reducer->awaited && has_own_chunk(op->plan);

	input->received += min_u64(op->plan->step, reducer->bytes - input->received);
	if (completes && from != reducer->prior) /* whose chunk becomes the carry, and is written */
		return reduce_chunk(op, from, payload.data);

	struct staged *staged = kvi_staged_new(from->group->collectives, payload.bytes);

	if (!staged)
		return kvi_fail_memory("an input");
	memcpy(staged->data, payload.data, payload.bytes);
	list_append(&input->staged, &staged->node);
	reducer->present += is_next;
	return completes ? reduce_chunk(op, NULL, NULL) : 0;
}

bool kvi_reducer_send_input(struct member *member)
{
	struct outflow *flow = list_first(&member->inputs, struct outflow, node);
	struct reducer *reducer = &flow->op->plan->reducer;
	struct staged *partial =
		flow->source ? NULL : list_first(&reducer->partials, struct staged, node);
	size_t bytes =
		partial ? partial->bytes : min_u64(flow->op->plan->step, flow->bytes - flow->sent);
	struct peer_record record;

	record.chunk = (struct peer_chunk){flow->op->number, flow->sent, 0};
	if (!member_send(member, PEER_INPUT, &record,
			 partial ? partial->data : flow->source + flow->sent, bytes))
		return false;
	member->credit--;
	if (partial) {
		kvi_staged_free(member->group->collectives, partial);
		owe_credits(member->group, reducer);
	}
	outflow_advance(flow, bytes);
	return true;
}
