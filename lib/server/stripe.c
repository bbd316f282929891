/* A stripe's life: its requests become tasks, by themselves or as rounds of changing members. */
#include "server/lane.h"

bool kvi_stripe_init(struct stripe *stripe, uint32_t key, unsigned workers)
{
	stripe->key = key;
	stripe->dropper = -1;
	stripe->initialised = !(stripe->tensor.spec.flags & KVL_KEY_NEEDS_INIT);
	round_init(&stripe->round);
	list_init(&stripe->held);
	list_init(&stripe->queue);
	list_init(&stripe->observers);
	list_init(&stripe->stall_node);
	list_init(&stripe->paced_node);
	if (stripe->tensor.spec.staleness)
		stripe->pushes = calloc(workers, sizeof(uint64_t));
	return stripe->pushes || !stripe->tensor.spec.staleness;
}

void kvi_stripe_attach(struct lane *lane, struct stripe *stripe)
{
	stripe->sequencer.epoch = lane->epoch;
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

static void run_requests(struct lane *lane, struct stripe *stripe, struct list *requests)
{
	struct task *task = kvi_task_create(lane, stripe, requests);

	if (task)
		kvi_turn_request(lane, stripe, task);
	else
		kvi_lane_exhausted(lane);
}

static void refuse_all(struct list *requests, int status)
{
	list_drain(struct request, request, requests, seat.node)
		kvi_peer_reply(request, status, kvl_error());
}

static int check_complete(const struct lane *lane, const struct spec *spec, struct list *ranked)
{
	if (!lane->membership.closed || spec->reduce != KVL_REDUCE_SUM ||
	    spec->flags & KVL_KEY_UNEVEN)
		return 0;
	list_for_each(struct request, request, ranked, seat.node)
		if (op_is_push(request->record.kind) &&
		    (spec_is_table(spec) ? request->record.flags & REQUEST_VALUES
					 : request->has_source))
			return kvi_membership_refuse_sum(&lane->membership, spec->name,
							 request->seat.number);
	return 0;
}

/* It may have run on another stripe, if its root was lost, and a fence there has counted it. */
static void refuse_round(struct lane *lane, struct stripe *stripe, struct list *ranked, int status)
{
	stripe->sequencer.rounds = list_first(ranked, struct request, seat.node)->seat.number + 1;
	refuse_all(ranked, status);
	kvi_turn_retry(lane, stripe);
}

static void run_round_if_full(struct lane *lane, struct stripe *stripe)
{
	struct list ranked;

	if (!round_is_full(&stripe->round, &lane->membership))
		return;

	int status = kvi_round_take(&stripe->round, &lane->membership, stripe->tensor.spec.name,
				    &ranked);

	if (!status)
		status = check_complete(lane, &stripe->tensor.spec, &ranked);
	if (status)
		refuse_round(lane, stripe, &ranked, status);
	else
		run_requests(lane, stripe, &ranked);
}

static void count_arrival(struct lane *lane, struct stripe *stripe, struct peer *peer)
{
	uint64_t now = lane_time(lane);

	if (stripe->round.count > 1 && round_is_full(&stripe->round, &lane->membership)) {
		peer->counters.rounds_last++;
		peer->counters.waited += now - max_u64(stripe->last_arrival, peer->waited_until);
		peer->waited_until = now;
	}
	stripe->last_arrival = now;
}

static int fail_dropped(const struct stripe *stripe)
{
	return kvi_fail(-ENOENT, "key \"%s\" was dropped by worker %d", stripe->tensor.spec.name,
			stripe->dropper);
}

void kvi_stripe_admit(struct lane *lane, struct request *request)
{
	struct stripe *stripe = request->stripe;

	if (stripe->dropper >= 0) {
		int status = fail_dropped(stripe);

		kvi_peer_reply(request, status, kvl_error());
	} else if (spec_is_round(&stripe->tensor.spec, request->record.kind)) {
		round_add(&stripe->round, &request->seat);
		count_arrival(lane, stripe, request->peer);
		run_round_if_full(lane, stripe);
	} else {
		struct list alone;

		list_init(&alone);
		list_append(&alone, &request->seat.node);
		run_requests(lane, stripe, &alone);
	}
	lane_note_waiting(lane, stripe);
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
	kvi_turn_withdraw(lane, stripe, task);
}

void kvi_stripe_evict(struct lane *lane, struct stripe *stripe, const struct peer *peer)
{
	struct request *request = take_request_of(peer, &stripe->round.announcements);

	if (stripe->sequencer.epoch != lane->epoch) {
		kvi_sequencer_new_epoch(&stripe->sequencer, lane->epoch);
		stripe->cut_short = true;
	}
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
	lane_note_waiting(lane, stripe);
}

void kvi_stripe_revoke(struct lane *lane, struct stripe *stripe, unsigned dropper)
{
	stripe->dropper = (int)dropper;
	stripe->round.count = 0;

	int status = fail_dropped(stripe);

	refuse_all(&stripe->round.announcements, status);
	list_for_each(struct task, task, &stripe->held, node) {
		refuse_all(&task->requests, status);
		kvi_turn_withdraw(lane, stripe, task);
	}
	lane_note_waiting(lane, stripe);
}

void kvi_stripes_set_loading(struct lane *lane, bool loading)
{
	lane->loading = loading;
	lane->restores += loading;
	for (size_t key = 0; key < lane->stripe_capacity; key++) {
		struct stripe *stripe = lane->stripes[key];

		if (stripe && loading) {
			kvi_readers_detach(lane, stripe);
			stripe->stamp = lane->restores;
			stripe->cut_short = false;
		} else if (stripe) {
			kvi_turn_retry(lane, stripe);
		}
	}
}

/* The members number their rounds from 0 again. */
void kvi_stripes_restart_rounds(struct lane *lane)
{
	lane->admissions++;
	for (size_t key = 0; key < lane->stripe_capacity; key++) {
		struct stripe *stripe = lane->stripes[key];

		if (stripe)
			stripe->sequencer.rounds = stripe->sequencer.fence_round = 0;
	}
}

void kvi_stripes_add_member(struct lane *lane, unsigned rank)
{
	kvi_membership_set(&lane->membership, rank, true);
	list_for_each(struct stripe, stripe, &lane->paced, paced_node)
		kvi_stripe_level_with_slowest(lane, stripe, rank);
}

void kvi_stripes_stop_waiting_for(struct lane *lane, unsigned rank)
{
	kvi_membership_set(&lane->membership, rank, false);
	list_for_each(struct stripe, stripe, &lane->paced, paced_node)
		stripe->pushes[rank] = NOT_PACED;
	list_for_each(struct stripe, stripe, &lane->stalls, stall_node) {
		run_round_if_full(lane, stripe);
		kvi_turn_retry(lane, stripe);
	}
}
