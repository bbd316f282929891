#include "server/pipeline.h"

#include "server/intake.h"

#define TURN_BYTES_PER_MEMBER (512 * KiB)
#define MIN_TURN_BYTES (1 * MiB)
#define MAX_TURN_BYTES (8 * MiB)

int kvi_pipeline_open(struct pipeline *pipeline, struct control_client *control,
		      struct messenger *messenger, struct poll_group *group,
		      const struct store_context *stores, unsigned lane)
{
	struct peers *peers = &pipeline->peers;

	kvi_engine_init(&pipeline->engine, group, stores->kernels);
	/* A store has no rounds, and the client whose link has failed is about to be dropped. */
	pipeline->engine.space.loses_unmappable = control->options->store;
	kvi_tasks_init(&pipeline->tasks);
	list_init(&pipeline->slices.stripes);

	int objects = kvi_lane_objects_open(&pipeline->objects, control, &pipeline->engine,
					    stores->budget, lane);
	int status = kvi_ordering_open(&pipeline->ordering, control->assign.max_workers,
				       control->options->stall_warning);

	if (!status)
		status = objects;
	if (!status)
		status = kvi_peers_open(peers, control, messenger);
	for (unsigned rank = 0; rank < peers->count; rank++)
		if (peers->items[rank].state == PEER_EXPECTED && !peers->items[rank].observer)
			kvi_ordering_add_member(&pipeline->ordering, rank);
	return status;
}

void kvi_pipeline_close(struct pipeline *pipeline)
{
	kvi_lane_objects_close(&pipeline->objects);
	kvi_peers_close(&pipeline->peers);
	kvi_tasks_destroy(&pipeline->tasks);
	kvi_ordering_close(&pipeline->ordering);
	kvi_engine_close(&pipeline->engine);
}

/* With this thread's error. */
static COLD void fail_job(struct pipeline *pipeline, int status)
{
	pipeline->failed = true;
	kvi_control_abort(pipeline->peers.control, status, kvl_error());
}

static COLD void run_out_of_memory(struct pipeline *pipeline)
{
	fail_job(pipeline, kvi_fail(-ENOMEM, "ran out of memory for requests"));
}

static COLD void blame(struct link *link)
{
	kvi_link_fail(link, -EPROTO, "it broke the protocol: %s", kvl_error());
}

/* Frees what was reserved for a buffered request. */
static void settle(struct request *request, bool was_applied)
{
	struct store *store = request->stripe->store;

	store->ops->settle(store, &request->body, was_applied);
	if (request->peer->state == PEER_LOST) /* it may have been a reservation */
		store->ops->forget(store, request->rank);
	request->reply.number = request->body.number;
	request->settled = true;
}

static void reply(struct request *request)
{
	if (request->stripe && request->body.buffered && !request->settled)
		settle(request, false);
	if (request->stripe)
		request->stripe->requests--;
	kvi_peer_reply(request);
}

/* A staging task has a buffer at the far end, so it never ends within kvi_engine_start. */
static void stage(struct pipeline *pipeline, struct request *request, enum request_state state)
{
	request->state = state;

	struct lane_task *task = kvi_task_of_staging(&pipeline->tasks, request);

	if (task)
		kvi_engine_start(&pipeline->engine, &task->task);
	else
		run_out_of_memory(pipeline);
}

/* A buffered result that isn't inline goes ahead of the reply. */
static void answer_buffered(struct pipeline *pipeline, struct request *request)
{
	if (request->record.dst_access > ACCESS_INLINE && request->body.sizes.dst)
		stage(pipeline, request, REQUEST_STAGING_OUT);
	else
		reply(request);
}

/* Only on its turn can an op be sure that no write is under way. */
static void offer_value(const struct store *store, struct request *request)
{
	struct link *link = request->peer->endpoint.link;
	struct remote_buffer remote;

	if (request->observer || !link ||
	    !kvi_link_expose(link, store->region, store->value, false, &remote))
		return;
	request->reply.version = *store->version;
	request->reply.value_address = remote.address;
	request->reply.value_key = remote.rkey;
}

