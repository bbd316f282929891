/* The calls on groups: the checks that need no lock, and the short forms of an op. */
#include "base/dtype.h"
#include "node.h"

static int check_group(const kvl_group *group, const char *call)
{
	return group ? node_check(kvi_group_node(group), call)
		     : check_given(group, "the group", call);
}

int kvl_group_open(kvl_node *node, const char *name, const int *ranks, size_t count,
		   kvl_group **group)
{
	int status = check_call(node, group, "group", __func__);

	if (status)
		return status;
	*group = NULL;
	status = check_in_job(node, __func__);
	if (!status)
		status = check_given(name, "name", __func__);
	return status ? status : kvi_worker_open_group(node->worker, name, ranks, count, group);
}

int kvl_group_close(kvl_group *group)
{
	int status = group ? check_group(group, __func__) : 0;

	return status || !group ? status : kvi_worker_close_group(group);
}

int kvl_group_abort(kvl_group *group, const char *reason)
{
	int status = check_group(group, __func__);

	return status ? status : kvi_worker_abort_group(group, reason);
}

int kvl_group_set_timeout(kvl_group *group, int64_t timeout_ms)
{
	const int64_t century = INT64_C(100) * 365 * 24 * 3600 * 1000;
	int status = check_group(group, __func__);

	if (status)
		return status;
	if (timeout_ms < -1 || !timeout_ms)
		return kvi_fail(-EINVAL,
				"%s: timeout_ms is %" PRId64 ", but must be -1, or 1 or more",
				__func__, timeout_ms);
	return kvi_worker_limit_group(group, timeout_ms < 0 || timeout_ms > century
						     ? NEVER
						     : (uint64_t)timeout_ms * MILLISECOND);
}

int kvl_group_rank(const kvl_group *group)
{
	int status = check_group(group, __func__);

	return status ? status : kvi_group_rank(group);
}

int kvl_group_size(const kvl_group *group)
{
	int status = check_group(group, __func__);

	return status ? status : kvi_group_size(group);
}

const char *kvl_group_transport(kvl_group *group, int member)
{
	return check_group(group, __func__) ? NULL : kvi_worker_group_transport(group, member);
}

static int submit(const struct kvl_op *op, kvl_request *request, const char *call)
{
	int status = check_group(op->group, call);

	if (request)
		*request = 0;
	return status ? status
		      : kvi_submit(kvi_group_node(op->group)->worker, op, 1, FORM_GENERAL, request);
}

/* A bad type or count gives a size that the op's own checks refuse. */
static uint64_t bytes_of(size_t count, uint32_t dtype)
{
	uint64_t bytes;
	size_t size = dtype_size(dtype_valid(dtype) ? dtype : KVL_F32);

	return __builtin_mul_overflow(count, size, &bytes) ? UINT64_MAX : bytes;
}

int kvl_allreduce(kvl_group *group, const void *src, void *dst, size_t count, uint32_t dtype,
		  uint32_t reduce, kvl_request *request)
{
	return submit(&KVL_OP(.kind = KVL_OP_ALLREDUCE, .group = group, .src = src, .dst = dst,
			      .bytes = bytes_of(count, dtype), .dtype = dtype, .reduce = reduce),
		      request, __func__);
}

int kvl_reduce_scatter(kvl_group *group, const void *src, void *dst, size_t count, uint32_t dtype,
		       uint32_t reduce, kvl_request *request)
{
	return submit(&KVL_OP(.kind = KVL_OP_REDUCE_SCATTER, .group = group, .src = src, .dst = dst,
			      .bytes = bytes_of(count, dtype), .dtype = dtype, .reduce = reduce),
		      request, __func__);
}

int kvl_allgather(kvl_group *group, const void *src, void *dst, size_t count, uint32_t dtype,
		  kvl_request *request)
{
	return submit(&KVL_OP(.kind = KVL_OP_ALLGATHER, .group = group, .src = src, .dst = dst,
			      .bytes = bytes_of(count, dtype), .dtype = dtype),
		      request, __func__);
}

int kvl_group_broadcast(kvl_group *group, void *buffer, size_t count, uint32_t dtype, int root,
			kvl_request *request)
{
	return submit(&KVL_OP(.kind = KVL_OP_GROUP_BROADCAST, .group = group, .dst = buffer,
			      .bytes = bytes_of(count, dtype), .dtype = dtype, .root = root),
		      request, __func__);
}

int kvl_alltoall(kvl_group *group, const struct kvl_part *sends, const struct kvl_room *receives,
		 kvl_request *request)
{
	return submit(&KVL_OP(.kind = KVL_OP_ALLTOALL, .group = group, .src = sends,
			      .dst = (void *)receives),
		      request, __func__);
}

int kvl_group_barrier(kvl_group *group, kvl_request *request)
{
	return submit(&KVL_OP(.kind = KVL_OP_GROUP_BARRIER, .group = group), request, __func__);
}

int kvl_group_send(kvl_group *group, const void *src, size_t bytes, int to, uint32_t tag,
		   kvl_request *request)
{
	return submit(&KVL_OP(.kind = KVL_OP_GROUP_SEND, .group = group, .src = src, .bytes = bytes,
			      .peer = to, .tag = tag),
		      request, __func__);
}

int kvl_group_receive(kvl_group *group, void *dst, size_t bytes, int from, uint32_t tag,
		      struct kvl_received *received, kvl_request *request)
{
	return submit(&KVL_OP(.kind = KVL_OP_GROUP_RECEIVE, .group = group, .dst = dst,
			      .bytes = bytes, .peer = from, .tag = tag, .received = received),
		      request, __func__);
}
