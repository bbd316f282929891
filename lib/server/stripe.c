/*
 * The order in which a stripe's requests take effect.
 *
 * A worker sends a key's next op only when the last is answered, unless that one was inline on an
 * async key. Those are applied as they arrive, or in order of arrival if held, so one worker's ops
 * never overtake each other. Parcels come here in the order sent, and are applied whole.
 */
#include "server/lane.h"

bool kvi_stripe_init(struct stripe *stripe, uint32_t key, unsigned workers)
{
	stripe->key = key;
	stripe->initialised = !(stripe->tensor.spec.flags & KVL_KEY_NEEDS_INIT);
	round_init(&stripe->round);
	list_init(&stripe->held);
	list_init(&stripe->queue);
	list_init(&stripe->stall_node);
	if (stripe->tensor.spec.staleness)
		stripe->pushes = calloc(workers, sizeof(uint64_t));
	return stripe->pushes || !stripe->tensor.spec.staleness;
}

void kvi_stripe_free(struct stripe *stripe, struct arena *arena)
{
	if (!stripe)
		return;
	kvi_tensor_destroy(&stripe->tensor, arena);
	free(stripe->pushes);
	free(stripe);
}

static void update_stall(struct lane *lane, struct stripe *stripe)
{
	if (!stripe->round.count && list_empty(&stripe->held)) {
		list_remove(&stripe->stall_node);
	} else if (list_empty(&stripe->stall_node)) {
		stripe->stall = stall_begin(lane_time(lane), lane->hub.options->stall_warning);
		list_append(&lane->stalls, &stripe->stall_node);
	}
}

static void advance_queue(struct lane *lane, struct stripe *stripe)
{
	if (stripe->advancing) /* a task that we started has finished at once */
		return;
	stripe->advancing = true;
	while (!list_empty(&stripe->queue) && !stripe->writing) {
		struct task *task = list_first(&stripe->queue, struct task, node);

		if (task->recipe.inputs && stripe->readers)
			break;
		list_remove(&task->node);
		if (task->recipe.inputs) {
			stripe->writing = true;
			*stripe->tensor.version += 1;
			dma_store_barrier();
		} else {
			stripe->readers++;
		}
		kvi_task_start(lane, task);
	}
	stripe->advancing = false;
}

static const struct request *first_request(const struct task *task)
{
	return list_first(&task->requests, struct request, seat.node);
}

unsigned kvi_stripe_slowest_member(const struct lane *lane, const struct stripe *stripe,
				   unsigned member)
{
	for (unsigned rank = 0; rank < lane->membership.workers; rank++)
		if (lane->membership.is_member[rank] &&
		    stripe->pushes[rank] < stripe->pushes[member])
			member = rank;
	return member;
}

static bool runs_ahead(const struct lane *lane, const struct stripe *stripe,
		       const struct task *task)
{
	const struct peer *peer = first_request(task)->peer;

	return stripe->pushes && op_is_push(task->kind) && !peer->observer &&
	       stripe->pushes[peer->rank] - stripe->pushes[kvi_stripe_slowest_member(lane, stripe,
										     peer->rank)] >=
		       stripe->tensor.spec.staleness;
}

/*
 * The first stripe decides a set-once, and its winner sends plain sets to the others. A loser waits
 * on each stripe for the value that beat it, so that its next op finds that whole.
 */
static bool awaits_winner(const struct stripe *stripe, const struct task *task)
{
	return task->kind == KVL_OP_SET_ONCE &&
	       (stripe->tensor.written ? stripe->sets > 0 : stripe->tensor.span.offset > 0);
}

static void dispatch(struct lane *lane, struct stripe *stripe, struct task *task)
{
	struct tensor *tensor = &stripe->tensor;

	if ((!stripe->initialised && !spec_initialises(&tensor->spec, task->kind) &&
	     task->kind != OP_RULE) ||
	    runs_ahead(lane, stripe, task) || awaits_winner(stripe, task)) {
		list_append(&stripe->held, &task->node);
		return;
	}
	if (task->kind == KVL_OP_SET_ONCE && tensor->written)
		task->part.bytes = task->recipe.inputs = 0;
	tensor->written |= task->recipe.inputs > 0;
	stripe->sets += op_is_set(task->kind) && task->recipe.inputs;
	if (task->takes_turns) {
		list_append(&stripe->queue, &task->node);
		advance_queue(lane, stripe);
	} else {
		kvi_task_start(lane, task);
	}
}