/* A status other than 0 comes with this thread's error. `result` is NULL for a buffered op. */
static void end_op(struct pipeline *pipeline, struct op *op, char *result, int status, bool whole)
{
	const struct stripe *stripe = op->stripe;
	uint32_t contributors = op->inputs;

	for_each_request(request, &op->requests) {
		contributors -=
			request->peer->endpoint.lost && request->body.contributes && contributors;
		if (status)
			request_fail(request, status);
	}
	for_each_request(request, &op->requests) {
		request->reply.contributors = contributors;
		request->reply.position = op->stamp;
		request->reply.flags = stripe->cut_short ? REPLY_CUT_SHORT : 0;
		if (!status && request->body.buffered) {
			settle(request, true);
			answer_buffered(pipeline, request);
			continue;
		}
		request->body.result = result;
		if (!status && stripe->is_sync)
			offer_value(stripe->store, request);
		reply(request);
	}
	kvi_turn_end(&pipeline->ordering, op, whole);
}

static int failure_of(const struct lane_task *task)
{
	const struct store *store = task->op->stripe->store;

	/* A broadcast has no input if its root was lost while it was held. */
	if (task->op->kind == KVL_OP_BROADCAST && (task->task.cut_short || !task->op->inputs))
		return kvi_fail(
			-ENOTCONN,
			"key \"%s\": the broadcast's root, worker %d, was lost in the middle of it",
			store->spec.name, first_request(&task->op->requests)->record.root);
	if (task->torn)
		return kvi_fail(
			-ENOMEM,
			"key \"%s\": a round overtook this pull, and a server has no room for a "
			"copy of the value; pull less at a time. %s",
			store->spec.name, kvi_budget_text(store->context->budget).text);
	return 0;
}

static void end_task_of_op(struct pipeline *pipeline, struct lane_task *task)
{
	struct op *op = task->op;
	char *result = task->task.sink.memory;
	bool whole = !task->task.cut_short;
	int status = failure_of(task);

	kvi_task_end(&pipeline->tasks, task);
	end_op(pipeline, op, result, status, whole);
}

static COLD void name_the_shortage(const struct pipeline *pipeline, const struct store *store)
{
	kvi_error_set("key \"%s\": server %d has no room for it, and nothing was changed: %s",
		      store->spec.name, pipeline->peers.control->assign.server, kvl_error());
}

static void end_buffered(struct pipeline *pipeline, struct op *op, int status)
{
	const struct store *store = op->stripe->store;

	if (status == -ENOMEM && op_writes(op->kind))
		fail_job(pipeline, kvi_fail(status, "ran out of memory for key \"%s\": %s",
					    store->spec.name, kvl_error()));
	else if (status == -EPROTO)
		fail_job(pipeline, status);
	if (pipeline->failed)
		return;
	if (status == -ENOMEM)
		name_the_shortage(pipeline, store);
	end_op(pipeline, op, NULL, status, true);
}

static void apply_buffered(struct pipeline *pipeline, struct op *op)
{
	int status;

	if (kvi_slices_start(&pipeline->slices, op, &status))
		end_buffered(pipeline, op, status);
}

static void run_slice(struct pipeline *pipeline)
{
	int status;
	struct op *op = kvi_slices_run(&pipeline->slices, &status);

	if (!op)
		return;
	end_buffered(pipeline, op, status);
	kvi_pipeline_advance(pipeline);
}

static void begin_write(struct pipeline *pipeline, struct stripe *stripe)
{
	if (!list_empty(&stripe->observers))
		kvi_tasks_detach_observers(&pipeline->tasks, stripe);
	store_begin_write(stripe->store);
}

static void start_op(struct pipeline *pipeline, struct op *op)
{
	struct lane_task *task;

	if (op->inputs && op->stripe->is_sync)
		begin_write(pipeline, op->stripe);
	if (op->is_void)
		end_op(pipeline, op, NULL, 0, true);
	else if (first_request(&op->requests)->body.buffered)
		apply_buffered(pipeline, op);
	else if (!(task = kvi_task_of_op(&pipeline->tasks, &pipeline->ordering, op)))
		run_out_of_memory(pipeline);
	else if (kvi_engine_start(&pipeline->engine, &task->task))
		end_task_of_op(pipeline, task);
}

