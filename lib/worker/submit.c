/* From a caller's arguments to ops that are known to be good. All of them start, or none. */
#include "worker/wait.h"

enum { MAX_STRUCT_BYTES = 4096 };

int kvi_sized_copy(void *to, size_t size, size_t oldest_size, const void *from, const char *type)
{
	uint32_t given;

	memcpy(&given, from, sizeof(given));
	if ((given < size && given != oldest_size) || given > MAX_STRUCT_BYTES)
		return kvi_fail(-EINVAL,
				"the size field of a %s is %u: set it to sizeof(struct %s)", type,
				given, type);
	for (size_t at = size; at < given; at++)
		if (((const char *)from)[at])
			return kvi_fail(-EINVAL, "a %s sets fields that kvlane %s doesn't have",
					type, kvl_version());
	memset(to, 0, size);
	memcpy(to, from, min_u64(size, given));
	return 0;
}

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
	if (op_is_pull(args->kind))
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
				"KVL_OP_MASTER_COPY, KVL_OP_STATE0 and KVL_OP_STATE1",
				args->flags);
	if (args->flags == KVL_OP_MASTER_COPY && !(args->key->spec.flags & KVL_KEY_MASTER_COPY))
		return kvi_fail(-EINVAL,
				"it has no master copy: declare it with KVL_KEY_MASTER_COPY");
	args->kind = args->kind == KVL_OP_PULL ? OP_PULL_STATE : OP_SET_STATE;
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

	op->flags = (uint32_t)args->flags;
	op->layout = layout_of_op(args);
	if (!status)
		status = op->layout->check(args, form == FORM_WHOLE);
	if (status || form == FORM_OWN)
		return status;
	status = settle_buffers(worker, args);
	if (status)
		return status;

	uintptr_t src = (uintptr_t)args->src, dst = (uintptr_t)args->dst;

	if (src && dst && src != dst && max_u64(src, dst) - min_u64(src, dst) < args->bytes)
		return kvi_fail(-EINVAL,
				"src and dst overlap in part; they may be equal, or apart");
	if (src)
		status = buffers_hold(&worker->buffers, args->src, args->bytes, &op->src_buffer);
	if (dst && !status)
		status = buffers_hold(&worker->buffers, args->dst, args->bytes, &op->dst_buffer);
	return status;
}

static int check_key(const struct worker *worker, const struct kvl_key *key)
{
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
	struct list ops;
	bool has_staging; /* so the lock may have been released */
};

static int prepare(struct worker *worker, struct batch *batch, const struct kvl_op *given)
{
	struct op_pool *pool = &worker->dispatcher.pool;
	int status = check_key(worker, given->key);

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
	if (!args->kind && args->src && !args->dst) /* anything else is more likely a slip */
		args->kind = KVL_OP_PUSH;
	if (batch->form != FORM_OWN && (args->kind < KVL_OP_PUSH || args->kind > KVL_OP_SET_ONCE))
		return kvi_fail(-EINVAL,
				"key \"%s\": kind is %#x, but must be one of enum kvl_op_kind",
				args->key->spec.name, args->kind);
	status = check_op(worker, op, batch->form);
	if (status)
		return kvi_fail(status, "%s of key \"%s\": %s", kvi_op_name(args->kind),
				args->key->spec.name, kvl_error());
	status = op->layout->plan(pool, op);
	batch->has_staging |= op->staging.region != NULL;
	return status;
}

static int blame_op(int status, size_t index, size_t count)
{
	return count > 1 ? kvi_fail(status, "op %zu: %s", index, kvl_error()) : status;
}

static int prepare_all(struct worker *worker, struct batch *batch, const struct kvl_op *ops,
		       size_t count)
{
	/* The stride is the caller's idea of the struct, which may be a later one than ours. */
	for (size_t i = 0; i < count; i++) {
		const void *given = (const char *)ops + i * ops->size;
		struct kvl_op own;
		int status = 0;

		if (memcmp(given, &ops->size, sizeof(ops->size)) != 0) {
			status = kvi_fail(-EINVAL, "its size field is not that of op 0");
		} else if (ops->size != sizeof(own)) {
			status = kvi_sized_copy(&own, sizeof(own), offsetof(struct kvl_op, ids),
						given, "kvl_op");
			given = &own;
		}
		if (!status)
			status = prepare(worker, batch, given);
		if (status)
			return blame_op(status, i, count);
	}
	return 0;
}

/* While staging grew, the ops kept their keys and buffers; but these two can't be held off. */
static int check_again(struct worker *worker, const struct batch *batch, size_t count)
{
	size_t index = 0;

	list_for_each(struct op, op, &batch->ops, node) {
		if (op->args.key->is_dropped)
			return blame_op(key_check_not_dropped(op->args.key), index, count);
		index++;
	}
	return worker_check_job(worker);
}

static int start_ops(struct worker *worker, const struct kvl_op *ops, size_t count,
		     enum op_form form, struct waitable *target)
{
	struct batch batch = {.target = target, .form = form};
	int status = worker_check_job(worker);

	list_init(&batch.ops);
	if (!status)
		status = prepare_all(worker, &batch, ops, count);
	if (!status && batch.has_staging)
		status = check_again(worker, &batch, count);
	if (status) {
		list_drain(struct op, op, &batch.ops, node) {
			kvi_completion_cancel(&op->completion);
			kvi_op_free(&worker->dispatcher.pool, op);
		}
		return status;
	}
	kvi_dispatcher_add(&worker->dispatcher, &batch.ops, clock_now());
	kvi_progress_send(&worker->progress, count);
	return 0;
}

int kvi_submit(struct worker *worker, const struct kvl_op *ops, size_t count, enum op_form form,
	       kvl_request *handle)
{
	worker_lock(worker);

	struct request *request = kvi_request_new(&worker->completions);
	int status = request ? start_ops(worker, ops, count, form, &request->waitable)
			     : kvi_fail_memory("a request");

	if (!status && handle)
		*handle = request_handle(request);
	else if (!status)
		status = kvi_wait_for_request(worker, request, -1);
	else if (request)
		kvi_request_take_result(request);
	worker_leave(worker);
	return status;
}

int kvi_queue_submit(kvl_queue *queue, const struct kvl_op *ops, size_t count)
{
	struct worker *worker = queue->worker;
	int status = kvi_queue_lock(queue);

	if (status)
		return status;
	status = start_ops(worker, ops, count, FORM_GENERAL, &queue->waitable);
	worker_leave(worker);
	return status;
}
