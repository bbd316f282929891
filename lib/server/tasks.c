#include "server/tasks.h"

#include "server/turn.h"

#define LANE_CACHE_BYTES (8 * MiB) /* what one core can expect to keep in the last level */

void kvi_tasks_init(struct tasks *tasks)
{
	*tasks = (struct tasks){0};
	kvi_slab_init(&tasks->slab, sizeof(struct lane_task));
}

void kvi_tasks_destroy(struct tasks *tasks)
{
	slab_for_each(struct lane_task, task, &tasks->slab)
		kvi_buffer_cache_give(&tasks->copies, task->copy, task->copy_bytes);
	kvi_slab_destroy(&tasks->slab);
	kvi_buffer_cache_destroy(&tasks->copies);
}

static struct lane_task *new_task(struct tasks *tasks, struct op *op)
{
	struct lane_task *task = slab_take(&tasks->slab);

	if (task) {
		task->op = op;
		task->lent = NULL;
		task->copy = NULL;
		task->answered = task->torn = task->moves_object = false;
	}
	return task;
}

static struct participant *participant_of(struct request *request)
{
	const struct request_record *record = &request->record;
	struct participant *participant = &request->participant;

	participant->next = NULL;
	participant->endpoint = &request->peer->endpoint;
	participant->id = record->id;
	participant->dst.reach = peer_reach(request->peer, record->dst_access);
	participant->dst.remote = (struct remote_buffer){record->dst_address, record->dst_key};
	if (record->src_access == ACCESS_INLINE) {
		participant->src.reach = REACH_LOCAL;
		participant->src.memory = request->body.input;
	} else {
		participant->src.reach = peer_reach(request->peer, record->src_access);
		participant->src.remote =
			(struct remote_buffer){record->src_address, record->src_key};
	}
	return participant;
}

static void mark_results(const struct task *task, uint64_t bytes)
{
	for_each_participant(at, task) {
		const struct request *request = container_of(at, struct request, participant);

		if (request->record.flags & REQUEST_WANTS_MARKS)
			kvi_peer_mark_result(request, bytes);
	}
}

struct lane_task *kvi_task_of_op(struct tasks *tasks, const struct ordering *ordering,
				 struct op *op)
{
	struct lane_task *own = new_task(tasks, op);

	if (!own)
		return NULL;

	struct task *task = &own->task;
	struct participant **last = &task->participants;
	const struct store_request *first = &first_request(&op->requests)->body;
	struct store *store = op->stripe->store;
	uint64_t copies = 1 + 2 * (uint64_t)ordering->membership.count;

	store->ops->bind(store, first, op->inputs, &task->sink);
	task->bytes = first->part.bytes;
	task->priority = INT32_MIN;
	task->sink_changes = !op->stripe->is_sync || op->observes;
	task->sink_read_next = task->lands_in_sink = false;
	task->delivered = NULL;
	task->cold = ordering->value_bytes * copies > LANE_CACHE_BYTES;
	for_each_request(request, &op->requests) {
		request->state = REQUEST_RUNNING;
		*last = participant_of(request);
		last = &request->participant.next;
		if (request->record.flags & REQUEST_WANTS_MARKS)
			task->delivered = mark_results;
		if (request->record.priority > task->priority)
			task->priority = request->record.priority;
	}
	if (op->observes)
		list_append(&op->stripe->observers, &own->observer_node);
	return own;
}

struct lane_task *kvi_task_of_staging(struct tasks *tasks, struct request *request)
{
	const struct store_request *body = &request->body;
	struct lane_task *own = new_task(tasks, NULL);
	bool in = request->state == REQUEST_STAGING_IN;

	if (!own)
		return NULL;
	own->task = (struct task){
		.participants = participant_of(request),
		.bytes = in ? body->sizes.src : body->sizes.dst,
		.sink = {.memory = in ? body->input : body->result, .dtype = KVL_U8},
		.priority = request->record.priority,
		.sink_read_next = true,
		.delivered = in ? NULL : mark_results,
	};
	(in ? &request->participant.dst : &request->participant.src)->reach = REACH_NONE;
	return own;
}

void kvi_task_end(struct tasks *tasks, struct lane_task *task)
{
	if (task->op && task->op->observes) {
		list_remove(&task->observer_node);
		if (task->copy) {
			kvi_buffer_cache_give(&tasks->copies, task->copy, task->copy_bytes);
			kvi_budget_give(task->op->stripe->store->context->budget, task->copy_bytes);
			task->copy = NULL;
		}
	}
	if (!task->task.unacknowledged) {
		slab_give(&tasks->slab, task);
		return;
	}
	task->answered = true;
	/* A device reads only registered memory: a slot, or else a sync value. */
	if (task->op && !task->task.from_copy) {
		task->lent = task->op->stripe;
		kvi_turn_lend(task->lent);
	}
}

void kvi_task_acknowledged(struct tasks *tasks, struct ordering *ordering, struct lane_task *task)
{
	if (task->lent)
		kvi_turn_take_back(ordering, task->lent);
	slab_give(&tasks->slab, task);
}

void kvi_tasks_detach_observers(struct tasks *tasks, struct stripe *stripe)
{
	struct budget *budget = stripe->store->context->budget;

	list_drain(struct lane_task, task, &stripe->observers, observer_node) {
		task->copy_bytes = task->task.bytes - task->task.started;
		if (!task->copy_bytes)
			continue;
		task->torn = kvi_budget_take(budget, task->copy_bytes, "a copy");
		if (task->torn)
			continue;
		task->copy = kvi_buffer_cache_take(&tasks->copies, task->copy_bytes);
		task->torn = !task->copy;
		if (task->torn)
			kvi_budget_give(budget, task->copy_bytes);
		else
			task_move_sink(&task->task, task->copy);
	}
}
