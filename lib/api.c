/* The calls on keys and memory: the checks that need no lock, and the short forms of an op. */
#include "base/sized.h"
#include "node.h"

static int check_queue(const kvl_queue *queue, const char *call)
{
	return queue ? node_check(kvi_queue_node(queue), call)
		     : check_given(queue, "the queue", call);
}

static int check_timeout(int timeout_ms, const char *call)
{
	if (timeout_ms < -1)
		return kvi_fail(-EINVAL, "%s: timeout_ms is %d, but must be -1 or more", call,
				timeout_ms);
	return 0;
}

const char *kvl_transport(const kvl_node *node, int server)
{
	if (check_worker(node, __func__))
		return NULL;
	if (server >= 0 && server < kvl_num_servers(node))
		return kvi_transport_name(kvi_worker_transport(node->worker, (unsigned)server));
	kvi_error_set("%s: there is no server %d", __func__, server);
	return NULL;
}

int kvl_alloc(kvl_node *node, size_t bytes, void **buffer)
{
	int status = check_call(node, buffer, "buffer", __func__);

	if (status)
		return status;
	*buffer = NULL;
	if (!bytes)
		return kvi_fail(-EINVAL, "%s: bytes is 0", __func__);
	return kvi_buffer_alloc(node->worker, bytes, buffer);
}

int kvl_free(kvl_node *node, void *buffer)
{
	int status = check_worker(node, __func__);

	return status || !buffer ? status : kvi_buffer_release(node->worker, buffer, false);
}

int kvl_register(kvl_node *node, void *buffer, size_t bytes, uint32_t flags)
{
	int status = check_call(node, buffer, "buffer", __func__);

	if (status)
		return status;
	if (!bytes)
		return kvi_fail(-EINVAL, "%s: bytes is 0", __func__);
	if (flags)
		return kvi_fail(-EINVAL, "%s: flags is %#x, but must be 0", __func__, flags);
	return kvi_buffer_register(node->worker, buffer, bytes);
}

int kvl_unregister(kvl_node *node, void *buffer)
{
	int status = check_call(node, buffer, "buffer", __func__);

	return status ? status : kvi_buffer_release(node->worker, buffer, true);
}

int kvl_declare(kvl_node *node, const struct kvl_key_spec *spec, kvl_key **key)
{
	return kvi_node_call(node, KVL_OP(.kind = KVL_OP_DECLARE, .src = spec, .dst = key));
}

int kvl_undeclare(kvl_key *key)
{
	int status = check_key(key, __func__);

	return status ? status
		      : kvi_node_call(kvi_key_node(key),
				      KVL_OP(.kind = KVL_OP_UNDECLARE, .key = key));
}

int kvl_drop(kvl_node *node, const char *name)
{
	return kvi_node_call(node, KVL_OP(.kind = KVL_OP_DROP, .name = name));
}

int kvl_set_sole_caller(kvl_node *node, int on)
{
	int status = check_worker(node, __func__);

	if (!status)
		kvi_worker_set_sole_caller(node->worker, on);
	return status;
}

static int submit_whole(struct kvl_op op, kvl_request *request, const char *call)
{
	int status = check_key(op.key, call);

	if (request)
		*request = 0;
	return status ? status
		      : kvi_submit(kvi_key_node(op.key)->worker, &op, 1, FORM_WHOLE, request);
}

int kvl_push(kvl_key *key, const void *src, size_t bytes, kvl_request *request)
{
	return submit_whole(KVL_OP(.kind = KVL_OP_PUSH, .key = key, .src = src, .bytes = bytes),
			    request, __func__);
}

int kvl_pull(kvl_key *key, void *dst, size_t bytes, kvl_request *request)
{
	return submit_whole(KVL_OP(.kind = KVL_OP_PULL, .key = key, .dst = dst, .bytes = bytes),
			    request, __func__);
}

int kvl_pushpull(kvl_key *key, const void *src, void *dst, size_t bytes, kvl_request *request)
{
	return submit_whole(
		KVL_OP(.kind = KVL_OP_PUSHPULL, .key = key, .src = src, .dst = dst, .bytes = bytes),
		request, __func__);
}

