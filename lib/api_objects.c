/* The calls on objects, each the short form of an op. */
#include "node.h"

static int submit(kvl_node *node, struct kvl_op op, kvl_request *request, const char *call)
{
	int status = check_worker(node, call);

	if (request)
		*request = 0;
	return status ? status : kvi_submit(node->worker, &op, 1, FORM_GENERAL, request);
}

/* For an argument that is refused before there is an op. */
static int refuse(const char *what, kvl_request *request, const char *call)
{
	if (request)
		*request = 0;
	return kvi_fail(-EINVAL, "%s: %s", call, what);
}

static int submit_parts(kvl_node *node, struct kvl_op op, size_t count, kvl_request *request,
			const char *call)
{
	if (count > UINT32_MAX || (count && !op.src && !op.dst))
		return refuse("it needs an array of fewer than 2^32 buffers", request, call);
	op.part_count = (uint32_t)count;
	return submit(node, op, request, call);
}

int kvl_put(kvl_node *node, const char *name, const struct kvl_part *parts, size_t count,
	    kvl_request *request)
{
	return submit_parts(node, KVL_OP(.kind = KVL_OP_PUT, .name = name, .src = parts), count,
			    request, __func__);
}

static int get(kvl_node *node, struct kvl_op op, size_t *bytes, kvl_request *request,
	       const char *call)
{
	if (!bytes)
		return refuse("bytes is NULL", request, call);
	op.kind = KVL_OP_GET;
	op.bytes = *bytes;
	op.length = bytes;
	return submit(node, op, request, call);
}

int kvl_get(kvl_node *node, const char *name, void *dst, size_t *bytes, kvl_request *request)
{
	return get(node, KVL_OP(.name = name, .dst = dst), bytes, request, __func__);
}

int kvl_get_range(kvl_node *node, const char *name, uint64_t offset, void *dst, size_t *bytes,
		  struct kvl_object_info *info, kvl_request *request)
{
	return get(node,
		   KVL_OP(.name = name, .flags = KVL_OP_RANGE, .offset = offset, .dst = dst,
			  .info = info),
		   bytes, request, __func__);
}

int kvl_get_parts(kvl_node *node, const char *name, const struct kvl_room *rooms, size_t count,
		  struct kvl_object_info *info, kvl_request *request)
{
	return submit_parts(
		node, KVL_OP(.kind = KVL_OP_GET, .name = name, .dst = (void *)rooms, .info = info),
		count, request, __func__);
}

int kvl_stat(kvl_node *node, const char *name, struct kvl_object_info *info, kvl_request *request)
{
	return submit(node, KVL_OP(.kind = KVL_OP_STAT, .name = name, .info = info), request,
		      __func__);
}

int kvl_await_version(kvl_node *node, const char *name, uint64_t version, int timeout_ms,
		      struct kvl_object_info *info, kvl_request *request)
{
	return submit(node,
		      KVL_OP(.kind = KVL_OP_AWAIT_VERSION, .name = name, .version = version,
			     .timeout_ms = timeout_ms, .info = info),
		      request, __func__);
}

int kvl_delete(kvl_node *node, const char *name, kvl_request *request)
{
	return submit(node, KVL_OP(.kind = KVL_OP_DELETE, .name = name), request, __func__);
}

int kvl_object_open(kvl_node *node, const char *name, kvl_object **object,
		    struct kvl_object_info *info, kvl_request *request)
{
	if (object)
		*object = NULL;
	return submit(node,
		      KVL_OP(.kind = KVL_OP_OBJECT_OPEN, .name = name, .dst = object, .info = info),
		      request, __func__);
}

int kvl_object_read(kvl_object *object, uint64_t offset, const struct kvl_room *rooms, size_t count,
		    kvl_request *request)
{
	if (!object)
		return refuse("the object is NULL", request, __func__);
	return submit_parts(kvi_object_node(object),
			    KVL_OP(.kind = KVL_OP_OBJECT_READ, .object = object, .offset = offset,
				   .dst = (void *)rooms),
			    count, request, __func__);
}

int kvl_object_close(kvl_object *object, kvl_request *request)
{
	if (request)
		*request = 0;
	return object ? submit(kvi_object_node(object),
			       KVL_OP(.kind = KVL_OP_OBJECT_CLOSE, .object = object), request,
			       __func__)
		      : 0;
}

int kvl_list(kvl_node *node, const char *prefix, const char *after,
	     struct kvl_object_entry *entries, size_t *count, kvl_request *request)
{
	return submit(node,
		      KVL_OP(.kind = KVL_OP_LIST, .name = prefix, .src = after, .dst = entries,
			     .length = count),
		      request, __func__);
}

int kvl_get_object_usage(kvl_node *node, struct kvl_object_usage *usage, kvl_request *request)
{
	return submit(node, KVL_OP(.kind = KVL_OP_OBJECT_USAGE, .dst = usage), request, __func__);
}