static void retry_held(struct lane *lane, struct stripe *stripe)
{
	struct list held;

	list_move_all(&held, &stripe->held);
	list_drain(struct task, task, &held, node)
		dispatch(lane, stripe, task);
	update_stall(lane, stripe);
}

static void run_requests(struct lane *lane, struct stripe *stripe, struct list *requests)
{
	struct task *task = kvi_task_create(lane, stripe, requests);

	if (task)
		dispatch(lane, stripe, task);
	else
		kvi_lane_exhausted(lane);
}

static void run_round_if_full(struct lane *lane, struct stripe *stripe)
{
	struct list ranked;

	if (!round_is_full(&stripe->round, &lane->membership))
		return;

	int status = kvi_round_take(&stripe->round, &lane->membership, stripe->tensor.spec.name,
				    &ranked);

	if (!status) {
		run_requests(lane, stripe, &ranked);
		return;
	}
	list_drain(struct request, request, &ranked, seat.node)
		kvi_peer_reply(request, status, kvl_error());
}

static void count_arrival(struct lane *lane, struct stripe *stripe, struct peer *peer)
{
	uint64_t now = lane_time(lane);

	if (stripe->round.count > 1 && round_is_full(&stripe->round, &lane->membership)) {
		peer->tally.rounds_last++;
		peer->tally.waited += now - max_u64(stripe->last_arrival, peer->waited_until);
		peer->waited_until = now;
	}
	stripe->last_arrival = now;
}

void kvi_stripe_admit(struct lane *lane, struct request *request)
{
	struct stripe *stripe = request->stripe;

	if (spec_is_round(&stripe->tensor.spec, request->record.kind)) {
		round_add(&stripe->round, &request->seat);
		count_arrival(lane, stripe, request->peer);
		run_round_if_full(lane, stripe);
	} else {
		struct list alone;

		list_init(&alone);
		list_append(&alone, &request->seat.node);
		run_requests(lane, stripe, &alone);
	}
	update_stall(lane, stripe);
}

void kvi_stripes_members_changed(struct lane *lane)
{
	list_for_each(struct stripe, stripe, &lane->stalls, stall_node) {
		run_round_if_full(lane, stripe);
		retry_held(lane, stripe);
	}
}

static void reply(struct lane *lane, const struct task *task, struct request *request)
{
	const struct tensor *tensor = &task->stripe->tensor;
	struct link *link = request->peer->link;
	struct handle handle;

	request->reply.contributors = task->recipe.inputs;
	if (is_parcel(&request->record)) {
		kvi_parcel_answer(lane, request);
		return;
	}
	/* Only on its turn can a task be sure that no write is under way. */
	if (task->takes_turns && !request->peer->observer &&
	    kvi_link_expose(link, tensor->block.region, tensor->planes[PLANE_VALUE], false,
			    &handle)) {
		request->reply.version = *tensor->version;
		request->reply.value_address = handle.address;
		request->reply.value_key = handle.key;
	}
	kvi_peer_reply(request, 0, NULL);
}

void kvi_stripe_task_done(struct lane *lane, struct task *task)
{
	struct stripe *stripe = task->stripe;

	bool wrote = task->recipe.inputs > 0;
	bool counts = stripe->pushes && op_is_push(task->kind);

	stripe->sets -= op_is_set(task->kind) && wrote;
	if (counts)
		stripe->pushes[first_request(task)->peer->rank]++;
	list_drain(struct request, request, &task->requests, seat.node)
		reply(lane, task, request);
	if (task->takes_turns && task->recipe.inputs)
		stripe->writing = false;
	else if (task->takes_turns)
		stripe->readers--;
	kvi_slab_give(&lane->tasks, task);

	stripe->initialised |= wrote;
	if ((wrote || counts) && !list_empty(&stripe->held))
		retry_held(lane, stripe);
	advance_queue(lane, stripe);
}