int kvl_set(kvl_key *key, const void *src, size_t bytes, kvl_request *request)
{
	return submit_whole(KVL_OP(.kind = KVL_OP_SET, .key = key, .src = src, .bytes = bytes),
			    request, __func__);
}

int kvl_set_once(kvl_key *key, const void *src, size_t bytes, kvl_request *request)
{
	return submit_whole(KVL_OP(.kind = KVL_OP_SET_ONCE, .key = key, .src = src, .bytes = bytes),
			    request, __func__);
}

int kvl_broadcast(kvl_key *key, void *buffer, size_t bytes, int root, kvl_request *request)
{
	return submit_whole(KVL_OP(.kind = KVL_OP_BROADCAST, .key = key, .dst = buffer,
				   .bytes = bytes, .root = root),
			    request, __func__);
}

static int submit_rows(struct kvl_op op, size_t count, bool listed, kvl_request *request,
		       const char *call)
{
	int status = check_key(op.key, call);

	if (request)
		*request = 0;
	if (!status)
		status = kvi_key_check_rows(op.key, count, op.bytes, call);
	if (!status && count && listed)
		status = check_given(op.ids, "ids", call);
	return status ? status
		      : kvi_submit(kvi_key_node(op.key)->worker, &op, 1, FORM_GENERAL, request);
}

int kvl_push_rows(kvl_key *table, const uint64_t *ids, size_t count, const void *src, size_t bytes,
		  kvl_request *request)
{
	return submit_rows(
		KVL_OP(.kind = KVL_OP_PUSH, .key = table, .ids = ids, .src = src, .bytes = bytes),
		count, true, request, __func__);
}

int kvl_pull_rows(kvl_key *table, const uint64_t *ids, size_t count, void *dst, size_t bytes,
		  kvl_request *request)
{
	return submit_rows(
		KVL_OP(.kind = KVL_OP_PULL, .key = table, .ids = ids, .dst = dst, .bytes = bytes),
		count, true, request, __func__);
}

int kvl_pushpull_rows(kvl_key *table, const uint64_t *ids, size_t count, const void *src, void *dst,
		      size_t bytes, kvl_request *request)
{
	return submit_rows(KVL_OP(.kind = KVL_OP_PUSHPULL, .key = table, .ids = ids, .src = src,
				  .dst = dst, .bytes = bytes),
			   count, true, request, __func__);
}

int kvl_pull_row_range(kvl_key *table, uint64_t first, size_t count, void *dst, size_t bytes,
		       kvl_request *request)
{
	return submit_rows(KVL_OP(.kind = KVL_OP_PULL, .key = table, .offset = first, .dst = dst,
				  .bytes = bytes),
			   count, false, request, __func__);
}

int kvl_set_updater(kvl_key *key, const struct kvl_updater *updater, kvl_request *request)
{
	struct kvl_updater own;
	int status = check_key(key, __func__);

	if (request)
		*request = 0;
	if (!status)
		status = check_given(updater, "updater", __func__);
	if (!status)
		status = sized_copy(kvl_updater, &own, updater);
	if (!status && own.kind == KVL_UPDATE_CUSTOM) {
		node_seal_updaters(kvi_key_node(key));
		status = node_returns(kvi_key_node(key), kvi_key_find_updater(key, &own));
	}
	return status ? status
		      : submit_whole(KVL_OP(.kind = KVL_OP_SET_UPDATER, .key = key, .src = updater),
				     request, __func__);
}

/* Whether a worker can take them as they are, which is the fast path. */
static bool are_transfers(const struct kvl_op *ops, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (ops[i].size != sizeof(*ops) ||
		    (ops[i].kind > KVL_OP_SET_ONCE && !op_is_on_group(ops[i].kind) &&
		     !op_is_on_object(ops[i].kind)))
			return false;
	return true;
}

