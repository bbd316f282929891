/*
 * An op is held until nothing stands in its way: the key's first value, a staleness bound, its
 * ticket, a fence, or a restore. On a sync stripe it then queues, since a writer runs alone there.
 *
 * A worker sends a key's next op only when the last is answered, unless the key is async and that
 * one was inline or on a table. If such an op is held, its later ops are held behind it.
 *
 * A worker that pulls a sync key compares the stamps of its stripes, and asks again if they differ.
 * If it reaches the lanes too far apart in time for that ever to succeed, it asks them to linger
 * until a write whose number is a multiple of a period: that is the same write on every stripe.
 */
#include "server/turn.h"

#define MAX_LINGER (2 * SECOND)

static const struct request_record *record_of(const struct op *op)
{
	return &first_request(&op->requests)->record;
}

static void set_state(struct op *op, enum request_state state)
{
	for_each_request(request, &op->requests)
		request->state = state;
}

static void unsettle(struct ordering *ordering, struct stripe *stripe)
{
	if (list_empty(&stripe->unsettled_node))
		list_append(&ordering->unsettled, &stripe->unsettled_node);
}

void kvi_turn_request(struct ordering *ordering, struct stripe *stripe, struct list *requests,
		      bool is_round)
{
	const struct request *first = first_request(requests);
	const struct request_record *record = &first->record;
	/* No op may overtake one that there was no memory for. */
	struct op *op = ordering->exhausted ? NULL : slab_take(&ordering->ops);

	unsettle(ordering, stripe); /* even with no op, as its round may have closed */
	if (!op) {
		ordering->exhausted = true;
		return;
	}
	*op = (struct op){
		.stripe = stripe,
		.kind = record->kind,
		.flags = record->flags,
		.rank = first->rank,
		.is_round = is_round,
		.is_paced = stripe->pushes && op_is_push(record->kind) && !first->observer,
	};
	if (op->flags & REQUEST_HAS_TICKET) {
		op->has_ticket = true;
		op->ticket = request_ticket(record);
	}
	if (stripe->is_sync && op_is_pull(op->kind)) {
		op->period = record->round;
		op->observes = first->observer && !first->body.buffered;
	}
	list_move_all(&op->requests, requests);
	for_each_request(request, &op->requests)
		op->inputs += request->body.contributes;
	list_append(&stripe->unsorted, &op->node);
}

void kvi_turn_retry(struct ordering *ordering, struct stripe *stripe)
{
	stripe->retry_held = true;
	unsettle(ordering, stripe);
}

unsigned kvi_turn_slowest_member(const struct ordering *ordering, const struct stripe *stripe,
				 unsigned member)
{
	for (unsigned rank = 0; rank < ordering->membership.workers; rank++)
		if (stripe->pushes[rank] < stripe->pushes[member])
			member = rank;
	return member;
}

void kvi_turn_level_with_slowest(const struct ordering *ordering, struct stripe *stripe,
				 unsigned rank)
{
	uint64_t slowest = stripe->pushes[kvi_turn_slowest_member(ordering, stripe, rank)];

	stripe->pushes[rank] = slowest == NOT_PACED ? 0 : slowest;
}

/*
 * The first stripe gave a push its ticket only within the bound. The others apply the bound too, so
 * that the slowest's pushes have arrived there, but not while an exclusive write waits: the slowest
 * may be behind that.
 */
static bool runs_ahead(const struct ordering *ordering, struct stripe *stripe, const struct op *op)
{
	if (!op->is_paced)
		return false;
	if (stripe->pushes[op->rank] == NOT_PACED)
		kvi_turn_level_with_slowest(ordering, stripe, op->rank);
	if (op->has_ticket && stripe->exclusive_held)
		return false;

	uint64_t slowest = stripe->pushes[kvi_turn_slowest_member(ordering, stripe, op->rank)];

	return stripe->pushes[op->rank] - slowest >= stripe->store->spec.staleness;
}

