/* From a caller's arguments to ops that are known to be good. All of them start, or none. */
#include "base/sized.h"
#include "worker/declare.h"
#include "worker/device.h"
#include "worker/room.h"
#include "worker/wait.h"

enum { LAST_ON_KEY = KVL_OP_SCAN_DELETIONS };

/* The root sends from src if it gave one, and else from dst; the others receive in dst. */
static int settle_broadcast(const struct worker *worker, struct kvl_op *args)
{
	if (args->key->spec.mode != KVL_MODE_SYNC)
		return kvi_fail(-EINVAL, "an async key has no rounds; use a set and pulls");
	if (args->root < 0 || args->root >= (int)worker->control->assign.max_workers)
		return kvi_fail(-EINVAL, "the root is %d, but the workers are 0 to %d", args->root,
				(int)worker->control->assign.max_workers - 1);
	if (args->root != worker->control->assign.worker) {
		args->src = NULL;
	} else if (!args->src || args->src == args->dst) {
		if (args->on_device & KVL_DST_ON_DEVICE)
			args->on_device |= KVL_SRC_ON_DEVICE;
		else if (!args->src)
			args->on_device &= ~(uint64_t)KVL_SRC_ON_DEVICE;
		args->src = args->dst;
		args->dst = NULL;
	}
	return args->src || args->dst ? 0 : kvi_fail(-EINVAL, "the buffer (dst) is NULL");
}

static int settle_buffers(const struct worker *worker, struct kvl_op *args)
{
	bool has_dst = op_has_result(args->kind);

	if (args->kind == KVL_OP_BROADCAST)
		return settle_broadcast(worker, args);
	if (has_dst && !args->dst && args->bytes)
		return kvi_fail(-EINVAL, "dst is NULL");
	if (!has_dst)
		args->dst = NULL;
	if (op_is_pull(args->kind) || args->kind == OP_DELETE_ROWS)
		args->src = NULL;
	else if (!args->src && args->bytes && !spec_is_round(&args->key->spec, args->kind))
		return kvi_fail(-EINVAL, "src is NULL, which only a push to a sync key allows");
	return 0;
}

static int settle_flags(struct kvl_op *args)
{
	if (args->flags & ~(uint64_t)STATE_FLAGS || args->flags & (args->flags - 1) ||
	    (args->kind != KVL_OP_PULL && args->kind != KVL_OP_SET))
		return kvi_fail(-EINVAL,
				"flags is %#" PRIx64
				", but must be 0, or in a pull or a set one of "
				"KVL_OP_MASTER_COPY, KVL_OP_STATE0, KVL_OP_STATE1 and "
				"KVL_OP_ROW_STATE",
				args->flags);
	if (args->flags == KVL_OP_MASTER_COPY && !(args->key->spec.flags & KVL_KEY_MASTER_COPY))
		return kvi_fail(-EINVAL,
				"it has no master copy: declare it with KVL_KEY_MASTER_COPY");
	if (args->flags == KVL_OP_ROW_STATE && !(args->key->spec.flags & KVL_KEY_TABLE))
		return kvi_fail(-EINVAL, "it is no table, so it has no row_state");
	args->kind = args->kind == KVL_OP_PULL ? OP_PULL_STATE : OP_SET_STATE;
	return 0;
}

/* A handler that waited for such an op would keep the thread that has to end the lookup. */
COLD static int check_not_behind_lookup(const struct worker *worker, const struct kvl_key *key)
{
	if (!kvi_messenger_is_own_thread(worker->messenger))
		return 0;
	list_for_each(struct op, earlier, &key->waiting, node)
		if (earlier->needs_lookup)
			return kvi_fail(-EDEADLK,
					"a handler can't issue it behind the first use of a "
					"custom updater; wait for that before messages can come");
	return 0;
}

