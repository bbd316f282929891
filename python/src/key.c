/* One declaration of a key. */
#include "core.h"

enum { MAX_DIMENSIONS = 64 };

int key_check(const struct key *key)
{
	if (key->handle)
		return 0;
	fail(-EINVAL, "key \"%U\" was undeclared", key->name);
	return -1;
}

static int read_spec(PyObject *args, struct kvl_key_spec *spec, PyObject **shape)
{
	PyObject *count, *staleness, *seed;
	int32_t bound;

	if (!PyArg_ParseTuple(args, "IsOIIIIOIddOO!:declare", &spec->flags, &spec->name, &count,
			      &spec->dtype, &spec->mode, &spec->reduce, &spec->update, &staleness,
			      &spec->compression, &spec->threshold, &spec->init_range, &seed,
			      &PyTuple_Type, shape) ||
	    to_uint64(count, "the number of elements", &spec->count) ||
	    to_uint64(seed, "seed", &spec->seed) || to_int32(staleness, "staleness", &bound))
		return -1;
	if (bound < 0) {
		fail(-EINVAL, "staleness is %d, but must be 0 or more", bound);
		return -1;
	}
	spec->staleness = (uint32_t)bound;
	return 0;
}

static int read_shape(PyObject *shape, uint64_t sizes[MAX_DIMENSIONS], struct kvl_key_spec *spec)
{
	spec->shape = sizes;
	spec->dimensions = (uint64_t)PyTuple_GET_SIZE(shape); /* the library refuses too many */
	for (size_t i = 0; i < Py_MIN(spec->dimensions, MAX_DIMENSIONS); i++)
		if (to_uint64(PyTuple_GET_ITEM(shape, i), "a size", &sizes[i]))
			return -1;
	return 0;
}

PyObject *node_declare(struct node *node, PyObject *args)
{
	struct kvl_key_spec *spec = KVL_KEY();
	uint64_t sizes[MAX_DIMENSIONS];
	PyObject *shape;
	int status;

	if (read_spec(args, spec, &shape) || read_shape(shape, sizes, spec))
		return NULL;

	struct key *key = (struct key *)key_type.tp_alloc(&key_type, 0);

	if (!key)
		return NULL;
	key->node = node;
	key->name = PyTuple_GET_ITEM(args, 1);
	key->count = spec->count;
	key->dtype = spec->dtype;
	key->table = spec->flags & KVL_KEY_TABLE;
	Py_INCREF(key->node);
	Py_INCREF(key->name);
	if (!node_enter(node)) {
		WITHOUT_GIL(status = kvl_declare(node->handle, spec, &key->handle));
		node_leave(node);
		if (!status)
			return (PyObject *)key;
		node_fail(node, status, kvl_error());
	}
	Py_DECREF(key);
	return NULL;
}

PyObject *node_drop(struct node *node, PyObject *args)
{
	const char *name;
	int status;

	if (!PyArg_ParseTuple(args, "s:drop", &name) || node_enter(node))
		return NULL;
	WITHOUT_GIL(status = kvl_drop(node->handle, name));
	return node_finish(node, status);
}

static PyObject *key_undeclare(struct key *key, PyObject *Py_UNUSED(args))
{
	kvl_key *handle = key->handle;
	int status;

	if (key->calls)
		return fail(-EBUSY, "another thread is starting an op on key \"%U\"", key->name);
	if (key_check(key) || node_enter(key->node))
		return NULL;
	key->handle = NULL;
	WITHOUT_GIL(status = kvl_undeclare(handle));
	if (status == -EBUSY)
		key->handle = handle;
	return node_finish(key->node, status);
}

static int start_updater(struct key *key, const struct kvl_updater *updater,
			 struct request *request)
{
	struct node *node = key->node;
	int status;

	if (key_check(key) || node_enter(node))
		return -1;
	key->calls++;
	WITHOUT_GIL(status = kvl_set_updater(key->handle, updater, &request->handle));
	key->calls--;
	node_leave(node);
	if (status) {
		node_fail(node, status, kvl_error());
		return -1;
	}
	progress_add(request);
	return PyList_Append(node->updating, (PyObject *)request);
}