/* A request for a ticket doesn't count: it is that of a later op, though it came first. */
static bool follows_a_held_op(const struct stripe *stripe, const struct op *op)
{
	if (stripe->is_sync || op->flags & REQUEST_ASKS)
		return false;
	for (const struct list *at = stripe->held.prev; at != &stripe->held; at = at->prev) {
		const struct op *held = container_of(at, struct op, node);

		if (!(held->flags & REQUEST_ASKS) && held->rank == op->rank)
			return true;
	}
	return false;
}

static struct ticket issue_ticket(struct stripe *stripe, const struct op *op)
{
	return sequencer_issue(&stripe->sequencer, op->kind, stripe->store->assigns);
}

/*
 * A write that raised fences brings the furthest round that any of them found. If the members have
 * numbered their rounds from 0 again since, all of those are over.
 */
static bool awaits_rounds(const struct ordering *ordering, struct stripe *stripe,
			  const struct op *op)
{
	struct sequencer *sequencer = &stripe->sequencer;
	const struct request_record *record = record_of(op);

	if (!(op->flags & REQUEST_FENCED) || !sequencer_is_current(sequencer, op->ticket))
		return false;
	if (sequencer->fence != FENCE_PLACED)
		stripe->retry_held = true;
	sequencer->fence = FENCE_PLACED;
	sequencer->fence_round = record->admissions == ordering->admissions ? record->round : 0;
	return ordering->membership.count &&
	       serial_before(sequencer->rounds, sequencer->fence_round);
}

/*
 * If a push's turn comes and there is still no value, the worker that was setting it was lost. The
 * push gives up its turn, or the set that completes the value would wait for it.
 */
static enum request_state await_first_value(struct stripe *stripe, struct op *op)
{
	if (op->has_ticket && sequencer_forfeit(&stripe->sequencer, op->kind, &op->ticket))
		stripe->retry_held = true;
	return REQUEST_AWAITS_FIRST_VALUE;
}

/* What the op must be held for, or else REQUEST_AWAITS_TURN. */
static enum request_state find_hold(const struct ordering *ordering, struct stripe *stripe,
				    struct op *op)
{
	if (ordering->loading)
		return REQUEST_AWAITS_RESTORE;
	if (!stripe->initialised && spec_awaits_value(&stripe->store->spec, op->kind))
		return await_first_value(stripe, op);
	if (op->is_round)
		return sequencer_stops_round(&stripe->sequencer, record_of(op)->round)
			       ? REQUEST_AWAITS_WRITER
			       : REQUEST_AWAITS_TURN;
	if (op->flags & REQUEST_ASKS_VALUE)
		return REQUEST_AWAITS_TURN;
	if (follows_a_held_op(stripe, op))
		return REQUEST_AWAITS_OWN_OP;
	if (runs_ahead(ordering, stripe, op))
		return REQUEST_AWAITS_STALENESS;
	if (!op_writes(op->kind) || op->flags & REQUEST_ASKS_TICKET)
		return REQUEST_AWAITS_TURN;
	if (!op->has_ticket) /* this stripe is all that needs to know the order */
		op->ticket = issue_ticket(stripe, op);
	op->has_ticket = true;
	return sequencer_admits(&stripe->sequencer, op->ticket) &&
			       !awaits_rounds(ordering, stripe, op)
		       ? REQUEST_AWAITS_TURN
		       : REQUEST_AWAITS_WRITER;
}

static void answer_question(struct ordering *ordering, struct stripe *stripe, struct op *op)
{
	struct reply_record *reply = &first_request(&op->requests)->reply;

	if (op->flags & REQUEST_ASKS_TICKET) {
		reply_put_ticket(reply, issue_ticket(stripe, op));
	} else if (op->flags & REQUEST_ASKS_FENCE) {
		if (sequencer_is_current(&stripe->sequencer, op->ticket))
			stripe->sequencer.fence = FENCE_RAISED;
		reply->position = stripe->sequencer.rounds;
		reply->admissions = ordering->admissions;
	}
	list_append(&ordering->answered, list_shift(&op->requests));
	slab_give(&ordering->ops, op);
}