static int check_op(struct worker *worker, struct op *op, enum op_form form)
{
	struct kvl_op *args = &op->args;

	if (!dispatcher_is_member(&worker->dispatcher) &&
	    spec_is_round(&args->key->spec, args->kind))
		return kvi_fail(-EPERM, "%s",
				worker->dispatcher.is_observer
					? "this worker is an observer, and in no round"
					: "this worker joined late, and is in no round until its "
					  "kvl_barrier has returned");

	int status = args->flags ? settle_flags(args) : 0;

	if (!status && (op_needs_table(args->kind) || args->places) &&
	    !spec_is_table(&args->key->spec))
		return kvi_fail(-EINVAL, "it is no table: declare it with KVL_KEY_TABLE");
	op->flags = (uint32_t)args->flags;
	op->layout = layout_of_op(args);
	if (!status && worker->strands->count)
		status = check_not_behind_lookup(worker, args->key);
	if (!status)
		status = op->layout->check(args, form == FORM_WHOLE);
	if (status || !op_has_extent(args->kind))
		return status;
	status = settle_buffers(worker, args);
	if (status)
		return status;

	uintptr_t src = (uintptr_t)args->src, dst = (uintptr_t)args->dst;

	if (src && dst && src != dst && max_u64(src, dst) - min_u64(src, dst) < args->bytes)
		return kvi_fail(-EINVAL,
				"src and dst overlap in part; they may be equal, or apart");
	if (src)
		status = buffers_hold(&worker->buffers, args->src, op_array_bytes(args),
				      &op->src_buffer);
	if (dst && !status)
		status = buffers_hold(&worker->buffers, args->dst, args->bytes, &op->dst_buffer);
	return status;
}

static int check_key(const struct worker *worker, const struct kvl_op *args)
{
	const struct kvl_key *key = args->key;

	if (!key && args->kind > LAST_ON_KEY)
		return kvi_fail(-EINVAL, "kind is %#x, but must be one of enum kvl_op_kind",
				args->kind);
	if (!key || key->worker != worker)
		return kvi_fail(-EINVAL, "the key is %s", key ? "another node's" : "NULL");
	if (!key->declarations)
		return kvi_fail(-EINVAL, "key \"%s\" was undeclared", key->spec.name);
	return key_check_not_dropped(key);
}

/* The ops of one call. */
struct batch {
	struct waitable *target;
	enum op_form form;
	struct list ops, object_ops, group_ops;
	struct list lookups; /* work items */
	uint32_t checkpoints;
	bool has_staging; /* so the lock may have been released */
};

static int settle_updater(struct worker *worker, struct batch *batch, struct op *op,
			  struct updater *updater)
{
	struct kvl_updater given;
	int status = sized_copy(kvl_updater, &given, op->args.src);

	if (!status)
		status = kvi_updater_make(&given, op->args.key->spec.dtype,
					  op->args.key->spec.flags & KVL_KEY_TABLE, updater);
	if (!status)
		op->state_tag = kvi_room_state_tag(updater);
	op->args.src = updater;
	return status ? status : kvi_key_plan_lookup(worker, op, updater, &batch->lookups);
}

static int settle_scan(struct op *op, const struct kvl_op *given)
{
	uint64_t words = given->bytes / sizeof(uint64_t);

	op->args.offset = given->offset;
	op->args.bytes = words < 2 ? 0 : min_u64(words - 2, MAX_SCAN_ROWS); /* in ids */
	if (op->args.src)
		memcpy(&op->since, op->args.src, sizeof(op->since));
	op->args.src = NULL;
	return 0;
}

static int check_steps(const void *src)
{
	uint64_t steps;

	memcpy(&steps, src, sizeof(steps));
	return steps > INT64_MAX ? kvi_fail(-EINVAL, "steps must be below 2^63") : 0;
}

/* Turns a public kind that moves no values into our own. `updater` is room for its src. */
COLD static int settle_own_kind(struct worker *worker, struct batch *batch, struct op *op,
				struct updater *updater)
{
	static const struct {
		uint32_t kind;
		bool has_src, has_dst;
	} own_kinds[] = {
		{OP_SET_UPDATER, true, false}, {OP_GET_STEPS, false, true},
		{OP_SET_STEPS, true, false},   {OP_SCAN_ROWS, false, true},
		{OP_CLEAR_ROWS, false, false}, {OP_DELETE_ROWS, false, false},
		{OP_COUNT_ROWS, false, true},  {OP_GET_TABLE_STEP, false, true},
		{OP_SCAN_CHANGES, true, true}, {OP_SCAN_DELETIONS, true, true},
	};
	const struct kvl_op given = op->args;
	const __typeof__(own_kinds[0]) own = own_kinds[given.kind - KVL_OP_SET_UPDATER];

