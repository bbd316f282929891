/* Ops on objects, and a version that is held open. kvlane/_objects.py builds the calls from them.
 */
#include "core.h"

/*
 * TARGET is a name, or an Object to read. DATA is an array or a list of them, or None to get LIMIT
 * bytes at most into a new bytes object. A wait has its version in START, and its timeout in LIMIT.
 */
enum field { KIND, TARGET, DATA, START, LIMIT, FIELDS };
enum { KIND_BITS = 0xff };

struct object {
	PyObject ob_base;
	struct node *node;
	kvl_object *handle; /* NULL once closed, and stale once the node is */
	PyObject *name;
	bool closing;
};

static int to_name(PyObject *name, const char *what, const char **text)
{
	if (!PyUnicode_Check(name)) {
		PyObject *type = name_of_type(name);

		if (type)
			PyErr_Format(PyExc_TypeError, "%s must be a str, not %S", what, type);
		Py_XDECREF(type);
		return -1;
	}
	if (PyArg_Parse(name, "s", text))
		return 0;
	if (PyErr_ExceptionMatches(PyExc_ValueError)) {
		PyErr_Clear();
		fail(-EINVAL, "%s is %.300R, but must be UTF-8 with no control characters", what,
		     name);
	}
	return -1;
}

/* ---- From a tuple to an op ------------------------------------------------------------------- */

static bool is_read(const struct kvl_op *op)
{
	return op->kind == KVL_OP_GET || op->kind == KVL_OP_OBJECT_READ;
}

static int open_part(struct view *view, PyObject *array, struct kvl_op *op,
		     const struct subject *subject)
{
	if (view_open(view, array, is_read(op), subject) ||
	    view_check_no_pointers(view, array, subject))
		return -1;
	if (!view->on_device || !view->bytes)
		return 0;
	if (view->stream && op->stream && view->stream != op->stream)
		return complain(subject,
				"has arrays of different CUDA streams, and an op follows one");
	op->on_device = is_read(op) ? KVL_DST_ON_DEVICE : KVL_SRC_ON_DEVICE;
	op->stream = view->stream ? view->stream : op->stream;
	return 0;
}

static int open_parts(struct object_slot *own, PyObject *arrays, struct kvl_op *op,
		      const struct subject *subject)
{
	size_t count = (size_t)PyTuple_Size(arrays);

	if (count > UINT32_MAX)
		return complain(subject, "has more than 2**32 - 1 arrays");
	own->views = PyMem_Calloc(count, sizeof(*own->views));
	if (is_read(op))
		own->rooms = PyMem_Calloc(count, sizeof(*own->rooms));
	else
		own->parts = PyMem_Calloc(count, sizeof(*own->parts));
	if (!own->views || (!own->rooms && !own->parts)) {
		PyErr_NoMemory();
		return -1;
	}
	own->view_count = op->part_count = (uint32_t)count;
	for (size_t i = 0; i < count; i++)
		if (open_part(&own->views[i], PyTuple_GetItem(arrays, (Py_ssize_t)i), op, subject))
			return -1;
	return 0;
}

static int open_data(struct slot *slot, PyObject *data, struct kvl_op *op)
{
	const struct subject subject = {.argument = is_read(op) ? "out" : "data",
					.op = op->kind == KVL_OP_PUT   ? "put"
					      : op->kind == KVL_OP_GET ? "get"
								       : "read",
					.key = slot->object.name,
					.of_object = true};

	/* A DeviceArray is a tuple too. */
	if (!PyList_Check(data) && !PyTuple_CheckExact(data)) {
		struct view *view = is_read(op) ? &slot->dst : &slot->src;
		int status = open_part(view, data, op, &subject);

		op->bytes = view->bytes;
		return status;
	}

	PyObject *arrays = PySequence_Tuple(data); /* an exporter could change a list */
	int status = arrays ? open_parts(&slot->object, arrays, op, &subject) : -1;

	Py_XDECREF(arrays);
	return status;
}