int kvl_submit(kvl_node *node, const struct kvl_op *ops, size_t count, kvl_request *request)
{
	int status = node_check(node, __func__);

	if (request)
		*request = 0;
	if (!status && count)
		status = check_given(ops, "ops", __func__);
	if (status)
		return status;
	if (!are_transfers(ops, count))
		return kvi_node_submit(node, ops, count, NULL, request);
	status = check_worker(node, __func__);
	return status ? status : kvi_submit(node->worker, ops, count, FORM_GENERAL, request);
}

/* A server or the scheduler has no links to drive meanwhile, and so only sleeps. */
static int wait_asleep(kvl_node *node, kvl_request handle, int timeout_ms)
{
	struct user_request *request;

	kvi_lock(&node->lock);

	int status = node->completions.requests.capacity ? 0 : check_worker(node, "kvl_wait");

	if (!status)
		status = request_find(&node->completions, handle, &request);
	if (!status && timeout_ms)
		status = kvi_strands_check_wait(&node->strands, &request->waitable);
	if (!status) {
		request->awaited = true;
		kvi_lock_await(&node->lock, request_is_done, &request->waitable, timeout_ms);
		status = request_end_wait(request);
	}
	lock_release(&node->lock);
	return node_returns(node, status);
}

int kvl_wait(kvl_node *node, kvl_request request, int timeout_ms)
{
	int status = node_check(node, __func__);

	if (!status)
		status = check_timeout(timeout_ms, __func__);
	if (status)
		return status;
	return node->worker ? kvi_request_wait(node->worker, request, timeout_ms)
			    : wait_asleep(node, request, timeout_ms);
}

int kvl_submit_and_wait(kvl_node *node, const struct kvl_op *ops, size_t count,
			kvl_request *request, int timeout_ms)
{
	int status = node_check(node, __func__);

	if (request)
		*request = 0;
	if (!status)
		status = check_given(request, "request", __func__);
	if (!status)
		status = check_timeout(timeout_ms, __func__);
	if (!status && count)
		status = check_given(ops, "ops", __func__);
	if (status)
		return status;
	if (node->worker && are_transfers(ops, count))
		return kvi_submit_and_wait(node->worker, ops, count, request, timeout_ms);
	status = kvl_submit(node, ops, count, request);
	return status ? status : kvl_wait(node, *request, timeout_ms);
}

int kvl_queue_open(kvl_node *node, kvl_queue **queue)
{
	int status = check_call(node, queue, "queue", __func__);

	if (status)
		return status;
	*queue = NULL;
	return kvi_queue_open(node->worker, queue);
}

int kvl_queue_submit(kvl_queue *queue, const struct kvl_op *ops, size_t count)
{
	int status = check_queue(queue, __func__);

	if (!status && count)
		status = check_given(ops, "ops", __func__);
	if (status)
		return status;
	return are_transfers(ops, count)
		       ? kvi_queue_submit(queue, ops, count)
		       : kvi_node_submit(kvi_queue_node(queue), ops, count, queue, NULL);
}

int kvl_queue_poll(kvl_queue *queue, struct kvl_event *events, size_t max, int timeout_ms)
{
	int status = check_queue(queue, __func__);

	if (!status)
		status = check_given(events, "events", __func__);
	if (!status && !max)
		status = kvi_fail(-EINVAL, "%s: max is 0", __func__);
	if (!status)
		status = check_timeout(timeout_ms, __func__);
	return status ? status : kvi_queue_poll(queue, events, max, timeout_ms);
}

const char *kvl_queue_error(const kvl_queue *queue, size_t index)
{
	return check_queue(queue, __func__) ? kvl_error() : kvi_queue_error(queue, index);
}

int kvl_queue_fd(const kvl_queue *queue)
{
	int status = check_queue(queue, __func__);

	return status ? status : kvi_queue_fd((kvl_queue *)queue);
}

int kvl_queue_close(kvl_queue *queue)
{
	int status = queue ? check_queue(queue, __func__) : 0;

	return status || !queue ? status : kvi_queue_close(queue);
}
