/* From Python's tuples and calls to ops that have been submitted. */
#include "core.h"

/* The kind of an op on state has the op's flags in its higher bits. */
enum field { KIND, KEY, SRC, DST, OFFSET, PRIORITY, ROOT, IDS, PLACES, FIELDS };
enum { KIND_BITS = 0xff };

static int open_array(struct view *view, PyObject *array, bool writable, uint32_t dtype,
		      const struct subject *subject)
{
	if (array == Py_None)
		return 0;
	return view_open(view, array, writable, subject) || view_check_dtype(view, dtype, subject);
}

/* Refuses an array that the op would ignore. Afterwards a missing array's view has no data. */
static int open_arrays(struct slot *slot, PyObject *const *fields, const struct kvl_op *op,
		       struct subject *subject)
{
	bool broadcast = op->kind == KVL_OP_BROADCAST, has_src = fields[SRC] != Py_None;
	bool writes = broadcast || op->kind == KVL_OP_PULL || op->kind == KVL_OP_PUSHPULL;
	bool sends_dst = broadcast && op->root == kvl_rank(slot->key->node->handle);

	subject->argument = "src";
	if (has_src && (broadcast || op->kind == KVL_OP_PULL))
		return complain(subject, "must be None: the array of a %s is dst", subject->op);
	if (!has_src && (op->kind == KVL_OP_SET || op->kind == KVL_OP_SET_ONCE))
		return complain(subject, "is None");
	if (open_array(&slot->src, fields[SRC], writes && fields[DST] == Py_None, slot->dtype,
		       subject))
		return -1;
	if (fields[DST] == Py_None && (has_src || !writes)) {
		slot->dst.data = writes ? slot->src.data : NULL;
		slot->dst.bytes = slot->src.bytes;
		slot->dst.on_device = writes && slot->src.on_device;
		return 0;
	}
	subject->argument = "dst";
	if (!writes)
		return complain(subject, "must be None: a %s writes no array", subject->op);
	if (fields[DST] == Py_None)
		return complain(subject, "is None");
	if (open_array(&slot->dst, fields[DST], !sends_dst, slot->dtype, subject))
		return -1;
	if (has_src && slot->src.bytes != slot->dst.bytes)
		return complain(subject, "has %zu elements, but src has %zu",
				slot->dst.bytes / dtype_bytes(slot->dtype),
				slot->src.bytes / dtype_bytes(slot->dtype));
	return 0;
}

static int settle_device(const struct slot *slot, struct kvl_op *op, const struct subject *subject)
{
	const struct view *src = &slot->src, *dst = &slot->dst;

	if (src->stream && dst->stream && src->stream != dst->stream)
		return complain(subject,
				"and src name different CUDA streams, and an op follows one");
	op->on_device =
		(src->on_device ? KVL_SRC_ON_DEVICE : 0) | (dst->on_device ? KVL_DST_ON_DEVICE : 0);
	op->stream = src->stream ? src->stream : dst->stream;
	return 0;
}

/* `places` is of uint32. From here on, the op's bytes are those of a row for each id. */
static int settle_places(struct slot *slot, PyObject *places, uint64_t ids, struct kvl_op *op,
			 const struct subject *subject)
{
	static const uint32_t no_places[1];
	const struct subject about_places = {
		.argument = "places", .op = subject->op, .key = subject->key};
	uint64_t size = dtype_bytes(slot->dtype), row_bytes = slot->key->count * size;

	if (view_open_on_host(&slot->places, places, false, &about_places))
		return -1;
	if (slot->places.bytes / sizeof(uint32_t) != ids)
		return complain(&about_places, "has %zu elements, but there are %llu ids",
				slot->places.bytes / sizeof(uint32_t), (unsigned long long)ids);
	if (op->bytes % row_bytes)
		return complain(subject, "has %llu elements, which are no whole rows of %llu",
				(unsigned long long)(op->bytes / size),
				(unsigned long long)slot->key->count);
	op->places = ids ? slot->places.data : no_places;
	op->src_rows = op->bytes / row_bytes;
	op->bytes = ids * row_bytes;
	return 0;
}