static int make_bytes(struct slot *slot, PyObject *limit, struct kvl_op *op)
{
	struct object_slot *own = &slot->object;

	if (to_uint64(limit, "nbytes", &op->bytes))
		return -1;
	own->result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)Py_MIN(op->bytes, INT64_MAX));
	if (!own->result)
		return -1;
	slot->dst.data = PyBytes_AsString(own->result);
	own->length = slot->dst.bytes = op->bytes;
	own->may_not_fit = op->kind == KVL_OP_GET && !(op->flags & KVL_OP_RANGE);
	if (op->kind == KVL_OP_GET)
		op->length = &own->length;
	return 0;
}

static int make_object(struct slot *slot)
{
	struct object *object = (struct object *)PyType_GenericAlloc(object_type, 0);

	if (!object)
		return -1;
	object->node = slot->request->node;
	object->name = slot->object.name;
	Py_INCREF((PyObject *)object->node);
	Py_INCREF(object->name);
	slot->object.result = (PyObject *)object;
	slot->dst.data = (void *)&object->handle;
	return 0;
}

static int read_target(struct object_slot *own, PyObject *target, struct kvl_op *op)
{
	if (op->kind != KVL_OP_OBJECT_READ) {
		if (to_name(target, "an object's name", &op->name))
			return -1;
		own->name = target;
		op->info = &own->info;
	} else if (Py_IS_TYPE(target, object_type)) {
		Py_INCREF(target);
		own->source = (struct object *)target;
		own->name = own->source->name;
	} else {
		PyErr_BadArgument();
		return -1;
	}
	Py_INCREF(own->name);
	return 0;
}

static int read_op(struct slot *slot, PyObject *tuple, struct kvl_op *op)
{
	PyObject *fields[FIELDS];
	int32_t kind;

	if (unpack_tuple(tuple, fields, FIELDS) || to_int32(fields[KIND], "kind", &kind))
		return -1;
	*op = KVL_OP(.kind = (uint32_t)kind & KIND_BITS, .flags = (uint32_t)kind & KVL_OP_RANGE,
		     .user = (uintptr_t)slot);
	slot->object.may_be_missing = kind & OBJECT_MAY_BE_MISSING;
	if (read_target(&slot->object, fields[TARGET], op))
		return -1;
	switch (op->kind) {
	case KVL_OP_PUT:
		return open_data(slot, fields[DATA], op);
	case KVL_OP_GET:
	case KVL_OP_OBJECT_READ:
		if (to_uint64(fields[START], "offset", &op->offset))
			return -1;
		return fields[DATA] == Py_None ? make_bytes(slot, fields[LIMIT], op)
					       : open_data(slot, fields[DATA], op);
	case KVL_OP_AWAIT_VERSION:
		slot->request->is_version_wait = request_size(slot->request) == 1;
		return to_uint64(fields[START], "the version", &op->version) ||
		       to_int32(fields[LIMIT], "timeout", &op->timeout_ms);
	case KVL_OP_OBJECT_OPEN:
		return make_object(slot);
	default:
		return 0;
	}
}

/* Reading an array can run any Python code, so handles and addresses are taken only after that. */
static int take_handles(const struct slot *slot, struct kvl_op *op)
{
	const struct node *node = slot->request->node;
	const struct object_slot *own = &slot->object;

	if (own->source && own->source->closing) {
		fail(-EINVAL, "this version of object \"%U\" was closed", own->name);
		return -1;
	}
	op->object = own->source ? own->source->handle : NULL;
	for (uint32_t i = 0; i < own->view_count; i++) {
		void *data = memory_address(node, &own->views[i]);

		if (own->rooms)
			own->rooms[i] = (struct kvl_room){data, own->views[i].bytes};
		else
			own->parts[i] = (struct kvl_part){data, own->views[i].bytes};
	}
	op->src = own->view_count ? own->parts : memory_address(node, &slot->src);
	op->dst = own->view_count ? own->rooms : memory_address(node, &slot->dst);
	return 0;
}

