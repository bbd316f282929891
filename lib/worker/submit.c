/* From a caller's arguments to ops that are known to be good, and back to a request's result. */
#include "worker/state.h"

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

static int check_rows(const struct kvl_op *args, bool whole)
{
	uint64_t row_bytes = op_buffer_bytes(args, spec_bytes(&args->key->spec));
	uint64_t rows = args->bytes / row_bytes;

	if (whole || args->kind == KVL_OP_BROADCAST || args->kind == KVL_OP_SET_ONCE)
		return kvi_fail(-EINVAL, "a table has no whole value; push, pull or set its rows");
	if (args->bytes % row_bytes || rows > MAX_OP_ROWS)
		return kvi_fail(-EINVAL,
				"%" PRIu64 " bytes are not 0 to %d whole rows of %" PRIu64 " bytes",
				args->bytes, MAX_OP_ROWS, row_bytes);
	if (args->ids && args->offset)
		return kvi_fail(-EINVAL, "it has both ids and an offset");
	if (rows && args->offset + (rows - 1) < args->offset)
		return kvi_fail(-EINVAL, "%" PRIu64 " ids from %" PRIu64 " on run past the last id",
				rows, args->offset);
	if (rows && !args->src && !op_is_pull(args->kind))
		return kvi_fail(-EINVAL, "src is NULL, which needs an empty list of ids");
	return 0;
}

static int check_state_range(const struct kvl_op *args)
{
	const struct spec *spec = &args->key->spec;
	uint64_t size = op_buffer_bytes(args, dtype_size(spec->dtype));

	if ((args->offset | args->bytes) % size || !spec_has_range(spec, op_range(args)))
		return kvi_fail(-EINVAL,
				"%" PRIu64 " bytes at offset %" PRIu64 " are not one or more whole "
				"elements of the state (%" PRIu64 " x f%d)",
				args->bytes, args->offset, spec->count, 8 * (int)size);
	return 0;
}