/* The patience outgrows the period, so that in the end it covers writes of any pace. */
static void linger(struct ordering *ordering, struct op *op)
{
	uint64_t period = min_u64(op->period, UINT16_MAX);

	op->linger_until =
		ordering_time(ordering) + min_u64(period * period * MILLISECOND, MAX_LINGER);
	set_state(op, REQUEST_LINGERS);
	list_append(&ordering->lingering, &op->node);
}

static void stop_lingering(struct op *op, struct list *to)
{
	op->period = 0;
	set_state(op, REQUEST_AWAITS_TURN);
	list_remove(&op->node);
	list_append(to, &op->node);
}

uint64_t kvi_turn_expire_lingering(struct ordering *ordering)
{
	uint64_t next = NEVER;

	list_for_each(struct op, op, &ordering->lingering, node) {
		if (op->linger_until > ordering_time(ordering)) {
			next = min_u64(next, op->linger_until);
			continue;
		}
		stop_lingering(op, &op->stripe->unsorted);
		unsettle(ordering, op->stripe);
	}
	return next;
}

/* A write's stamp is the same on every stripe, and unlike that of any recent write, or of none. */
static void enqueue(struct ordering *ordering, struct stripe *stripe, struct op *op)
{
	uint32_t number = op->has_ticket ? op->ticket.after : record_of(op)->round;
	uint64_t series = op->has_ticket ? ~op->ticket.epoch : ordering->admissions + 1;

	op->stamp = (uint32_t)mix_bits(series << 32 | number);
	list_append(&stripe->queue, &op->node);
	list_for_each(struct op, pull, &ordering->lingering, node)
		if (op->inputs && pull->stripe == stripe && number % pull->period == 0)
			stop_lingering(pull, &stripe->queue);
}

static struct op *dequeue(struct stripe *stripe)
{
	if (list_empty(&stripe->queue) || stripe->writing)
		return NULL;

	struct op *op = list_first(&stripe->queue, struct op, node);

	if (op->inputs && (stripe->readers || stripe->lent))
		return NULL;
	list_shift(&stripe->queue);
	if (op->inputs) {
		stripe->writing = true;
		stripe->stamp = op->stamp;
		stripe->cut_short =
			op->has_ticket && !sequencer_is_current(&stripe->sequencer, op->ticket);
	} else {
		stripe->readers += !op->observes;
	}
	op->stamp = stripe->stamp;
	return op;
}

static bool gives_a_value(const struct op *op)
{
	return op->inputs && (op->kind < OP_SET_UPDATER || op->flags & KVL_OP_MASTER_COPY);
}

/* Nothing holds the op any more, so it has its place among the stripe's writes. */
static void commit(struct stripe *stripe, struct op *op)
{
	struct sequencer *sequencer = &stripe->sequencer;

	if (op->has_ticket) {
		sequencer_begin(sequencer, op->ticket);
		if (op->flags & REQUEST_FENCED && sequencer_is_current(sequencer, op->ticket)) {
			sequencer->fence = FENCE_DOWN;
			stripe->retry_held = true;
		}
		op->is_void = op->kind == OP_SET_UPDATER &&
			      !kvi_sequencer_take_updater(sequencer, op->ticket);
	} else if (op->is_round) {
		sequencer->rounds = record_of(op)->round + 1;
		stripe->retry_held |= sequencer->fence != FENCE_DOWN;
	}
	if (op->kind == KVL_OP_SET_ONCE && stripe->store->written) {
		op->is_void = true;
		op->inputs = 0;
	}
	if (gives_a_value(op)) {
		stripe->first_write = stripe->store->written ? NULL : op;
		stripe->store->written = true;
	}
}

static bool is_exclusive(const struct op *op)
{
	return op->has_ticket && op->ticket.exclusive;
}