static struct request *submit(struct node *node, PyObject *const *tuples, Py_ssize_t count,
			      bool blocks)
{
	struct kvl_op one, *ops = &one;
	int status = 0;

	progress_collect(node);

	struct request *request = request_new(node, count);

	if (!request || !count)
		return request;
	request->is_on_objects = true;
	request->observed = blocks;
	if (count > 1 && !(ops = PyMem_Calloc((size_t)count, sizeof(*ops)))) {
		Py_DECREF(request);
		return (struct request *)PyErr_NoMemory();
	}
	for (Py_ssize_t i = 0; i < count && !status; i++)
		status = read_op(&request->slots[i], tuples[i], &ops[i]);
	for (Py_ssize_t i = 0; i < count && !status; i++)
		status = take_handles(&request->slots[i], &ops[i]);
	/* A handle is the cheapest way to wait, but gives only one status. */
	request->by_handle |= blocks && count == 1 && !request->is_version_wait;
	if (status || request_submit(request, ops, blocks))
		Py_CLEAR(request);
	if (ops != &one)
		PyMem_Free(ops);
	if (request && request->is_version_wait &&
	    node->closing) /* another thread began to close */
		progress_abandon_waits(node, NULL);
	return request;
}

void object_slot_release_arrays(struct object_slot *own)
{
	struct view *views = own->views;
	uint32_t count = own->view_count;

	PyMem_Free(own->parts);
	PyMem_Free(own->rooms);
	own->parts = NULL;
	own->rooms = NULL;
	own->views = NULL;
	own->view_count = 0;
	for (uint32_t i = 0; i < count; i++)
		view_close(&views[i]);
	PyMem_Free(views);
	Py_CLEAR(own->source);
}

/* ---- Outcomes -------------------------------------------------------------------------------- */

bool object_slot_expects(const struct object_slot *own, int status)
{
	return (status == -ENOENT && own->may_be_missing) ||
	       (status == -ERANGE && own->may_not_fit);
}

static PyObject *result_of(const struct slot *slot)
{
	const struct object_slot *own = &slot->object;

	if (!own->result || slot->status)
		Py_RETURN_NONE;
	if (own->length < slot->dst.bytes)
		return PyBytes_FromStringAndSize(slot->dst.data, (Py_ssize_t)own->length);
	Py_INCREF(own->result);
	return own->result;
}

/* None for a name that was missing. Otherwise the name, the version, its size, and what was made.
 */
static PyObject *outcome_of(const struct slot *slot)
{
	const struct object_slot *own = &slot->object;

	if (slot->status == -ENOENT)
		Py_RETURN_NONE;
	return Py_BuildValue("OKKN", own->name, (unsigned long long)own->info.version,
			     (unsigned long long)own->info.bytes, result_of(slot));
}

PyObject *request_outcomes(struct request *request, PyObject *Py_UNUSED(unused))
{
	Py_ssize_t count = request->is_on_objects ? request_size(request) : 0;

	if (!request->done)
		return fail(-EINVAL, "the request hasn't ended");
	if (request->status)
		return request_fail(request);

	PyObject *outcomes = PyList_New(count);

	for (Py_ssize_t i = 0; outcomes && i < count; i++) {
		PyObject *outcome = outcome_of(&request->slots[i]);

		if (outcome)
			PyList_SetItem(outcomes, i, outcome);
		else
			Py_CLEAR(outcomes);
	}
	return outcomes;
}

/* ---- The node's calls ------------------------------------------------------------------------ */

PyObject *node_start_objects(struct node *node, PyObject *const *ops, Py_ssize_t count)
{
	return (PyObject *)submit(node, ops, count, false);
}

PyObject *node_run_objects(struct node *node, PyObject *const *ops, Py_ssize_t count)
{
	struct request *request = submit(node, ops, count, true);
	PyObject *outcomes = NULL;

	if (request && !request_await_or_abort(request, "in an operation on an object"))
		outcomes = request_outcomes(request, NULL);
	Py_XDECREF((PyObject *)request);
	return outcomes;
}

static PyObject *list_of_entries(const struct kvl_object_entry *entries, size_t count)
{
	PyObject *list = PyList_New((Py_ssize_t)count);

	for (size_t i = 0; list && i < count; i++) {
		PyObject *entry = Py_BuildValue("sKK", entries[i].name,
						(unsigned long long)entries[i].info.version,
						(unsigned long long)entries[i].info.bytes);

		if (entry)
			PyList_SetItem(list, (Py_ssize_t)i, entry);
		else
			Py_CLEAR(list);
	}
	return list;
}