	op->args = KVL_OP(.kind = own.kind, .key = given.key, .flags = given.flags,
			  .priority = given.priority, .src = own.has_src ? given.src : NULL,
			  .dst = own.has_dst ? given.dst : NULL);
	if (own.has_src && !given.src)
		return kvi_fail(-EINVAL, "src is NULL");
	if (own.has_dst && !given.dst)
		return kvi_fail(-EINVAL, "dst is NULL");
	if (op_is_scan(own.kind))
		return settle_scan(op, &given);
	if (own.kind == OP_DELETE_ROWS) {
		op->args.ids = given.ids;
		op->args.places = given.places; /* to be refused */
		op->args.offset = given.offset;
		op->args.bytes = given.bytes;
	}
	if (own.kind == OP_SET_STEPS)
		return check_steps(given.src);
	return own.kind == OP_SET_UPDATER ? settle_updater(worker, batch, op, updater) : 0;
}

static int prepare(struct worker *worker, struct batch *batch, const struct kvl_op *given)
{
	struct op_pool *pool = &worker->dispatcher.pool;
	struct updater updater;
	int status = check_key(worker, given);

	if (status)
		return status;

	struct op *op = op_new(pool, given);

	if (!op)
		return kvi_fail_memory("an op");

	struct kvl_op *args = &op->args;

	status = kvi_completion_add(&op->completion, batch->target, args->user);
	if (status) {
		kvi_op_free(pool, op);
		return status;
	}
	list_append(&batch->ops, &op->node);
	op->epoch = batch->checkpoints;
	if (!args->kind && args->src && !args->dst) /* anything else is more likely a slip */
		args->kind = KVL_OP_PUSH;
	if (args->kind < KVL_OP_PUSH || args->kind > LAST_ON_KEY)
		return kvi_fail(-EINVAL,
				"key \"%s\": kind is %#x, but must be one of enum kvl_op_kind",
				args->key->spec.name, args->kind);
	if (args->kind > KVL_OP_SET_ONCE && args->on_device)
		return kvi_fail(-EINVAL, "key \"%s\": " NOT_ON_DEVICE, args->key->spec.name);
	if (args->kind > KVL_OP_SET_ONCE)
		status = settle_own_kind(worker, batch, op, &updater);
	if (!status)
		status = check_op(worker, op, batch->form);
	if (status)
		return kvi_fail(status, "%s of key \"%s\": %s", kvi_op_name(args->kind),
				args->key->spec.name, kvl_error());
	status = args->on_device ? kvi_op_plan_on_device(pool, op) : op->layout->plan(pool, op);
	batch->has_staging |= op->staging.region != NULL;
	return status;
}

static int prepare_on_object(struct worker *worker, struct batch *batch, const struct kvl_op *given)
{
	struct object_op *op;
	int status = kvi_object_op_new(&worker->objects.pool, given, batch->target, &op);

	if (status)
		return status;
	op->epoch = batch->checkpoints;
	list_append(&batch->object_ops, &op->node);
	return kvi_object_op_stage(&worker->objects.pool, op, &batch->has_staging);
}

static int prepare_all(struct worker *worker, struct batch *batch, const struct kvl_op *ops,
		       size_t count)
{
	for (size_t i = 0; i < count; i++) {
		if (op_is_on_node(ops[i].kind)) {
			batch->checkpoints += op_is_checkpoint(ops[i].kind);
			continue;
		}

		int status = worker_check_job(worker);

		if (status)
			return status;
		batch->has_staging |= ops[i].on_device != 0;
		if (op_is_on_group(ops[i].kind))
			status = kvi_collectives_prepare(&worker->collectives, &ops[i],
							 batch->target, &batch->group_ops);
		else if (op_is_on_object(ops[i].kind))
			status = prepare_on_object(worker, batch, &ops[i]);
		else
			status = prepare(worker, batch, &ops[i]);
		if (status)
			return blame_op(status, i, count);
	}
	return 0;
}

/* While staging grew, the ops kept their keys and buffers; but these can't be held off. */
static int check_again(struct worker *worker, const struct kvl_op *ops, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (op_is_on_key(ops[i].kind) && ops[i].key->is_dropped)
			return blame_op(key_check_not_dropped(ops[i].key), i, count);
	if (worker->strands->stopping)
		return kvi_fail(-ECANCELED, "the job has ended");
	return worker_check_job(worker);
}

