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

static int to_count(PyObject *number, const char *what, uint32_t *count)
{
	int32_t value;

	if (to_int32(number, what, &value))
		return -1;
	if (value < 0) {
		fail(-EINVAL, "%s is %d, but must be 0 or more", what, value);
		return -1;
	}
	*count = (uint32_t)value;
	return 0;
}

static int read_spec(PyObject *args, struct kvl_key_spec *spec, PyObject **shape)
{
	PyObject *count, *staleness, *seed, *expire_after, *admit_after;

	return !PyArg_ParseTuple(args, "IsOIIIIOIddOOOO!:declare", &spec->flags, &spec->name,
				 &count, &spec->dtype, &spec->mode, &spec->reduce, &spec->update,
				 &staleness, &spec->compression, &spec->threshold,
				 &spec->init_range, &seed, &expire_after, &admit_after,
				 &PyTuple_Type, shape) ||
	       to_uint64(count, "the number of elements", &spec->count) ||
	       to_uint64(seed, "seed", &spec->seed) ||
	       to_count(staleness, "staleness", &spec->staleness) ||
	       to_count(expire_after, "expire_after", &spec->expire_after) ||
	       to_count(admit_after, "admit_after", &spec->admit_after);
}

static int read_shape(PyObject *shape, uint64_t sizes[MAX_DIMENSIONS], struct kvl_key_spec *spec)
{
	spec->shape = sizes;
	spec->dimensions = (uint64_t)PyTuple_Size(shape); /* the library refuses too many */
	for (size_t i = 0; i < Py_MIN(spec->dimensions, MAX_DIMENSIONS); i++)
		if (to_uint64(PyTuple_GetItem(shape, i), "a size", &sizes[i]))
			return -1;
	return 0;
}

PyObject *node_declare(struct node *node, PyObject *args)
{
	struct kvl_key_spec *spec = KVL_KEY();
	uint64_t sizes[MAX_DIMENSIONS];
	PyObject *shape;

	if (read_spec(args, spec, &shape) || read_shape(shape, sizes, spec))
		return NULL;

	struct key *key = (struct key *)PyType_GenericAlloc(key_type, 0);

	if (!key)
		return NULL;
	key->node = node;
	key->name = PyTuple_GetItem(args, 1);
	key->count = spec->count;
	key->dtype = spec->dtype;
	key->table = spec->flags & KVL_KEY_TABLE;
	Py_INCREF((PyObject *)key->node);
	Py_INCREF(key->name);
	if (node_run_op(node, NULL,
			KVL_OP(.kind = KVL_OP_DECLARE, .src = spec, .dst = &key->handle),
			"in declare"))
		Py_CLEAR(key);
	return (PyObject *)key;
}

PyObject *node_drop(struct node *node, PyObject *args)
{
	struct kvl_op op = KVL_OP(.kind = KVL_OP_DROP);

	return none_unless(!PyArg_ParseTuple(args, "s:drop", &op.name) ||
			   node_run_op(node, NULL, op, "in drop"));
}

static PyObject *key_undeclare(struct key *key, PyObject *Py_UNUSED(args))
{
	const struct kvl_op op = KVL_OP(.kind = KVL_OP_UNDECLARE, .key = key->handle);

	if (key->calls)
		return fail(-EBUSY, "another thread is starting an op on key \"%U\"", key->name);
	if (key_check(key))
		return NULL;
	key->handle = NULL;

	int status = node_run_op(key->node, NULL, op, "in undeclare");

	if (status && status != -EINTR) /* it was refused */
		key->handle = op.key;
	return none_unless(status);
}

