/* SPDX-License-Identifier: Apache-2.0 */
/*
 * When a stripe's task may run, and what its end sets free.
 *
 * A task is held until nothing stands in its way: the key's first value, a staleness bound, its
 * ticket, a fence, or a restore. On a sync stripe it then queues, since a writer runs alone there.
 *
 * A worker sends a key's next op only when the last is answered, unless the key is async and that
 * one was inline or on a table. Then its later tasks are held behind one that is.
 */
#include "link/barrier.h"
#include "server/lane.h"

static struct request *first_request(const struct task *task)
{
	return list_first(&task->requests, struct request, seat.node);
}

static bool is_paced(const struct stripe *stripe, const struct task *task)
{
	const struct peer *peer = first_request(task)->peer;

	return stripe->pushes && op_is_push(task->kind) && !peer->observer && !peer->lost;
}

unsigned kvi_stripe_slowest_member(const struct lane *lane, const struct stripe *stripe,
				   unsigned member)
{
	for (unsigned rank = 0; rank < lane->membership.workers; rank++)
		if (stripe->pushes[rank] < stripe->pushes[member])
			member = rank;
	return member;
}

void kvi_stripe_level_with_slowest(const struct lane *lane, struct stripe *stripe, unsigned rank)
{
	uint64_t slowest = stripe->pushes[kvi_stripe_slowest_member(lane, stripe, rank)];

	stripe->pushes[rank] = slowest == NOT_PACED ? 0 : slowest;
}

/*
 * The first stripe gave a push its ticket only within the bound. The others apply the bound too, so
 * that the slowest's pushes have arrived there, but not while an exclusive write waits: the slowest
 * may be behind that.
 */
static bool runs_ahead(const struct lane *lane, struct stripe *stripe, const struct task *task)
{
	if (!is_paced(stripe, task))
		return false;

	unsigned rank = first_request(task)->peer->rank;

	if (stripe->pushes[rank] == NOT_PACED)
		kvi_stripe_level_with_slowest(lane, stripe, rank);
	if (task->has_ticket && stripe->exclusive_held)
		return false;

	uint64_t slowest = stripe->pushes[kvi_stripe_slowest_member(lane, stripe, rank)];

	return stripe->pushes[rank] - slowest >= stripe->tensor.spec.staleness;
}

/* A request for a ticket doesn't count: it is that of a later op, though it came first. */
static bool follows_a_held_task(const struct stripe *stripe, const struct task *task)
{
	if (stripe->tensor.spec.mode == KVL_MODE_SYNC || task->purpose != PURPOSE_OP)
		return false;
	for (const struct list *at = stripe->held.prev; at != &stripe->held; at = at->prev) {
		const struct task *held = container_of(at, struct task, node);

		if (held->purpose == PURPOSE_OP &&
		    first_request(held)->peer == first_request(task)->peer)
			return true;
	}
	return false;
}

static struct ticket issue_ticket(struct stripe *stripe, const struct task *task)
{
	return sequencer_issue(&stripe->sequencer, task->kind,
			       stripe->tensor.updater.kind == KVL_UPDATE_ASSIGN);
}

/*
 * A write that raised fences brings the furthest round that any of them found. If the members have
 * numbered their rounds from 0 again since, all of those are over.
 */
static bool awaits_rounds(const struct lane *lane, struct stripe *stripe, const struct task *task)
{
	struct sequencer *sequencer = &stripe->sequencer;
	const struct request_record *record = &first_request(task)->record;

	if (!(record->flags & REQUEST_FENCED) || !sequencer_is_current(sequencer, task->ticket))
		return false;
	if (sequencer->fence != FENCE_PLACED)
		stripe->retry_held = true;
	sequencer->fence = FENCE_PLACED;
	sequencer->fence_round = record->admissions == lane->admissions ? record->round : 0;
	return lane->membership.count && serial_before(sequencer->rounds, sequencer->fence_round);
}

/*
 * If a push's turn comes and there is still no value, the worker that was setting it was lost. The
 * push gives up its turn, or the set that completes the value would wait for it.
 */
static enum hold await_first_value(struct stripe *stripe, struct task *task)
{
	if (task->has_ticket && sequencer_forfeit(&stripe->sequencer, task->kind, &task->ticket))
		stripe->retry_held = true;
	return HOLD_FIRST_VALUE;
}

static enum hold find_hold(struct lane *lane, struct stripe *stripe, struct task *task)
{
	const struct spec *spec = &stripe->tensor.spec;