void kvi_pipeline_advance(struct pipeline *pipeline)
{
	struct ordering *ordering = &pipeline->ordering;

	while (!list_empty(&ordering->unsettled) || !list_empty(&ordering->answered)) {
		struct op *op = kvi_turn_next(ordering);

		list_drain(struct request, request, &ordering->answered, node)
			reply(request);
		if (op && !pipeline->failed)
			start_op(pipeline, op);
	}
}

static void admit(struct pipeline *pipeline, struct request *request)
{
	uint64_t since = kvi_ordering_admit(&pipeline->ordering, request);

	if (since)
		peer_count_lateness(request->peer, since, ordering_time(&pipeline->ordering));
	kvi_pipeline_advance(pipeline);
}

/* A worker's buffered requests stage in side by side, and take effect in the order sent. */
static void admit_staged(struct pipeline *pipeline, struct peer *peer)
{
	while (!list_empty(&peer->staged) &&
	       first_request(&peer->staged)->state == REQUEST_AWAITS_EARLIER) {
		struct request *request =
			container_of(list_shift(&peer->staged), struct request, node);

		if (peer->state == PEER_LOST) { /* it may not be whole */
			reply(request);
		} else if (request->stripe ? kvi_intake_check_input(request)
					   : kvi_peer_apply_segment(request)) {
			request_fail(request, -EPROTO);
			blame(peer->endpoint.link);
			reply(request);
		} else if (request->stripe) {
			admit(pipeline, request);
		} else {
			answer_buffered(pipeline, request);
		}
	}
}

static void stage_in(struct pipeline *pipeline, struct request *request)
{
	const struct store_request *body = &request->body;

	if (!pipeline->peers.started)
		request->state = REQUEST_AWAITS_START;
	else if (request->record.src_access > ACCESS_INLINE && body->input && body->sizes.src)
		stage(pipeline, request, REQUEST_STAGING_IN);
	else
		request->state = REQUEST_AWAITS_EARLIER;
}

/* A worker may hear of the job's start, and send a message, before this lane has. */
void kvi_pipeline_start(struct pipeline *pipeline)
{
	struct peers *peers = &pipeline->peers;

	kvi_peers_start(peers);
	for (struct peer *peer = peers->items; peer < peers->items + peers->count; peer++) {
		for_each_request(request, &peer->staged)
			stage_in(pipeline, request);
		admit_staged(pipeline, peer);
	}
	kvi_lane_objects_start(&pipeline->objects);
}

static void end_staging(struct pipeline *pipeline, struct lane_task *task)
{
	struct request *request =
		container_of(task->task.participants, struct request, participant);

	kvi_task_end(&pipeline->tasks, task);
	if (request->state == REQUEST_STAGING_OUT) {
		reply(request);
	} else {
		request->state = REQUEST_AWAITS_EARLIER;
		admit_staged(pipeline, request->peer);
	}
}

/*
 * An inline input is folded from the link's own buffer if the request can be answered at once, as
 * when it completes a round of inline ones. Otherwise it is copied.
 */
static void admit_with_borrowed_input(struct pipeline *pipeline, struct request *request,
				      const struct record *record)
{
	request->body.input = (char *)record->payload;
	admit(pipeline, request);
	/* It may have been freed, but its slab keeps the memory, and nothing has reused that. */
	if (request->state < REQUEST_AWAITS_CREDIT)
		request->participant.src.memory = request->body.input =
			memcpy(request->payload, record->payload, record->payload_bytes);
}

static void take_request(struct pipeline *pipeline, struct request *request,
			 const struct record *record)
{
	if (request->stripe)
		request->stripe->requests++;
	if (request->body.buffered) {
		if (record->payload_bytes)
			memcpy(request->body.input, record->payload, record->payload_bytes);
		list_append(&request->peer->staged, &request->node);
		stage_in(pipeline, request);
		admit_staged(pipeline, request->peer);
	} else if (record->payload_bytes) {
		admit_with_borrowed_input(pipeline, request, record);
	} else {
		admit(pipeline, request);
	}
}

