/*
 * A group, and its ops. These name their buffers by address, so that a framework needn't make an
 * array of each tensor; kvlane/_group.py finds the addresses of arrays.
 *
 * The calls that wait for nobody keep the GIL, so none runs beside the group's close.
 */
#include "core.h"

/* An op on host memory may end after its tag. */
enum field {
	KIND,
	SRC,
	DST,
	BYTES,
	DTYPE,
	REDUCE,
	PEER,
	TAG,
	SRC_ON_DEVICE,
	DST_ON_DEVICE,
	STREAM,
	FIELDS
};

static bool is_open(const struct group *group)
{
	return group->handle && group->node->handle && group->node->generation == fork_generation;
}

static int check_open(const struct group *group)
{
	if (node_check_process(group->node))
		return -1;
	if (is_open(group) && !group->closing)
		return 0;
	if (group->node->closing)
		fail(-EINVAL, "the node was closed");
	else
		fail(-EINVAL, "group \"%U\" was closed", group->name);
	return -1;
}

static int *read_ranks(PyObject *tuple)
{
	int *ranks = PyMem_Calloc((size_t)PyTuple_Size(tuple), sizeof(*ranks));

	if (!ranks)
		PyErr_NoMemory();
	for (Py_ssize_t i = 0; ranks && i < PyTuple_Size(tuple); i++) {
		if (to_int32(PyTuple_GetItem(tuple, i), "a rank", &ranks[i])) {
			PyMem_Free(ranks);
			return NULL;
		}
	}
	return ranks;
}

static int open_group(struct group *group, const char *name, const int *ranks, size_t count)
{
	struct node *node = group->node;
	int status;

	if (node_enter(node))
		return -1;
	WITHOUT_GIL(status = kvl_group_open(node->handle, name, ranks, count, &group->handle));
	if (!status)
		group->size = (size_t)kvl_group_size(group->handle);
	node_leave(node);
	if (status)
		node_fail(node, status, kvl_error());
	return status;
}

PyObject *node_group(struct node *node, PyObject *args)
{
	const char *name;
	PyObject *members;

	if (!PyArg_ParseTuple(args, "sO!:group", &name, &PyTuple_Type, &members))
		return NULL;

	int *ranks = read_ranks(members);
	struct group *group = ranks ? (struct group *)PyType_GenericAlloc(group_type, 0) : NULL;

	if (group) {
		group->node = node;
		group->name = PyTuple_GetItem(args, 0);
		Py_INCREF((PyObject *)group->node);
		Py_INCREF(group->name);
		if (open_group(group, name, ranks, (size_t)PyTuple_Size(members)))
			Py_CLEAR(group);
	}
	PyMem_Free(ranks);
	return (PyObject *)group;
}

/* ---- Ops ------------------------------------------------------------------------------------ */

static int to_address(PyObject *number, void **address)
{
	*address = PyLong_AsVoidPtr(number);
	return !*address && PyErr_Occurred() ? -1 : 0;
}

static int to_uint32(PyObject *number, const char *what, uint32_t *value)
{
	Py_ssize_t clamped = PyNumber_AsSsize_t(number, NULL);

	if (clamped == -1 && PyErr_Occurred())
		return -1;
	*value = (uint32_t)clamped;
	if (*value == clamped)
		return 0;
	fail(-EINVAL, "%s is %S, but must be 0 to 2**32 - 1", what, number);
	return -1;
}

static int read_block(PyObject *blocks, size_t member, struct kvl_room *block)
{
	PyObject *pair = PySequence_GetItem(blocks, (Py_ssize_t)member);
	bool valid = pair && PyTuple_Check(pair) && PyTuple_Size(pair) == 2;

	if (valid && !to_address(PyTuple_GetItem(pair, 0), &block->data))
		block->bytes = PyLong_AsSize_t(PyTuple_GetItem(pair, 1));
	else if (pair && !valid)
		PyErr_BadArgument();
	Py_XDECREF(pair);
	return PyErr_Occurred() ? -1 : 0;
}