static PyObject *key_set_updater(struct key *key, PyObject *args)
{
	struct kvl_updater *updater = KVL_UPDATER();
	int pytorch, nesterov, decoupled_decay;

	if (!PyArg_ParseTuple(args, "pppIzdddddddddddd:set_updater", &pytorch, &nesterov,
			      &decoupled_decay, &updater->kind, &updater->name,
			      &updater->learning_rate, &updater->weight_decay, &updater->rescale,
			      &updater->clip, &updater->momentum, &updater->beta1, &updater->beta2,
			      &updater->epsilon, &updater->initial_accumulator, &updater->l1,
			      &updater->l2, &updater->beta))
		return NULL;
	updater->flags = (pytorch ? KVL_UPDATER_PYTORCH : 0) |
			 (nesterov ? KVL_UPDATER_NESTEROV : 0) |
			 (decoupled_decay ? KVL_UPDATER_DECOUPLED_DECAY : 0);
	progress_collect(key->node);
	return (PyObject *)node_start_op(key->node, key,
					 KVL_OP(.kind = KVL_OP_SET_UPDATER, .src = updater));
}

static PyObject *get_number(struct key *key, uint32_t kind, const char *where)
{
	uint64_t number = 0;

	if (node_run_op(key->node, key, KVL_OP(.kind = kind, .dst = &number), where))
		return NULL;
	return PyLong_FromUnsignedLongLong(number);
}

static PyObject *key_steps(struct key *key, PyObject *Py_UNUSED(args))
{
	return get_number(key, KVL_OP_GET_STEPS, "in steps");
}

static PyObject *key_table_step(struct key *key, PyObject *Py_UNUSED(args))
{
	return get_number(key, KVL_OP_GET_TABLE_STEP, "in table_step");
}

static PyObject *key_count(struct key *key, PyObject *Py_UNUSED(args))
{
	return get_number(key, KVL_OP_COUNT_ROWS, "in count");
}

static PyObject *key_set_steps(struct key *key, PyObject *number)
{
	uint64_t steps;
	const struct kvl_op op = KVL_OP(.kind = KVL_OP_SET_STEPS, .src = &steps);

	return none_unless(to_uint64(number, "steps", &steps) ||
			   node_run_op(key->node, key, op, "in set_steps"));
}

static PyObject *key_scan(struct key *key, PyObject *args)
{
	unsigned long long since, cursor;
	unsigned kind;
	Py_buffer page;

	if (!PyArg_ParseTuple(args, "IKKw*:scan", &kind, &since, &cursor, &page))
		return NULL;

	const struct kvl_op op =
		KVL_OP(.kind = kind, .src = kind == KVL_OP_SCAN_ROWS ? NULL : &since,
		       .offset = cursor, .dst = page.buf, .bytes = (uint64_t)page.len);
	int status = node_run_op(key->node, key, op, "in a scan");

	PyBuffer_Release(&page);
	return none_unless(status);
}

static PyObject *key_clear(struct key *key, PyObject *Py_UNUSED(args))
{
	return none_unless(
		node_run_op(key->node, key, KVL_OP(.kind = KVL_OP_CLEAR_ROWS), "in clear"));
}

/* As in C, a key outlives its handles: other workers may declare it later. */
static void key_dealloc(struct key *key)
{
	Py_DECREF(key->name);
	Py_DECREF(key->node);
	free_object(key);
}

static PyMethodDef key_methods[] = {
	METHOD("clear", key_clear, METH_NOARGS),
	METHOD("count", key_count, METH_NOARGS),
	METHOD("scan", key_scan, METH_VARARGS),
	METHOD("set_steps", key_set_steps, METH_O),
	METHOD("steps", key_steps, METH_NOARGS),
	METHOD("set_updater", key_set_updater, METH_VARARGS),
	METHOD("table_step", key_table_step, METH_NOARGS),
	METHOD("undeclare", key_undeclare, METH_NOARGS),
	{0},
};

static PyType_Slot key_slots[] = {
	{Py_tp_new, refuse_new},
	{Py_tp_dealloc, key_dealloc},
	{Py_tp_methods, key_methods},
	{0},
};

PyType_Spec key_type_spec = {TYPE("Key", struct key), .slots = key_slots};