/* No other stripe has to agree to that. */
static COLD void refuse_read(struct pipeline *pipeline, struct request *request)
{
	kvi_error_set("the request needs %s; send it in parts",
		      kvi_bytes_text(request->body.sizes.held).text);
	name_the_shortage(pipeline, request->stripe->store);
	request_fail(request, -ENOMEM);
	request->stripe->requests++;
	reply(request);
}

static void take_mark(struct pipeline *pipeline, struct peer *peer, const struct mark_record *mark)
{
	if (kvi_peer_take_mark(peer, mark)) {
		kvi_engine_note_input(&pipeline->engine);
		return;
	}
	kvi_error_set("it marked %" PRIu64 " bytes of a source, too few or too many", mark->bytes);
	blame(peer->endpoint.link);
}

static void take_object_request(struct pipeline *pipeline, struct peer *peer,
				const struct record *record)
{
	int status = kvi_lane_objects_receive(&pipeline->objects, peer, record);

	if (status == -EPROTO)
		blame(peer->endpoint.link);
	else if (status)
		run_out_of_memory(pipeline);
}

static void receive_record(struct link *link, const void *data, size_t bytes)
{
	struct peer *peer = link->owner;
	struct pipeline *pipeline = container_of(peer->peers, struct pipeline, peers);
	struct record record;

	if (pipeline->failed)
		return;
	if (kvi_record_decode(data, bytes, &record)) {
		blame(link);
		return;
	}
	if (peer->state == PEER_EXPECTED)
		peer->state = PEER_PRESENT;
	if (record.type == RECORD_MARK) {
		take_mark(pipeline, peer, &record.mark);
		return;
	}
	if (record.type == RECORD_OBJECT_REQUEST) {
		take_object_request(pipeline, peer, &record);
		return;
	}

	struct request *request = slab_take(&pipeline->peers.requests);

	if (request && kvi_intake_check(&pipeline->ordering, peer, &record, request)) {
		slab_give(&pipeline->peers.requests, request);
		blame(link);
	} else if (request && kvi_peer_take(request)) {
		take_request(pipeline, request, &record);
	} else if (request && request->stripe && !op_writes(request->record.kind) &&
		   !op_withdraws(request->record.kind)) {
		refuse_read(pipeline, request);
	} else {
		run_out_of_memory(pipeline);
	}
}

static void send_replies(struct link *link)
{
	const struct peer *peer = link->owner;

	kvi_peer_link_writable(link);
	kvi_object_peer_send_replies(
		&container_of(peer->peers, struct pipeline, peers)->objects.peers, peer->rank);
}

const struct link_handler kvi_pipeline_link_handler = {
	.record = receive_record,
	.writable = send_replies,
	.failed = kvi_peer_link_failed,
};

/*
 * A bad handle fails its link, which ends most jobs. An elastic one would only drop that worker,
 * and the chunk would stay stuck.
 */
static void check_stuck(struct pipeline *pipeline)
{
	const struct workspace *space = &pipeline->engine.space;

	if (space->exhausted || pipeline->ordering.exhausted)
		run_out_of_memory(pipeline);
	else if (space->unmappable && pipeline->peers.control->assign.elastic)
		fail_job(pipeline,
			 kvi_fail(-EPROTO,
				  "can't go on, as worker %u named memory that it hasn't shared",
				  container_of(space->unmappable, struct peer, endpoint)->rank));
}

/*
 * The budget grows with the members. A turn's replies may wake them all, so with turns of one size
 * the wake-ups would grow as the square of their number.
 */