static int settle_rows(struct slot *slot, PyObject *const *fields, struct kvl_op *op,
		       const struct subject *subject)
{
	static const uint64_t no_ids[1];
	const struct subject about_ids = {
		.argument = "ids", .op = subject->op, .key = subject->key};
	uint64_t rows, width = op->flags & KVL_OP_ROW_STATE ? 1 : slot->key->count;
	uint64_t given = op->bytes / dtype_bytes(slot->dtype);

	if (PyLong_Check(fields[IDS])) {
		if (to_uint64(fields[IDS], "the number of ids", &rows) ||
		    to_uint64(fields[OFFSET], "the first id", &op->offset))
			return -1;
	} else {
		if (view_open_on_host(&slot->ids, fields[IDS], false, &about_ids))
			return -1;
		rows = slot->ids.bytes / sizeof(uint64_t);
		op->ids = rows ? slot->ids.data : no_ids;
	}
	if (op->kind == KVL_OP_DELETE_ROWS) {
		/* The library refuses so many, and the product can't wrap. */
		op->bytes = Py_MIN(rows, UINT64_MAX / sizeof(uint64_t)) * sizeof(uint64_t);
		return fields[SRC] == Py_None ? 0 : complain(subject, "must be None");
	}
	if (fields[SRC] == Py_None && fields[DST] == Py_None && rows)
		return complain(subject, "is None, which needs an empty list of ids");
	if (fields[PLACES] != Py_None)
		return settle_places(slot, fields[PLACES], rows, op, subject);
	if (given % width || given / width != rows)
		return complain(subject, "has %llu elements, but must have %llu rows of %llu",
				(unsigned long long)given, (unsigned long long)rows,
				(unsigned long long)width);
	return 0;
}

static int settle_range(const struct slot *slot, PyObject *const *fields, struct kvl_op *op,
			const struct subject *subject)
{
	uint64_t size = dtype_bytes(slot->dtype), first = 0;
	bool whole = fields[OFFSET] == Py_None;

	if (fields[SRC] == Py_None && fields[DST] == Py_None) {
		op->bytes = slot->key->count * size;
		return whole ? 0 : complain(subject, "is None, so the range has no length");
	}

	unsigned long long given = op->bytes / size, count = slot->key->count;

	if (whole && given != count)
		return complain(subject, "has %llu elements, but the key has %llu", given, count);
	if (!whole && to_uint64(fields[OFFSET], "offset", &first))
		return -1;
	if (!given || first > count || given > count - first)
		return complain(
			subject,
			"has %llu elements, which at offset %llu are no range of the key's %llu",
			given, (unsigned long long)first, count);
	op->offset = first * size;
	return 0;
}

static int read_op(struct slot *slot, PyObject *tuple, struct kvl_op *op)
{
	static char no_elements;
	int32_t kind;
	PyObject *fields[FIELDS];

	if (unpack_tuple(tuple, fields, FIELDS))
		return -1;
	if (!Py_IS_TYPE(fields[KEY], key_type)) {
		PyErr_BadArgument();
		return -1;
	}

	struct key *key = slot->key = (struct key *)fields[KEY];

	*op = KVL_OP(.user = (uintptr_t)slot);
	if (to_int32(fields[KIND], "kind", &kind) || to_int32(fields[ROOT], "root", &op->root) ||
	    to_int32(fields[PRIORITY], "priority", &op->priority))
		return -1;
	op->kind = (uint32_t)kind & KIND_BITS;
	op->flags = (uint32_t)kind - op->kind;
	slot->dtype = op->flags && key->dtype != KVL_F64 ? KVL_F32 : key->dtype;

	struct subject subject = {.argument = "the key", .op = op_name(op->kind), .key = key->name};

	if (key->node != slot->request->node)
		return complain(&subject, "is another node's");
	if (open_arrays(slot, fields, op, &subject) || settle_device(slot, op, &subject))
		return -1;
	if (fields[SRC] != Py_None && !slot->src.bytes) /* it still counts as a contribution */
		slot->src.data = &no_elements;
	op->bytes = slot->dst.bytes;
	return key->table ? settle_rows(slot, fields, op, &subject)
			  : settle_range(slot, fields, op, &subject);
}

