#include "server/ordering.h"

#include "base/array.h"

int kvi_ordering_open(struct ordering *ordering, unsigned workers, uint64_t stall_warning)
{
	*ordering = (struct ordering){.stall_warning = stall_warning};
	kvi_slab_init(&ordering->ops, sizeof(struct op));
	list_init(&ordering->unsettled);
	list_init(&ordering->stalls);
	list_init(&ordering->paced);
	list_init(&ordering->lingering);
	list_init(&ordering->answered);
	return kvi_membership_init(&ordering->membership, workers);
}

static void free_stripe(struct stripe *stripe)
{
	if (stripe)
		free(stripe->pushes);
	free(stripe);
}

void kvi_ordering_close(struct ordering *ordering)
{
	for_each_stripe(stripe, ordering) {
		kvi_store_free(stripe->store);
		free_stripe(stripe);
	}
	free(ordering->stripes);
	kvi_slab_destroy(&ordering->ops);
	kvi_membership_destroy(&ordering->membership);
}

static struct stripe *new_stripe(const struct ordering *ordering, struct store *store)
{
	const struct membership *membership = &ordering->membership;
	struct stripe *stripe = malloc(sizeof(*stripe));

	if (!stripe)
		return NULL;
	*stripe = (struct stripe){
		.store = store,
		.dropper = -1,
		.is_sync = store->spec.mode == KVL_MODE_SYNC,
		.initialised = !(store->spec.flags & KVL_KEY_NEEDS_INIT),
		.sequencer.epoch = ordering->epoch,
	};
	list_init(&stripe->round.requests);
	list_init(&stripe->paced_node);
	list_init(&stripe->unsorted);
	list_init(&stripe->held);
	list_init(&stripe->unsettled_node);
	list_init(&stripe->queue);
	list_init(&stripe->observers);
	list_init(&stripe->applying);
	list_init(&stripe->stall_node);
	if (!store->spec.staleness)
		return stripe;
	stripe->pushes = calloc(membership->workers, sizeof(uint64_t));
	if (!stripe->pushes) {
		free(stripe);
		return NULL;
	}
	for (unsigned rank = 0; rank < membership->workers; rank++)
		stripe->pushes[rank] = membership->is_member[rank] ? 0 : NOT_PACED;
	return stripe;
}

int kvi_ordering_add_stripe(struct ordering *ordering, uint32_t key, struct store *store)
{
	if (find_stripe(ordering, key))
		return -EEXIST;
	if (!array_reserve(ordering->stripes, ordering->stripe_capacity, key + 1))
		return -ENOMEM;

	struct stripe *stripe = ordering->stripes[key] = new_stripe(ordering, store);

	if (!stripe)
		return -ENOMEM;
	if (stripe->pushes)
		list_append(&ordering->paced, &stripe->paced_node);
	ordering->stripe_count++;
	ordering->value_bytes += store->span.bytes;
	return 0;
}

bool kvi_ordering_remove_stripe(struct ordering *ordering, uint32_t key, struct store **store)
{
	struct stripe *stripe = find_stripe(ordering, key);

	if (!stripe || stripe->requests || stripe->lent)
		return !stripe;
	*store = stripe->store;
	list_remove(&stripe->paced_node);
	list_remove(&stripe->unsettled_node);
	list_remove(&stripe->stall_node);
	ordering->stripes[key] = NULL;
	ordering->stripe_count--;
	ordering->value_bytes -= stripe->store->span.bytes;
	free_stripe(stripe);
	return true;
}

static void refuse_all(struct ordering *ordering, struct list *requests, int status)
{
	list_drain(struct request, request, requests, node) {
		request_fail(request, status);
		list_append(&ordering->answered, &request->node);
	}
}

static int fail_dropped(const struct stripe *stripe)
{
	return kvi_fail(-ENOENT, "key \"%s\" was dropped by worker %d", stripe->store->spec.name,
			stripe->dropper);
}

void kvi_ordering_revoke(struct ordering *ordering, uint32_t key, unsigned dropper)
{
	struct stripe *stripe = find_stripe(ordering, key);

	if (!stripe)
		return;
	stripe->dropper = (int)dropper;
	stripe->round.count = 0;

	int status = fail_dropped(stripe);

	refuse_all(ordering, &stripe->round.requests, status);
	list_for_each(struct op, op, &stripe->held, node) {
		refuse_all(ordering, &op->requests, status);
		kvi_turn_withdraw(ordering, op);
	}
	note_waiting(ordering, stripe);
}