static int check_range(const struct kvl_op *args, bool whole)
{
	const struct spec *spec = &args->key->spec;

	if (spec_is_table(spec))
		return check_rows(args, whole);
	if (args->ids)
		return kvi_fail(-EINVAL, "it has ids, but the key is no table");
	whole |= args->kind == KVL_OP_SET_ONCE;

	if (whole && args->bytes != spec_bytes(spec))
		return kvi_fail(-EINVAL,
				"the length is %" PRIu64 " bytes, but the value (%" PRIu64
				" x %s) has %" PRIu64,
				args->bytes, spec->count, dtype_name(spec->dtype),
				spec_bytes(spec));
	if (op_is_on_state(args->kind))
		return check_state_range(args);
	if (!spec_has_range(spec, op_range(args)))
		return kvi_fail(-EINVAL,
				"%" PRIu64 " bytes at offset %" PRIu64 " are not one or more whole "
				"elements of the value (%" PRIu64 " x %s, %" PRIu64 " bytes)",
				args->bytes, args->offset, spec->count, dtype_name(spec->dtype),
				spec_bytes(spec));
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
	bool has_dst = op_is_pull(args->kind) || args->kind == KVL_OP_PUSHPULL;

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

static int check_op(const struct worker *worker, struct op *op, enum op_form form)
{
	struct kvl_op *args = &op->args;

	if (worker->control->options->observer && spec_is_round(&args->key->spec, args->kind))
		return kvi_fail(-EPERM, "this worker is an observer, and in no round");
	if (worker->outsider && spec_is_round(&args->key->spec, args->kind))
		return kvi_fail(-EPERM, "this worker joined late, and is in no round until its "
					"kvl_barrier has returned");
	if ((args->kind == OP_SCAN_ROWS || args->kind == OP_CLEAR_ROWS) &&
	    !spec_is_table(&args->key->spec))
		return kvi_fail(-EINVAL, "it is no table: declare it with KVL_KEY_TABLE");
	if (form == FORM_OWN)
		return 0;

	int status = args->flags ? settle_flags(args) : 0;

	if (!status)
		status = check_range(args, form == FORM_WHOLE);
	if (!status)
		status = settle_buffers(worker, args);
	if (status)
		return status;

	uintptr_t src = (uintptr_t)args->src, dst = (uintptr_t)args->dst;

	if (src && dst && src != dst && max_u64(src, dst) - min_u64(src, dst) < args->bytes)
		return kvi_fail(-EINVAL,
				"src and dst overlap in part; they may be equal, or apart");
	if (src)
		status = kvi_buffer_find(worker, args->src, args->bytes, &op->src_buffer);
	if (dst && !status)
		status = kvi_buffer_find(worker, args->dst, args->bytes, &op->dst_buffer);
	return status;
}

static int prepare(struct worker *worker, struct op *op, const void *given, uint32_t size,
		   enum op_form form)
{
	struct kvl_op *args = &op->args;
	int status = 0;

	if (size == sizeof(*args))
		memcpy(args, given, sizeof(*args));
	else
		status = kvi_sized_copy(args, sizeof(*args), offsetof(struct kvl_op, ids), given,
					"kvl_op");
	if (status)
		return status;
	if (!args->key || args->key->worker != worker)
		return kvi_fail(-EINVAL, "the key is %s", args->key ? "another node's" : "NULL");
	if (!args->key->declarations)
		return kvi_fail(-EINVAL, "key \"%s\" was undeclared", args->key->spec.name);
	if (args->key->is_dropped)
		return kvi_key_check_not_dropped(args->key);
	if (!args->kind && args->src && !args->dst) /* anything else is more likely a slip */
		args->kind = KVL_OP_PUSH;
	if (form != FORM_OWN && (args->kind < KVL_OP_PUSH || args->kind > KVL_OP_SET_ONCE))
		return kvi_fail(-EINVAL,
				"key \"%s\": kind is %#x, but must be one of enum kvl_op_kind",
				args->key->spec.name, args->kind);
	status = check_op(worker, op, form);
	if (status)
		return kvi_fail(status, "%s of key \"%s\": %s", kvi_op_name(args->kind),
				args->key->spec.name, kvl_error());
	return kvi_op_plan(worker, op);
}

static int prepare_all(struct worker *worker, const struct kvl_op *ops, size_t count,
		       enum op_form form, struct list *prepared)
{
	/* The stride is the caller's idea of the struct, which may be a later one than ours. */
	for (size_t i = 0; i < count; i++) {
		const char *given = (const char *)ops + i * ops->size;
		struct op *op = kvi_op_new(worker);

		if (!op)
			return kvi_fail_memory("an op");

		list_append(prepared, &op->node);

		int status = memcmp(given, &ops->size, sizeof(ops->size)) == 0
				     ? prepare(worker, op, given, ops->size, form)
				     : kvi_fail(-EINVAL, "its size field is not that of op 0");

		if (status)
			return count > 1 ? kvi_fail(status, "op %zu: %s", i, kvl_error()) : status;
	}
	return 0;
}

int kvi_ops_submit(struct worker *worker, const struct kvl_op *ops, size_t count, enum op_form form,
		   struct request *request, struct kvl_queue *queue)
{
	struct list prepared;
	int status = worker_returns(worker, kvi_failure_raise(&worker->failure));

	list_init(&prepared);
	if (!status)
		status = prepare_all(worker, ops, count, form, &prepared);
	if (status) {
		list_drain(struct op, op, &prepared, node)
			kvi_op_free(worker, op);
		return status;
	}

	uint64_t now = clock_now();

	*(request ? &request->ops_left : &queue->ops_left) += count;
	list_drain(struct op, op, &prepared, node) {
		op->request = request;
		op->queue = queue;
		kvi_op_begin(worker, op, now);
	}
	kvi_poll_group_flush(&worker->group);
	return 0;
}

static bool request_done(const void *request)
{
	return !((const struct request *)request)->ops_left;
}

static int finish(struct worker *worker, struct request *request, int timeout_ms)
{
	request->awaited = true;
	if (!kvi_ops_await(worker, request_done, request, timeout_ms)) {
		request->awaited = false;
		return kvi_fail(-EAGAIN, "the request is still pending");
	}

	int status = worker_returns(worker, request->outcome.status);

	if (status)
		kvi_error_set("%s", kvi_outcome_message(&request->outcome));
	free(request->outcome.message);
	slab_give(&worker->requests, request);
	return status;
}

int kvi_submit(struct worker *worker, const struct kvl_op *ops, size_t count, enum op_form form,
	       kvl_request *handle)
{
	int status;

	kvi_worker_lock(worker);

	struct request *request = slab_take(&worker->requests);

	if (!request) {
		worker_unlock(worker);
		return kvi_fail_memory("a request");
	}
	*request = (struct request){0};
	status = kvi_ops_submit(worker, ops, count, form, request, NULL);
	if (status)
		slab_give(&worker->requests, request);
	else if (handle)
		*handle = slab_handle(request);
	else
		status = finish(worker, request, -1);
	kvi_progress_hand_over(worker);
	worker_unlock(worker);
	return status;
}

int kvi_request_wait(struct worker *worker, kvl_request handle, int timeout_ms)
{
	int status;

	kvi_worker_lock(worker);

	struct request *request = slab_find(&worker->requests, handle);

	if (!request)
		status = kvi_fail(
			-EINVAL, "request %#" PRIx64 " is not this node's, or its result was taken",
			handle);
	else if (request->awaited)
		status =
			kvi_fail(-EBUSY, "another thread is waiting for request %#" PRIx64, handle);
	else
		status = finish(worker, request, timeout_ms);
	kvi_progress_hand_over(worker);
	worker_unlock(worker);
	return status;
}