	if (lane->loading)
		return HOLD_RESTORE;
	if (!stripe->initialised && spec_awaits_value(spec, task->kind))
		return await_first_value(stripe, task);
	if (task->purpose == PURPOSE_VALUE)
		return HOLD_NONE;
	if (follows_a_held_task(stripe, task))
		return HOLD_OWN_OP;
	if (runs_ahead(lane, stripe, task))
		return HOLD_STALENESS;
	if (spec_is_round(spec, task->kind))
		return sequencer_stops_round(&stripe->sequencer, first_request(task)->record.round)
			       ? HOLD_WRITER
			       : HOLD_NONE;
	if (!op_writes(task->kind) || task->purpose == PURPOSE_TICKET)
		return HOLD_NONE;
	if (!task->has_ticket) /* this stripe is all that needs to know the order */
		task->ticket = issue_ticket(stripe, task);
	task->has_ticket = true;
	return sequencer_admits(&stripe->sequencer, task->ticket) &&
			       !awaits_rounds(lane, stripe, task)
		       ? HOLD_NONE
		       : HOLD_WRITER;
}

static void start_in_turn(struct lane *lane, struct stripe *stripe, struct task *task)
{
	if (task->reduction.inputs) {
		stripe->writing = true;
		stripe->stamp = task->stamp;
		stripe->cut_short =
			task->has_ticket && !sequencer_is_current(&stripe->sequencer, task->ticket);
		if (!list_empty(&stripe->observers))
			kvi_readers_detach(lane, stripe);
		if (stripe->tensor.version)
			*stripe->tensor.version += 1;
		dma_store_barrier();
	} else if (task->observes) {
		list_append(&stripe->observers, &task->node);
	} else {
		stripe->readers++;
	}
	task->stamp = stripe->stamp;
	kvi_task_start(lane, task);
}

static void advance_queue(struct lane *lane, struct stripe *stripe)
{
	if (stripe->advancing) /* a task that we started has finished at once */
		return;
	stripe->advancing = true;
	while (!list_empty(&stripe->queue) && !stripe->writing) {
		struct task *task = list_first(&stripe->queue, struct task, node);

		if (task->reduction.inputs && stripe->readers)
			break;
		list_remove(&task->node);
		start_in_turn(lane, stripe, task);
	}
	stripe->advancing = false;
}

/* A write's stamp is the same on every stripe, and unlike that of any recent write, or of none. */
static void queue_task(struct lane *lane, struct stripe *stripe, struct task *task)
{
	uint32_t number = task->has_ticket ? task->ticket.after : first_request(task)->record.round;
	uint64_t series = task->has_ticket ? ~task->ticket.epoch : lane->admissions + 1;

	task->stamp = (uint32_t)mix_bits(series << 32 | number);
	list_append(&stripe->queue, &task->node);
	if (task->reduction.inputs && !list_empty(&lane->lingering))
		kvi_readers_wake(lane, stripe, number, &stripe->queue);
	advance_queue(lane, stripe);
}

static void answer_question(struct lane *lane, struct stripe *stripe, struct task *task)
{
	struct request *request =
		container_of(list_shift(&task->requests), struct request, seat.node);

	if (task->purpose == PURPOSE_TICKET) {
		reply_put_ticket(&request->reply, issue_ticket(stripe, task));
	} else if (task->purpose == PURPOSE_FENCE) {
		if (sequencer_is_current(&stripe->sequencer, task->ticket))
			stripe->sequencer.fence = FENCE_RAISED;
		request->reply.position = stripe->sequencer.rounds;
		request->reply.admissions = lane->admissions;
	}
	slab_give(&lane->tasks, task);
	kvi_peer_reply(request, 0, NULL);
}

static bool gives_a_value(const struct task *task)
{
	return task->reduction.inputs && (task->kind < OP_SET_UPDATER ||
					  first_request(task)->record.flags & KVL_OP_MASTER_COPY);
}

static void begin(struct lane *lane, struct stripe *stripe, struct task *task)
{
	struct sequencer *sequencer = &stripe->sequencer;
	struct tensor *tensor = &stripe->tensor;

	if (task->has_ticket) {
		sequencer_begin(sequencer, task->ticket);
		if (first_request(task)->record.flags & REQUEST_FENCED &&
		    sequencer_is_current(sequencer, task->ticket)) {
			sequencer->fence = FENCE_DOWN;
			stripe->retry_held = true;
		}
	} else if (spec_is_round(&tensor->spec, task->kind)) {
		sequencer->rounds = first_request(task)->record.round + 1;
		stripe->retry_held |= sequencer->fence != FENCE_DOWN;
	}
	if (task->kind == KVL_OP_SET_ONCE && tensor->written)
		task->part.bytes = task->reduction.inputs = 0;
	if (gives_a_value(task)) {
		stripe->first_write = tensor->written ? NULL : task;
		tensor->written = true;
	}
	if (task->takes_turns)
		queue_task(lane, stripe, task);
	else
		kvi_task_start(lane, task);
}

static bool is_exclusive(const struct task *task)
{
	return task->has_ticket && task->ticket.exclusive;
}