static void count_key_calls(const struct request *request, int change)
{
	for (Py_ssize_t i = 0; i < request_size(request); i++)
		if (request->slots[i].key)
			request->slots[i].key->calls += change;
}

/* Gives the status of submitting. `result` is that of the ops, or -EAGAIN. */
static int call_library(struct request *request, const struct kvl_op *ops, bool and_wait,
			int *result)
{
	struct node *node = request->node;
	size_t count = (size_t)request_size(request);

	*result = -EAGAIN;
	if (!request->by_handle)
		return kvl_queue_submit(node->queue, ops, count);
	if (!and_wait)
		return kvl_submit(node->handle, ops, count, &request->handle);
	*result = kvl_submit_and_wait(node->handle, ops, count, &request->handle, SLICE_MS);
	return request->handle ? 0 : *result;
}

int request_submit(struct request *request, const struct kvl_op *ops, bool and_wait)
{
	struct node *node = request->node;
	int status, result;

	if (node_enter(node))
		return -1;
	count_key_calls(request, 1);
	progress_add(request); /* before another thread can meet its events */
	request->claimed = true;
	WITHOUT_GIL(status = call_library(request, ops, and_wait, &result));
	request->claimed = false;
	count_key_calls(request, -1);
	node_leave(node);
	if (status) {
		/* A thread that closes the group may be waiting for it. */
		request->done = request->observed = true;
		request->status = status;
		request->message = strdup(kvl_error());
		progress_remove(request);
		request_fail(request);
		Py_DECREF(request);
		return -1;
	}
	if (result != -EAGAIN)
		progress_end(request, result);
	return 0;
}

/* Reading an array can run any Python code, so the handles are taken only after that. */
static int take_handles(const struct request *request, struct kvl_op *ops)
{
	for (Py_ssize_t i = 0; i < request_size(request); i++) {
		const struct slot *slot = &request->slots[i];

		if (key_check(slot->key))
			return -1;
		ops[i].key = slot->key->handle;
		ops[i].src = memory_address(request->node, &slot->src);
		ops[i].dst = memory_address(request->node, &slot->dst);
	}
	return 0;
}

static struct request *submit(struct node *node, PyObject *const *tuples, Py_ssize_t count)
{
	struct request *request = request_new(node, count);
	struct kvl_op one, *ops = &one;
	int status = 0;

	if (!request || !count)
		return request;
	if (count > 1 && !(ops = PyMem_Calloc((size_t)count, sizeof(*ops)))) {
		PyErr_NoMemory();
		status = -1;
	}
	for (Py_ssize_t i = 0; i < count && !status; i++)
		status = read_op(&request->slots[i], tuples[i], &ops[i]);
	if (status || take_handles(request, ops) || request_submit(request, ops, false))
		Py_CLEAR(request);
	if (ops != &one)
		PyMem_Free(ops);
	return request;
}

struct request *node_start_op(struct node *node, struct key *key, struct kvl_op op)
{
	struct request *request = request_new(node, 1);

	if (!request)
		return NULL;
	request->slots->key = key;
	op.user = (uintptr_t)request->slots;
	if (key)
		op.key = key->handle;
	if ((key && key_check(key)) || request_submit(request, &op, false))
		Py_CLEAR(request);
	return request;
}

int node_run_op(struct node *node, struct key *key, struct kvl_op op, const char *where)
{
	struct request *request = node_start_op(node, key, op);

	if (!request)
		return -EINVAL;
	request->observed = true;

	int status = request_await_or_abort(request, where) ? -EINTR : request->status;

	if (status && !PyErr_Occurred())
		node_fail(node, status, request_message(request));
	Py_DECREF(request);
	return status;
}

PyObject *node_start(struct node *node, PyObject *const *ops, Py_ssize_t count)
{
	progress_collect(node);
	return (PyObject *)submit(node, ops, count);
}

PyObject *node_run(struct node *node, PyObject *const *ops, Py_ssize_t count)
{
	struct request *request = submit(node, ops, count);
	PyObject *result = request ? request_complete(request, NULL) : NULL;

	Py_XDECREF((PyObject *)request);
	return result;
}