/* The two arrays are the op's, until free_ops. */
static int read_blocks(const struct group *group, PyObject *const *fields, struct kvl_op *op)
{
	struct kvl_part *sends = PyMem_Calloc(group->size, sizeof(*sends));
	struct kvl_room *receives = PyMem_Calloc(group->size, sizeof(*receives)), send;

	op->src = sends;
	op->dst = receives;
	if (!sends || !receives) {
		PyErr_NoMemory();
		return -1;
	}
	for (size_t i = 0; i < group->size; i++) {
		if (read_block(fields[SRC], i, &send) || read_block(fields[DST], i, &receives[i]))
			return -1;
		sends[i] = (struct kvl_part){send.data, send.bytes};
	}
	return 0;
}

static int read_device(PyObject *const *fields, struct kvl_op *op)
{
	op->on_device = (fields[SRC_ON_DEVICE] == Py_True ? KVL_SRC_ON_DEVICE : 0) |
			(fields[DST_ON_DEVICE] == Py_True ? KVL_DST_ON_DEVICE : 0);
	return to_address(fields[STREAM], &op->stream);
}

static int read_op(struct slot *slot, PyObject *tuple, struct kvl_op *op)
{
	const struct group *group = slot->request->group;
	void *src;
	PyObject *fields[FIELDS];
	bool has_device = PyTuple_Check(tuple) && PyTuple_Size(tuple) == FIELDS;

	if (unpack_tuple(tuple, fields, has_device ? FIELDS : TAG + 1))
		return -1;
	*op = KVL_OP(.group = group->handle, .user = (uintptr_t)slot);
	if (to_uint32(fields[KIND], "kind", &op->kind) ||
	    to_uint64(fields[BYTES], "the number of bytes", &op->bytes) ||
	    to_uint32(fields[DTYPE], "dtype", &op->dtype) ||
	    to_uint32(fields[REDUCE], "reduce", &op->reduce) ||
	    to_int32(fields[PEER], "the member",
		     op->kind == KVL_OP_GROUP_BROADCAST ? &op->root : &op->peer) ||
	    to_uint32(fields[TAG], "tag", &op->tag) || (has_device && read_device(fields, op)))
		return -1;
	op->flags = op->kind & KVL_OP_UNTIMED;
	op->kind &= ~KVL_OP_UNTIMED;
	if (op->kind == KVL_OP_ALLTOALL)
		return read_blocks(group, fields, op);
	if (op->kind == KVL_OP_GROUP_RECEIVE) {
		slot->is_receive = true;
		op->received = &slot->received;
	}
	if (to_address(fields[SRC], &src))
		return -1;
	op->src = src;
	return to_address(fields[DST], &op->dst);
}

static void free_blocks(const struct kvl_op *ops, Py_ssize_t count)
{
	for (Py_ssize_t i = 0; i < count; i++) {
		if (ops[i].kind == KVL_OP_ALLTOALL) {
			PyMem_Free((void *)(uintptr_t)ops[i].src);
			PyMem_Free(ops[i].dst);
		}
	}
}

/* With no owner, the caller keeps the buffers, and waits at once. */
static struct request *submit(struct group *group, PyObject *owner, PyObject *const *tuples,
			      Py_ssize_t count)
{
	struct request *request = request_new(group->node, count);
	struct kvl_op one = {0}, *ops = &one;
	int status = 0;

	if (!request || !count)
		return request;
	Py_INCREF((PyObject *)group);
	Py_XINCREF(owner);
	request->group = group;
	request->owner = owner;
	if (!owner)
		request->by_handle = request->observed = true;
	if (count > 1 && !(ops = PyMem_Calloc((size_t)count, sizeof(*ops)))) {
		Py_DECREF(request);
		return (struct request *)PyErr_NoMemory();
	}
	for (Py_ssize_t i = 0; i < count && !status; i++)
		status = read_op(&request->slots[i], tuples[i], &ops[i]);
	if (status || check_open(group) || request_submit(request, ops, !owner))
		Py_CLEAR(request);
	free_blocks(ops, count);
	if (ops != &one)
		PyMem_Free(ops);
	return request;
}