static bool is_held(enum request_state state)
{
	return state >= REQUEST_AWAITS_RESTORE && state <= REQUEST_AWAITS_WRITER;
}

/* Holds, answers or queues the op, or lets it linger. Returns an async op that may start now. */
static struct op *sort(struct ordering *ordering, struct stripe *stripe, struct op *op)
{
	bool was_counted = is_exclusive(op) && is_held(op_state(op));
	enum request_state state = find_hold(ordering, stripe, op);

	set_state(op, state);
	if (is_exclusive(op) && was_counted != is_held(state)) {
		stripe->exclusive_held += was_counted ? -1 : 1;
		stripe->retry_held |= !was_counted && stripe->pushes;
	}
	if (is_held(state)) {
		list_append(&stripe->held, &op->node);
	} else if (op->flags & REQUEST_ASKS) {
		answer_question(ordering, stripe, op);
	} else if (op->period) {
		linger(ordering, op);
	} else {
		commit(stripe, op);
		if (!stripe->is_sync)
			return op;
		enqueue(ordering, stripe, op);
	}
	return NULL;
}

/* Begins another pass over the held ops, if that could free one. */
static bool retry_held(struct stripe *stripe)
{
	bool retries = stripe->retry_held && !list_empty(&stripe->held);

	stripe->retry_held = false;
	sequencer_forget_waiting(&stripe->sequencer);
	if (!retries)
		return false;
	list_for_each(struct op, op, &stripe->held, node)
		if (op->has_ticket && op_state(op) != REQUEST_AWAITS_FIRST_VALUE)
			sequencer_note_waiting(&stripe->sequencer, op->ticket);
	list_move_all(&stripe->unsorted, &stripe->held);
	return true;
}

/* If it returns false, `unsorted` has an op. */
static bool is_settled(struct stripe *stripe)
{
	return list_empty(&stripe->unsorted) && !retry_held(stripe);
}

struct op *kvi_turn_next(struct ordering *ordering)
{
	struct op *op = NULL;

	while (!op && !list_empty(&ordering->unsettled)) {
		struct stripe *stripe =
			list_first(&ordering->unsettled, struct stripe, unsettled_node);

		if ((op = dequeue(stripe)))
			break;
		if (is_settled(stripe)) {
			list_shift(&ordering->unsettled);
			note_waiting(ordering, stripe);
		} else {
			op = sort(ordering, stripe,
				  container_of(list_shift(&stripe->unsorted), struct op, node));
		}
	}
	return op;
}

void kvi_turn_withdraw(struct ordering *ordering, struct op *op)
{
	op->stripe->exclusive_held -= is_exclusive(op);
	list_remove(&op->node);
	slab_give(&ordering->ops, op);
}

void kvi_turn_lend(struct stripe *stripe)
{
	stripe->lent++;
}

void kvi_turn_take_back(struct ordering *ordering, struct stripe *stripe)
{
	if (!--stripe->lent && !list_empty(&stripe->queue))
		unsettle(ordering, stripe);
}

void kvi_turn_end(struct ordering *ordering, struct op *op, bool whole)
{
	struct stripe *stripe = op->stripe;

	if (stripe->first_write == op) {
		stripe->store->written = whole || op_is_push(op->kind);
		stripe->first_write = NULL;
	}
	if (op->is_paced && stripe->pushes[op->rank] != NOT_PACED)
		stripe->pushes[op->rank]++;
	if (op->has_ticket)
		sequencer_end(&stripe->sequencer, op->kind, op->ticket);
	stripe->initialised |= whole && gives_a_value(op);
	if (stripe->is_sync && op->inputs)
		stripe->writing = false;
	else if (stripe->is_sync)
		stripe->readers -= !op->observes;
	if (!list_empty(&stripe->queue))
		unsettle(ordering, stripe);
	if (op_writes(op->kind) && (!list_empty(&stripe->held) || !list_empty(&stripe->unsorted)))
		kvi_turn_retry(ordering, stripe);
	slab_give(&ordering->ops, op);
}