static void close_round(struct ordering *ordering, struct stripe *stripe)
{
	struct list ranked;
	int status = kvi_round_take(&stripe->round, &ordering->membership, &stripe->store->spec,
				    &ranked);

	if (!status) {
		kvi_turn_request(ordering, stripe, &ranked, true);
		return;
	}
	/* If its root was lost it may have run on another stripe, where a fence has counted it. */
	stripe->sequencer.rounds = first_request(&ranked)->record.round + 1;
	refuse_all(ordering, &ranked, status);
	kvi_turn_retry(ordering, stripe);
}

static uint64_t join_round(struct ordering *ordering, struct stripe *stripe,
			   struct request *request)
{
	uint64_t previous = stripe->round.count++ ? stripe->last_arrival : 0;

	request->state = REQUEST_AWAITS_ROUND;
	list_append(&stripe->round.requests, &request->node);
	if (round_is_full(&stripe->round, &ordering->membership)) {
		close_round(ordering, stripe);
		return previous;
	}
	stripe->last_arrival = ordering_time(ordering);
	note_waiting(ordering, stripe);
	return 0;
}

uint64_t kvi_ordering_admit(struct ordering *ordering, struct request *request)
{
	struct stripe *stripe = request->stripe;
	struct list alone;

	if (stripe->dropper < 0 && spec_is_round(&stripe->store->spec, request->record.kind))
		return join_round(ordering, stripe, request);
	list_init(&alone);
	list_append(&alone, &request->node);
	if (stripe->dropper < 0)
		kvi_turn_request(ordering, stripe, &alone, false);
	else
		refuse_all(ordering, &alone, fail_dropped(stripe));
	return 0;
}

void kvi_ordering_set_loading(struct ordering *ordering, bool loading)
{
	ordering->loading = loading;
	ordering->restores += loading;
	for_each_stripe(stripe, ordering) {
		if (loading) {
			stripe->stamp = ordering->restores;
			stripe->cut_short = false;
		} else {
			kvi_turn_retry(ordering, stripe);
		}
	}
}

void kvi_ordering_restart_rounds(struct ordering *ordering)
{
	ordering->admissions++;
	for_each_stripe(stripe, ordering)
		stripe->sequencer.rounds = stripe->sequencer.fence_round = 0;
}

void kvi_ordering_add_member(struct ordering *ordering, unsigned rank)
{
	kvi_membership_set(&ordering->membership, rank, true);
	list_for_each(struct stripe, stripe, &ordering->paced, paced_node)
		kvi_turn_level_with_slowest(ordering, stripe, rank);
}

void kvi_ordering_stop_waiting_for(struct ordering *ordering, unsigned rank)
{
	kvi_membership_set(&ordering->membership, rank, false);
	list_for_each(struct stripe, stripe, &ordering->paced, paced_node)
		stripe->pushes[rank] = NOT_PACED;
	list_for_each(struct stripe, stripe, &ordering->stalls, stall_node) {
		if (round_is_full(&stripe->round, &ordering->membership))
			close_round(ordering, stripe);
		kvi_turn_retry(ordering, stripe);
	}
}

static struct request *answer_request_of(struct ordering *ordering, unsigned rank,
					 struct list *requests)
{
	for_each_request(request, requests) {
		if (request->rank == rank) {
			list_remove(&request->node);
			list_append(&ordering->answered, &request->node);
			return request;
		}
	}
	return NULL;
}

static void evict_from(struct ordering *ordering, struct stripe *stripe, unsigned rank)
{
	if (stripe->sequencer.epoch != ordering->epoch) {
		kvi_sequencer_new_epoch(&stripe->sequencer, ordering->epoch);
		stripe->cut_short = true;
	}
	if (answer_request_of(ordering, rank, &stripe->round.requests))
		stripe->round.count--;
	list_for_each(struct op, op, &stripe->held, node) {
		const struct request *request = answer_request_of(ordering, rank, &op->requests);

		if (list_empty(&op->requests))
			kvi_turn_withdraw(ordering, op);
		else if (request)
			op->inputs -= request->body.contributes;
	}
	note_waiting(ordering, stripe);
}

void kvi_ordering_evict(struct ordering *ordering, unsigned rank, bool may_have_tickets)
{
	ordering->epoch += may_have_tickets;
	for_each_stripe(stripe, ordering)
		evict_from(ordering, stripe, rank);
	kvi_ordering_stop_waiting_for(ordering, rank);
}