static PyObject *key_set_updater(struct key *key, PyObject *args)
{
	struct kvl_updater *updater = KVL_UPDATER();
	int pytorch;

	if (!PyArg_ParseTuple(args, "pIzdddddddd:set_updater", &pytorch, &updater->kind,
			      &updater->name, &updater->learning_rate, &updater->weight_decay,
			      &updater->rescale, &updater->clip, &updater->momentum,
			      &updater->beta1, &updater->beta2, &updater->epsilon))
		return NULL;
	updater->flags = pytorch ? KVL_UPDATER_PYTORCH : 0;
	progress_collect(key->node);

	struct request *request = request_new(key->node, 1);

	if (request && start_updater(key, updater, request))
		Py_CLEAR(request);
	return (PyObject *)request;
}

/* These block, and so are for a thread that Ctrl-C needn't reach. */
static int key_enter(struct key *key)
{
	if (key_check(key) || node_enter(key->node))
		return -1;
	key->calls++;
	return 0;
}

static PyObject *key_finish(struct key *key, int status)
{
	key->calls--;
	return node_finish(key->node, status);
}

/* Gives what Py_BuildValue makes of the numbers, unless the call failed. */
static PyObject *key_finish_with(struct key *key, int status, const char *format, uint64_t first,
				 uint64_t second)
{
	PyObject *none = key_finish(key, status);

	Py_XDECREF(none);
	return none ? Py_BuildValue(format, (unsigned long long)first, (unsigned long long)second)
		    : NULL;
}

static PyObject *key_steps(struct key *key, PyObject *Py_UNUSED(args))
{
	uint64_t steps = 0;
	int status;

	if (key_enter(key))
		return NULL;
	WITHOUT_GIL(status = kvl_get_steps(key->handle, &steps));
	return key_finish_with(key, status, "K", steps, 0);
}

static PyObject *key_set_steps(struct key *key, PyObject *number)
{
	uint64_t steps;
	int status;

	if (to_uint64(number, "steps", &steps) || key_enter(key))
		return NULL;
	WITHOUT_GIL(status = kvl_set_steps(key->handle, steps));
	return key_finish(key, status);
}

static PyObject *key_scan(struct key *key, PyObject *args)
{
	PyObject *result = NULL;
	unsigned long long start;
	Py_buffer ids;
	int status;

	if (!PyArg_ParseTuple(args, "Kw*:scan", &start, &ids))
		return NULL;

	uint64_t cursor = start;
	size_t count = (size_t)ids.len / sizeof(uint64_t);

	if (!key_enter(key)) {
		WITHOUT_GIL(status = kvl_scan_rows(key->handle, &cursor, ids.buf, &count));
		result = key_finish_with(key, status, "KK", cursor, count);
	}
	PyBuffer_Release(&ids);
	return result;
}

static PyObject *key_clear(struct key *key, PyObject *Py_UNUSED(args))
{
	int status;

	if (key_enter(key))
		return NULL;
	WITHOUT_GIL(status = kvl_clear_rows(key->handle));
	return key_finish(key, status);
}

/* As in C, a key outlives its handles: other workers may declare it later. */
static void key_dealloc(struct key *key)
{
	Py_DECREF(key->name);
	Py_DECREF(key->node);
	Py_TYPE(key)->tp_free(key);
}

static PyMethodDef key_methods[] = {
	METHOD("clear", key_clear, METH_NOARGS),
	METHOD("scan", key_scan, METH_VARARGS),
	METHOD("set_steps", key_set_steps, METH_O),
	METHOD("steps", key_steps, METH_NOARGS),
	METHOD("set_updater", key_set_updater, METH_VARARGS),
	METHOD("undeclare", key_undeclare, METH_NOARGS),
	{0},
};

PyTypeObject key_type = {TYPE("Key", struct key, key_dealloc), .tp_methods = key_methods};