static PyObject *group_start(struct group *group, PyObject *const *args, Py_ssize_t count)
{
	if (!count) {
		PyErr_BadArgument();
		return NULL;
	}
	progress_collect(group->node);
	return (PyObject *)submit(group, args[0], args + 1, count - 1);
}

static PyObject *group_run(struct group *group, PyObject *const *ops, Py_ssize_t count)
{
	struct request *request = submit(group, NULL, ops, count);
	PyObject *result = request ? request_complete(request, NULL) : NULL;

	if (result) {
		Py_DECREF(result);
		result = count ? slot_received(&request->slots[count - 1]) : none_unless(0);
	}
	Py_XDECREF((PyObject *)request);
	return result;
}

/* ---- The group's own calls ------------------------------------------------------------------ */

static PyObject *group_set_timeout(struct group *group, PyObject *number)
{
	long long timeout_ms = PyLong_AsLongLong(number);

	if (PyErr_Occurred() || check_open(group))
		return NULL;

	int status = kvl_group_set_timeout(group->handle, timeout_ms);

	return status ? fail(status, "%s", kvl_error()) : none_unless(0);
}

static PyObject *group_transport(struct group *group, PyObject *number)
{
	int32_t member;

	if (to_int32(number, "member", &member) || check_open(group))
		return NULL;
	if (member < 0 || (size_t)member >= group->size)
		return fail(-EINVAL, "member is %d, but group \"%U\" has ranks 0 to %zu", member,
			    group->name, group->size - 1);
	return Py_BuildValue("z", kvl_group_transport(group->handle, member));
}

static PyObject *group_usable(struct group *group, PyObject *Py_UNUSED(args))
{
	return PyBool_FromLong(is_open(group) && !group->closing && !group->node->closing);
}

void group_abort_with(struct group *group, const char *reason)
{
	if (!is_open(group))
		return;
	group->failure_raised = true;
	kvl_group_abort(group->handle, *reason ? reason : NULL);
}

static PyObject *group_abort(struct group *group, PyObject *reason)
{
	PyObject *text = PyUnicode_AsEncodedString(reason, "utf-8", "backslashreplace");

	if (!text)
		return NULL;
	group_abort_with(group, PyBytes_AsString(text));
	Py_DECREF(text);
	Py_RETURN_NONE;
}

static struct request *oldest_request(const struct group *group)
{
	struct request *request = group->node->oldest;

	while (request && request->group != group)
		request = request->newer;
	return request;
}

static void close_handle(struct group *group)
{
	if (is_open(group))
		kvl_group_close(group->handle); /* it fails only while ops are pending */
	group->handle = NULL;
}

static PyObject *group_close(struct group *group, PyObject *Py_UNUSED(args))
{
	struct request *request;

	group->closing = true;
	while (is_open(group) && (request = oldest_request(group))) {
		Py_INCREF((PyObject *)request);

		int status = request_await_or_abort(request, "in close");

		Py_DECREF(request);
		if (status)
			return NULL;
	}
	close_handle(group);
	Py_RETURN_NONE;
}

/* Each request holds its group, so nothing is pending here. */
static void group_dealloc(struct group *group)
{
	close_handle(group);
	Py_DECREF(group->name);
	Py_DECREF(group->node);
	free_object(group);
}

static PyMethodDef group_methods[] = {
	METHOD("abort", group_abort, METH_O),
	METHOD("close", group_close, METH_NOARGS),
	METHOD("run", group_run, METH_FASTCALL),
	METHOD("set_timeout", group_set_timeout, METH_O),
	METHOD("start", group_start, METH_FASTCALL),
	METHOD("transport", group_transport, METH_O),
	METHOD("usable", group_usable, METH_NOARGS),
	{0},
};

static PyType_Slot group_slots[] = {
	{Py_tp_new, refuse_new},
	{Py_tp_dealloc, group_dealloc},
	{Py_tp_methods, group_methods},
	{0},
};

PyType_Spec group_type_spec = {TYPE("Group", struct group), .slots = group_slots};
