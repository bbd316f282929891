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
	list_init(&stripe->paced_node);
	if (stripe->tensor.spec.staleness)
		stripe->pushes = calloc(workers, sizeof(uint64_t));
	return stripe->pushes || !stripe->tensor.spec.staleness;
}

void kvi_stripe_attach(struct lane *lane, struct stripe *stripe)
{
	if (!stripe->pushes)
		return;
	list_append(&lane->paced, &stripe->paced_node);
	for (unsigned rank = 0; rank < lane->membership.workers; rank++)
		stripe->pushes[rank] = lane->membership.is_member[rank] ? 0 : NOT_PACED;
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
		if (stripe->pushes[rank] < stripe->pushes[member])
			member = rank;
	return member;
}

static bool is_paced(const struct stripe *stripe, const struct task *task)
{
	const struct peer *peer = first_request(task)->peer;

	return stripe->pushes && op_is_push(task->kind) && !peer->observer && !peer->lost;
}

static void level_with_slowest(const struct lane *lane, struct stripe *stripe, unsigned rank)
{
	uint64_t slowest = stripe->pushes[kvi_stripe_slowest_member(lane, stripe, rank)];

	stripe->pushes[rank] = slowest == NOT_PACED ? 0 : slowest;
}

static bool runs_ahead(const struct lane *lane, struct stripe *stripe, const struct task *task)
{
	if (!is_paced(stripe, task))
		return false;

	unsigned rank = first_request(task)->peer->rank;

	if (stripe->pushes[rank] == NOT_PACED)
		level_with_slowest(lane, stripe, rank);

	uint64_t slowest = stripe->pushes[kvi_stripe_slowest_member(lane, stripe, rank)];

	return stripe->pushes[rank] - slowest >= stripe->tensor.spec.staleness;
}

/*
 * The first stripe decides a set-once, and its winner sends plain sets to the others. A loser waits
 * on each stripe for the value that beat it, so that its next op finds that whole. If the winner
 * may have been lost on the way, the loser fills in what it left unwritten.
 */
static bool awaits_winner(const struct stripe *stripe, const struct task *task)
{
	return task->kind == KVL_OP_SET_ONCE &&
	       (stripe->tensor.written ? stripe->sets > 0
				       : stripe->tensor.span.offset > 0 && !stripe->orphaned);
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
	if (task->recipe.inputs)
		stripe->first_write = tensor->written ? NULL : task;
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

static struct request *take_request_of(const struct peer *peer, struct list *requests)
{
	list_for_each(struct request, request, requests, seat.node) {
		if (request->peer == peer) {
			list_remove(&request->seat.node);
			return request;
		}
	}
	return NULL;
}

/* What is left of a round is a task with other needs, in the same place in the line. */
static void replace_held(struct lane *lane, struct stripe *stripe, struct task *task)
{
	bool is_empty = list_empty(&task->requests);
	struct task *rest = is_empty ? NULL : kvi_task_create(lane, stripe, &task->requests);

	if (rest)
		list_append(&task->node, &rest->node);
	else if (!is_empty)
		kvi_lane_exhausted(lane);
	list_remove(&task->node);
	slab_give(&lane->tasks, task);
}

void kvi_stripe_evict(struct lane *lane, struct stripe *stripe, const struct peer *peer)
{
	struct request *request = take_request_of(peer, &stripe->round.announcements);

	stripe->orphaned = true;
	if (request) {
		stripe->round.count--;
		kvi_peer_reply(request, 0, NULL);
	}
	list_for_each(struct task, task, &stripe->held, node) {
		request = take_request_of(peer, &task->requests);
		if (request) {
			kvi_peer_reply(request, 0, NULL);
			replace_held(lane, stripe, task);
		}
	}
	update_stall(lane, stripe);
}

void kvi_stripes_add_member(struct lane *lane, unsigned rank)
{
	kvi_membership_set(&lane->membership, rank, true);
	list_for_each(struct stripe, stripe, &lane->paced, paced_node)
		level_with_slowest(lane, stripe, rank);
}

void kvi_stripes_stop_waiting_for(struct lane *lane, unsigned rank)
{
	kvi_membership_set(&lane->membership, rank, false);
	list_for_each(struct stripe, stripe, &lane->paced, paced_node)
		stripe->pushes[rank] = NOT_PACED;
	list_for_each(struct stripe, stripe, &lane->stalls, stall_node) {
		run_round_if_full(lane, stripe);
		retry_held(lane, stripe);
	}
}

static void reply(struct lane *lane, const struct task *task, struct request *request,
		  uint32_t contributors)
{
	const struct tensor *tensor = &task->stripe->tensor;
	struct link *link = request->peer->link;
	struct handle handle;

	request->reply.contributors = contributors;
	if (task->cut_short && task->kind == KVL_OP_BROADCAST) {
		kvi_error_set(
			"key \"%s\": the broadcast's root, worker %d, was lost in the middle of it",
			tensor->spec.name, request->record.root);
		kvi_peer_reply(request, -ENOTCONN, kvl_error());
		return;
	}
	if (is_parcel(&request->record)) {
		kvi_parcel_answer(lane, request);
		return;
	}
	request->result = task->value;
	/* Only on its turn can a task be sure that no write is under way. */
	if (task->takes_turns && !request->peer->observer && link &&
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
	bool wrote = task->recipe.inputs > 0, whole = !task->cut_short;
	bool counts = is_paced(stripe, task);
	uint32_t contributors = task->recipe.inputs;

	for_each_request(request, task)
		contributors -= contributors && request->peer->lost && request->has_source;
	stripe->sets -= op_is_set(task->kind) && wrote;
	if (stripe->first_write == task) {
		stripe->tensor.written = whole || op_is_push(task->kind);
		stripe->first_write = NULL;
	}
	if (counts && stripe->pushes[first_request(task)->peer->rank] != NOT_PACED)
		stripe->pushes[first_request(task)->peer->rank]++;
	list_drain(struct request, request, &task->requests, seat.node)
		reply(lane, task, request, contributors);
	if (task->takes_turns && task->recipe.inputs)
		stripe->writing = false;
	else if (task->takes_turns)
		stripe->readers--;
	slab_give(&lane->tasks, task);

	stripe->initialised |= wrote && whole;
	if ((wrote || counts) && !list_empty(&stripe->held))
		retry_held(lane, stripe);
	advance_queue(lane, stripe);
}