COLD static void discard(struct worker *worker, struct batch *batch)
{
	list_drain(struct op, op, &batch->ops, node) {
		kvi_completion_cancel(&op->completion);
		kvi_op_free(&worker->dispatcher.pool, op);
	}
	list_drain(struct object_op, op, &batch->object_ops, node)
		kvi_object_op_discard(&worker->objects.pool, op);
	kvi_collectives_discard(&batch->group_ops);
	list_drain(struct work, lookup, &batch->lookups, node)
		free(lookup);
}

static bool is_urgent(const struct kvl_op *ops, size_t count, const struct waitable *target)
{
	for (size_t i = 0; i < count; i++)
		if (ops[i].bytes > HANDOFF_SMALL_BYTES || op_is_on_node(ops[i].kind) ||
		    ops[i].on_device || ops[i].part_count)
			return true;
	return target->is_queue && container_of(target, kvl_queue, waitable)->fd_wanted;
}

/* `items` may be NULL. The job's failure doesn't refuse those, as an undeclaration still works. */
static int start_ops(struct worker *worker, const struct kvl_op *ops, size_t count,
		     enum op_form form, struct list *items, struct waitable *target)
{
	struct batch batch = {.target = target, .form = form};

	list_init(&batch.ops);
	list_init(&batch.object_ops);
	list_init(&batch.group_ops);
	list_init(&batch.lookups);

	int status = count ? prepare_all(worker, &batch, ops, count) : worker_check_job(worker);

	if (!status && batch.has_staging)
		status = check_again(worker, ops, count);
	if (status) {
		discard(worker, &batch);
		return status;
	}
	worker->progress.handoff.is_urgent |= is_urgent(ops, count, target);
	if (!list_empty(&batch.group_ops)) {
		stuck_note_progress(&worker->stuck);
		kvi_collectives_start(&worker->collectives, &batch.group_ops, clock_now());
	}
	if (!list_empty(&batch.object_ops))
		kvi_objects_add(&worker->objects, &batch.object_ops,
				worker->dispatcher.checkpoints_issued, clock_now());
	if (!list_empty(&batch.ops) || (items && count))
		kvi_dispatcher_add(&worker->dispatcher, &batch.ops, batch.checkpoints, clock_now());
	if (items)
		kvi_strands_post(worker->strands, items);
	if (!list_empty(&batch.lookups))
		kvi_strands_post(worker->strands, &batch.lookups);
	return 0;
}

int kvi_worker_issue(struct worker *worker, const struct kvl_op *ops, size_t count,
		     struct list *items, struct waitable *target)
{
	int status = start_ops(worker, ops, count, FORM_GENERAL, items, target);

	kvi_progress_send(&worker->progress, 0);
	kvi_progress_hand_over(&worker->progress);
	return status;
}

static int start_and_send(struct worker *worker, const struct kvl_op *ops, size_t count,
			  enum op_form form, struct waitable *target)
{
	int status = start_ops(worker, ops, count, form, NULL, target);

	if (!status)
		kvi_progress_send(&worker->progress, count);
	return status;
}

/* With `timeout_ms` it also waits, before it would hand the links over. */
static int submit(struct worker *worker, const struct kvl_op *ops, size_t count, enum op_form form,
		  kvl_request *handle, const int *timeout_ms)
{
	worker_lock(worker);

	struct user_request *request = kvi_request_new(worker->completions);
	int status = request ? start_and_send(worker, ops, count, form, &request->waitable)
			     : kvi_fail_memory("a request");

	if (!status && handle)
		*handle = request_handle(request);
	if (!status && timeout_ms)
		status = kvi_wait_for_request(worker, request, *timeout_ms);
	else if (status && request)
		kvi_request_take_result(request);
	worker_leave(worker);
	return status;
}

int kvi_submit(struct worker *worker, const struct kvl_op *ops, size_t count, enum op_form form,
	       kvl_request *handle)
{
	static const int no_limit = -1;

	return submit(worker, ops, count, form, handle, handle ? NULL : &no_limit);
}

int kvi_submit_and_wait(struct worker *worker, const struct kvl_op *ops, size_t count,
			kvl_request *handle, int timeout_ms)
{
	return submit(worker, ops, count, FORM_GENERAL, handle, &timeout_ms);
}

int kvi_queue_submit(kvl_queue *queue, const struct kvl_op *ops, size_t count)
{
	struct worker *worker = queue->worker;
	int status = kvi_queue_lock(queue);

	if (status)
		return status;
	status = start_and_send(worker, ops, count, FORM_GENERAL, &queue->waitable);
	worker_leave(worker);
	return status;
}