PyObject *node_list_objects(struct node *node, PyObject *args)
{
	PyObject *prefix, *after, *list = NULL;
	const char *after_text;
	unsigned room;
	size_t count;
	struct kvl_op op = KVL_OP(.kind = KVL_OP_LIST, .length = &count);

	if (!PyArg_ParseTuple(args, "OOI:list_objects", &prefix, &after, &room) ||
	    to_name(prefix, "the prefix", &op.name) || to_name(after, "after", &after_text))
		return NULL;
	count = room;
	op.src = *after_text ? after_text : NULL;
	op.dst = PyMem_Malloc(count * sizeof(struct kvl_object_entry));
	if (!op.dst)
		return PyErr_NoMemory();
	if (!node_run_op(node, NULL, op, "in list"))
		list = list_of_entries(op.dst, count);
	PyMem_Free(op.dst);
	return list;
}

PyObject *node_object_usage(struct node *node, PyObject *Py_UNUSED(unused))
{
	struct kvl_object_usage usage;

	if (node_run_op(node, NULL, KVL_OP(.kind = KVL_OP_OBJECT_USAGE, .dst = &usage),
			"in object_usage"))
		return NULL;
	return Py_BuildValue("KKKKK", (unsigned long long)usage.objects,
			     (unsigned long long)usage.bytes, (unsigned long long)usage.held_bytes,
			     (unsigned long long)usage.memory_bytes,
			     (unsigned long long)usage.changes);
}

/* ---- A held version -------------------------------------------------------------------------- */

/* A node that closes lets go of its versions by itself. */
static bool is_held(const struct object *object)
{
	return object->handle && !object->node->closing &&
	       object->node->generation == fork_generation;
}

static struct request *pending_read(const struct object *object)
{
	struct request *request = object->node->newest;

	while (request && request->slots->object.source != object)
		request = request->older;
	return request;
}

static struct kvl_op take_close_op(struct object *object)
{
	const struct kvl_op op = KVL_OP(.kind = KVL_OP_OBJECT_CLOSE, .object = object->handle);

	object->handle = NULL;
	return op;
}

static PyObject *object_close(struct object *object, PyObject *Py_UNUSED(args))
{
	struct request *request;

	object->closing = true;
	while (is_held(object) && (request = pending_read(object))) {
		Py_INCREF((PyObject *)request);

		int status = request_await_or_abort(request, "in close");

		Py_DECREF(request);
		if (status)
			return NULL;
	}
	return none_unless(is_held(object) &&
			   node_run_op(object->node, NULL, take_close_op(object), "in close"));
}

static PyObject *object_usable(struct object *object, PyObject *Py_UNUSED(args))
{
	return PyBool_FromLong(is_held(object) && !object->closing);
}

/* Each read holds its object, so none is pending. Nobody can be told of a failure here. */
static void close_unseen(struct object *object)
{
	PyObject *type, *value, *traceback;
	bool failure_raised = object->node->failure_raised;

	PyErr_Fetch(&type, &value, &traceback);

	struct request *request = node_start_op(object->node, NULL, take_close_op(object));

	if (request)
		request->observed = true;
	else
		object->node->failure_raised = failure_raised;
	Py_XDECREF((PyObject *)request);
	PyErr_Restore(type, value, traceback);
}

static void object_dealloc(struct object *object)
{
	if (is_held(object))
		close_unseen(object);
	Py_DECREF(object->name);
	Py_DECREF(object->node);
	free_object(object);
}

static PyMethodDef object_methods[] = {
	METHOD("close", object_close, METH_NOARGS),
	METHOD("usable", object_usable, METH_NOARGS),
	{0},
};

static PyType_Slot object_slots[] = {
	{Py_tp_new, refuse_new},
	{Py_tp_dealloc, object_dealloc},
	{Py_tp_methods, object_methods},
	{0},
};

PyType_Spec object_type_spec = {TYPE("Object", struct object), .slots = object_slots};