bool kvi_pipeline_run(struct pipeline *pipeline)
{
	bool worked = pipeline_has_work(pipeline);
	int64_t budget =
		(int64_t)clamp_u64(TURN_BYTES_PER_MEMBER * pipeline->ordering.membership.count,
				   MIN_TURN_BYTES, MAX_TURN_BYTES);

	for (struct task *done; worked && (done = kvi_engine_run(&pipeline->engine, &budget));) {
		struct lane_task *task = container_of(done, struct lane_task, task);

		if (task->moves_object) {
			kvi_lane_objects_end_task(&pipeline->objects, task);
		} else if (task->answered) {
			kvi_task_acknowledged(&pipeline->tasks, &pipeline->ordering, task);
			kvi_pipeline_advance(pipeline);
		} else if (task->op) {
			end_task_of_op(pipeline, task);
			kvi_pipeline_advance(pipeline);
		} else {
			end_staging(pipeline, task);
		}
	}
	if (!pipeline->failed && slices_have_work(&pipeline->slices))
		run_slice(pipeline);
	if (!pipeline->failed)
		check_stuck(pipeline);
	return worked;
}

bool kvi_pipeline_awaits_acks(const struct pipeline *pipeline, uint32_t key)
{
	const struct stripe *named = find_stripe(&pipeline->ordering, key);

	if (pipeline->failed) /* it would take no more of them */
		return false;
	if (key != ALL_KEYS)
		return named && (named->lent || !list_empty(&named->applying));
	if (slices_have_work(&pipeline->slices))
		return true;
	slab_for_each(const struct lane_task, task, &pipeline->tasks.slab)
		if (task->lent)
			return true;
	return false;
}

void kvi_pipeline_set_loading(struct pipeline *pipeline, bool loading)
{
	struct ordering *ordering = &pipeline->ordering;

	for_each_stripe(stripe, ordering)
		if (loading)
			kvi_tasks_detach_observers(&pipeline->tasks, stripe);
	kvi_ordering_set_loading(ordering, loading);
	kvi_pipeline_advance(pipeline);
}

static void forget_reservations(struct pipeline *pipeline, unsigned rank)
{
	for_each_stripe(stripe, &pipeline->ordering)
		stripe->store->ops->forget(stripe->store, rank);
}

bool kvi_pipeline_worker_left(struct pipeline *pipeline, unsigned rank)
{
	if (rank >= pipeline->peers.count || !kvi_peer_leave(&pipeline->peers.items[rank]))
		return false;
	if (!pipeline->peers.control->assign.elastic)
		kvi_membership_note_closed(&pipeline->ordering.membership, rank);
	forget_reservations(pipeline, rank);
	kvi_lane_objects_forget(&pipeline->objects, rank);
	kvi_ordering_stop_waiting_for(&pipeline->ordering, rank);
	kvi_pipeline_advance(pipeline);
	return true;
}

/* Its requests that wait are dropped at once. Those in the engine run to their ends without it. */
static void lose_worker(struct pipeline *pipeline, struct peer *peer, bool only_read)
{
	bool may_have_tickets = peer->state != PEER_LEFT && !only_read;

	kvi_engine_cut(&pipeline->engine, &peer->endpoint);
	forget_reservations(pipeline, peer->rank);
	kvi_lane_objects_forget(&pipeline->objects, peer->rank);
	kvi_ordering_evict(&pipeline->ordering, peer->rank, may_have_tickets);
	kvi_peer_lose(peer);
}

bool kvi_pipeline_change_rank(struct pipeline *pipeline, const struct control_rank *order)
{
	struct ordering *ordering = &pipeline->ordering;

	if (order->rank >= pipeline->peers.count)
		return false;

	struct peer *peer = &pipeline->peers.items[order->rank];

	if (order->step == RANK_OPEN ? peer->endpoint.link || peer->requests
				     : peer->state == PEER_LOST)
		return false;
	if (order->step == RANK_OPEN) {
		kvi_peer_expect(&pipeline->peers, order->rank, order->incarnation, order->observer);
	} else if (order->step == RANK_WAIT) {
		kvi_ordering_stop_waiting_for(ordering, order->rank);
	} else if (order->step == RANK_ADMIT) {
		kvi_ordering_restart_rounds(ordering);
		if (!peer->observer)
			kvi_ordering_add_member(ordering, order->rank);
	} else {
		lose_worker(pipeline, peer, order->observer);
	}
	kvi_pipeline_advance(pipeline);
	if (order->step != RANK_CLEAR)
		kvi_peer_confirm_rank(peer);
	return true;
}