static void dispatch(struct lane *lane, struct stripe *stripe, struct task *task)
{
	bool was_counted = task->hold && is_exclusive(task);

	task->hold = find_hold(lane, stripe, task);
	if (is_exclusive(task) && was_counted != (task->hold != HOLD_NONE)) {
		stripe->exclusive_held += was_counted ? -1 : 1;
		stripe->retry_held |= !was_counted && stripe->pushes;
	}
	if (task->hold)
		list_append(&stripe->held, &task->node);
	else if (task->purpose != PURPOSE_OP)
		answer_question(lane, stripe, task);
	else if (task->period)
		kvi_reader_linger(lane, task);
	else
		begin(lane, stripe, task);
}

static void find_oldest_stale(struct stripe *stripe)
{
	sequencer_forget_waiting(&stripe->sequencer);
	list_for_each(struct task, task, &stripe->held, node)
		if (task->has_ticket && task->hold != HOLD_FIRST_VALUE)
			sequencer_note_waiting(&stripe->sequencer, task->ticket);
}

/* A loop, and not recursion, since each task that it starts may finish and free the next. */
static void settle(struct lane *lane, struct stripe *stripe)
{
	if (stripe->settling)
		return;
	stripe->settling = true;
	while (stripe->retry_held && !list_empty(&stripe->held)) {
		struct list held;

		stripe->retry_held = false;
		find_oldest_stale(stripe);
		list_move_all(&held, &stripe->held);
		list_drain(struct task, task, &held, node)
			dispatch(lane, stripe, task);
	}
	sequencer_forget_waiting(&stripe->sequencer);
	stripe->retry_held = stripe->settling = false;
	lane_note_waiting(lane, stripe);
}

void kvi_turn_request(struct lane *lane, struct stripe *stripe, struct task *task)
{
	dispatch(lane, stripe, task);
	settle(lane, stripe);
}

void kvi_turn_retry(struct lane *lane, struct stripe *stripe)
{
	stripe->retry_held = true;
	settle(lane, stripe);
}

void kvi_turn_withdraw(struct lane *lane, struct stripe *stripe, struct task *task)
{
	stripe->exclusive_held -= is_exclusive(task);
	list_remove(&task->node);
	slab_give(&lane->tasks, task);
}

uint64_t kvi_turn_expire_lingering(struct lane *lane)
{
	struct list woken;

	list_init(&woken);

	uint64_t next = kvi_readers_expire(lane, &woken);

	list_drain(struct task, task, &woken, node)
		kvi_turn_request(lane, task->stripe, task);
	return next;
}

/* Sets this thread's error, unless it returns 0. */
static int failure_of(const struct task *task, const struct request *request)
{
	const struct tensor *tensor = &task->stripe->tensor;

	if (task->cut_short && task->kind == KVL_OP_BROADCAST)
		return kvi_fail(
			-ENOTCONN,
			"key \"%s\": the broadcast's root, worker %d, was lost in the middle of it",
			tensor->spec.name, request->record.root);
	if (task->torn)
		return kvi_fail(
			-ENOMEM,
			"key \"%s\": a round overtook this pull, and a server has no room for a "
			"copy of the value; pull less at a time. %s",
			tensor->spec.name, kvi_budget_text(tensor->home.budget).text);
	return task->refusal;
}

static void reply(const struct task *task, struct request *request, uint32_t contributors)
{
	const struct tensor *tensor = &task->stripe->tensor;
	struct link *link = request->peer->link;
	struct handle handle;
	int status = failure_of(task, request);

	request->reply.contributors = contributors;
	request->reply.position = task->stamp;
	request->reply.flags = task->stripe->cut_short ? REPLY_CUT_SHORT : 0;
	if (status) {
		kvi_peer_reply(request, status, kvl_error());
		return;
	}
	if (is_parcel(&request->record)) {
		kvi_parcel_answer(request->peer->lane, request);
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

void kvi_turn_task_done(struct lane *lane, struct task *task)
{
	struct stripe *stripe = task->stripe;
	bool whole = !task->cut_short;
	uint32_t contributors = task->reduction.inputs;

	for_each_request(request, task)
		contributors -= contributors && request->peer->lost && request->has_source;
	if (stripe->first_write == task) {
		stripe->tensor.written = whole || op_is_push(task->kind);
		stripe->first_write = NULL;
	}
	if (is_paced(stripe, task) && stripe->pushes[first_request(task)->peer->rank] != NOT_PACED)
		stripe->pushes[first_request(task)->peer->rank]++;
	if (task->has_ticket)
		sequencer_end(&stripe->sequencer, task->kind, task->ticket);
	stripe->initialised |= whole && gives_a_value(task);
	stripe->retry_held |= op_writes(task->kind);
	list_drain(struct request, request, &task->requests, seat.node)
		reply(task, request, contributors);
	if (task->observes)
		kvi_reader_finish(lane, task);
	else if (task->takes_turns && task->reduction.inputs)
		stripe->writing = false;
	else if (task->takes_turns)
		stripe->readers--;
	slab_give(&lane->tasks, task);
	advance_queue(lane, stripe);
	if (!list_empty(&stripe->held))
		settle(lane, stripe);
}
