/* The module: its constants, its exceptions and its reading of numbers. */
#include "core.h"

struct word {
	const char *text;
	uint32_t value;
};

static const struct word dtypes[] = {
	{"float32", KVL_F32},   {"float64", KVL_F64}, {"float16", KVL_F16},
	{"bfloat16", KVL_BF16}, {"int32", KVL_I32},   {"int64", KVL_I64},
	{"int8", KVL_I8},       {"uint8", KVL_U8},    {NULL, 0},
};
static const struct word ops[] = {
	{"push", KVL_OP_PUSH},          {"pull", KVL_OP_PULL},
	{"pushpull", KVL_OP_PUSHPULL},  {"set", KVL_OP_SET},
	{"set_once", KVL_OP_SET_ONCE},  {"broadcast", KVL_OP_BROADCAST},
	{"delete", KVL_OP_DELETE_ROWS}, {NULL, 0},
};
static const struct word scans[] = {
	{"rows", KVL_OP_SCAN_ROWS},
	{"changes", KVL_OP_SCAN_CHANGES},
	{"deletions", KVL_OP_SCAN_DELETIONS},
	{NULL, 0},
};
static const struct word group_ops[] = {
	{"allreduce", KVL_OP_ALLREDUCE},
	{"reduce_scatter", KVL_OP_REDUCE_SCATTER},
	{"allgather", KVL_OP_ALLGATHER},
	{"broadcast", KVL_OP_GROUP_BROADCAST},
	{"alltoall", KVL_OP_ALLTOALL},
	{"barrier", KVL_OP_GROUP_BARRIER},
	{"send", KVL_OP_GROUP_SEND},
	{"recv", KVL_OP_GROUP_RECEIVE},
	{NULL, 0},
};
static const struct word object_ops[] = {
	{"put", KVL_OP_PUT},
	{"get", KVL_OP_GET},
	{"get_range", KVL_OP_GET | KVL_OP_RANGE},
	{"stat", KVL_OP_STAT},
	{"await", KVL_OP_AWAIT_VERSION},
	{"delete", KVL_OP_DELETE},
	{"open", KVL_OP_OBJECT_OPEN},
	{"read", KVL_OP_OBJECT_READ},
	{NULL, 0},
};
static const struct word updates[] = {
	{"assign", KVL_UPDATE_ASSIGN},
	{"add", KVL_UPDATE_ADD},
	{"sgd", KVL_UPDATE_SGD},
	{"adam", KVL_UPDATE_ADAM},
	{"adamw", KVL_UPDATE_ADAMW},
	{"adagrad", KVL_UPDATE_ADAGRAD},
	{"rowwise_adagrad", KVL_UPDATE_ROWWISE_ADAGRAD},
	{"ftrl", KVL_UPDATE_FTRL},
	{"custom", KVL_UPDATE_CUSTOM},
	{NULL, 0},
};
static const struct word modes[] = {{"sync", KVL_MODE_SYNC}, {"async", KVL_MODE_ASYNC}, {NULL, 0}};
static const struct word reductions[] = {
	{"sum", KVL_REDUCE_SUM}, {"mean", KVL_REDUCE_MEAN},       {"min", KVL_REDUCE_MIN},
	{"max", KVL_REDUCE_MAX}, {"product", KVL_REDUCE_PRODUCT}, {"and", KVL_REDUCE_AND},
	{"or", KVL_REDUCE_OR},   {"xor", KVL_REDUCE_XOR},         {NULL, 0},
};
static const struct word compressions[] = {
	{"none", KVL_COMPRESS_NONE},
	{"2bit", KVL_COMPRESS_2BIT},
	{"bf16", KVL_COMPRESS_BF16},
	{NULL, 0},
};
static const struct word planes[] = {
	{"master", KVL_OP_MASTER_COPY},
	{"state0", KVL_OP_STATE0},
	{"state1", KVL_OP_STATE1},
	{"row_state", KVL_OP_ROW_STATE},
	{NULL, 0},
};
static const struct word role_sets[] = {
	{"worker", KVL_WORKERS},
	{"server", KVL_SERVERS},
	{"scheduler", KVL_SCHEDULER},
	{NULL, 0},
};

unsigned fork_generation;
PyTypeObject *group_type, *key_type, *memory_type, *object_type, *request_type;
static PyObject *from_errno;

static const char *text_of(const struct word *word, uint32_t value)
{
	while (word->text && word->value != value)
		word++;
	return word->text;
}

const char *dtype_name(uint32_t dtype)
{
	return text_of(dtypes, dtype);
}

const char *op_name(uint32_t kind)
{
	return text_of(ops, kind);
}

/* Takes the reference to `message`, which is NULL if an exception is set already. */
static PyObject *raise_error(int status, PyObject *message, const char *scope)
{
	PyObject *error =
		message ? PyObject_CallFunction(from_errno, "iOs", -status, message, scope) : NULL;

	if (error)
		PyErr_SetObject((PyObject *)Py_TYPE(error), error);
	Py_XDECREF(error);
	Py_XDECREF(message);
	return NULL;
}

PyObject *fail(int status, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);

	PyObject *message = PyUnicode_FromFormatV(format, arguments);

	va_end(arguments);
	return raise_error(status, message, "node");
}

PyObject *fail_in_group(int status, const char *message)
{
	return raise_error(status, PyUnicode_FromFormat("%s", message),
			   ends_the_group(status) ? "group" : "node");
}

PyObject *fail_on_object(int status, const char *message)
{
	return raise_error(status, PyUnicode_FromFormat("%s", message), "object");
}

static int out_of_range(PyObject *number, const char *what, const char *range)
{
	PyErr_Clear();
	fail(-EINVAL, "%s is %S, but must be %s", what, number, range);
	return -1;
}

PyObject *refuse_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords))
{
	return PyErr_Format(PyExc_TypeError, "only a node makes instances of %R", type);
}

void free_object(void *object)
{
	PyTypeObject *type = Py_TYPE((PyObject *)object);

	PyObject_Free(object);
	Py_DECREF(type);
}

PyObject *name_of_type(PyObject *object)
{
	return PyObject_GetAttrString((PyObject *)Py_TYPE(object), "__name__");
}

int unpack_tuple(PyObject *tuple, PyObject **items, Py_ssize_t count)
{
	if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != count) {
		PyErr_BadArgument();
		return -1;
	}
	for (Py_ssize_t i = 0; i < count; i++)
		items[i] = PyTuple_GetItem(tuple, i);
	return 0;
}

int to_uint64(PyObject *number, const char *what, uint64_t *value)
{
	PyObject *index = PyNumber_Index(number);

	if (!index)
		return -1;
	*value = PyLong_AsUnsignedLongLong(index);
	Py_DECREF(index);
	return PyErr_Occurred() ? out_of_range(number, what, "0 to 2**64 - 1") : 0;
}

int to_int32(PyObject *number, const char *what, int32_t *value)
{
	Py_ssize_t clamped = PyNumber_AsSsize_t(number, NULL);

	if (clamped == -1 && PyErr_Occurred())
		return -1;
	*value = (int32_t)clamped;
	return *value == clamped ? 0 : out_of_range(number, what, "-2**31 to 2**31 - 1");
}

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
	return PyUnicode_FromString(kvl_version());
}

static PyObject *module_check_on_host(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct subject subject = {0};
	PyObject *array;

	if (!PyArg_ParseTuple(args, "Os", &array, &subject.argument) ||
	    check_on_host(array, &subject))
		return NULL;
	Py_RETURN_NONE;
}

static int add_words(PyObject *module, const char *name, const struct word *word)
{
	PyObject *words = PyDict_New();
	int status = words ? 0 : -1;

	for (; !status && word->text; word++) {
		PyObject *value = PyLong_FromUnsignedLong(word->value);

		status = value ? PyDict_SetItemString(words, word->text, value) : -1;
		Py_XDECREF(value);
	}
	if (!status)
		status = PyObject_SetAttrString(module, name, words);
	Py_XDECREF(words);
	return status;
}

/* The type lives as long as the process. */
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec)
{
	PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);

	return type && !PyModule_AddType(module, type) ? type : NULL;
}

static bool add_types(PyObject *module)
{
	return add_type(module, &node_type_spec) && add_type(module, &view_type_spec) &&
	       add_type(module, &export_type_spec) &&
	       (group_type = add_type(module, &group_type_spec)) &&
	       (key_type = add_type(module, &key_type_spec)) &&
	       (object_type = add_type(module, &object_type_spec)) &&
	       (request_type = add_type(module, &request_type_spec)) &&
	       (memory_type = (PyTypeObject *)PyType_FromSpec(&memory_type_spec));
}

static bool fill(PyObject *module)
{
	return add_types(module) &&
	       !(add_words(module, "GROUP_OPS", group_ops) ||
		 add_words(module, "COMPRESSIONS", compressions) ||
		 add_words(module, "DTYPES", dtypes) || add_words(module, "MODES", modes) ||
		 add_words(module, "OPS", ops) || add_words(module, "PLANES", planes) ||
		 add_words(module, "OBJECT_OPS", object_ops) ||
		 add_words(module, "REDUCTIONS", reductions) ||
		 add_words(module, "ROLE_SETS", role_sets) || add_words(module, "SCANS", scans) ||
		 add_words(module, "UPDATES", updates) ||
		 PyModule_AddIntConstant(module, "MAY_BE_MISSING", OBJECT_MAY_BE_MISSING) ||
		 PyModule_AddIntConstant(module, "UNTIMED", KVL_OP_UNTIMED) ||
		 PyModule_AddIntConstant(module, "KEY_MASTER_COPY", KVL_KEY_MASTER_COPY) ||
		 PyModule_AddIntConstant(module, "KEY_NEEDS_INIT", KVL_KEY_NEEDS_INIT) ||
		 PyModule_AddIntConstant(module, "KEY_TABLE", KVL_KEY_TABLE) ||
		 PyModule_AddIntConstant(module, "KEY_UNEVEN", KVL_KEY_UNEVEN));
}

static void count_fork(void)
{
	fork_generation++;
}

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void)
{
	static PyMethodDef functions[] = {
		METHOD("version", version, METH_NOARGS),
		METHOD("check_on_host", module_check_on_host, METH_VARARGS),
		METHOD("index_ids", index_ids, METH_VARARGS),
		METHOD("instances_of", instances_of, METH_VARARGS),
		METHOD("pack_bags", pack_bags, METH_VARARGS),
		METHOD("before_fork", memory_before_fork, METH_NOARGS),
		METHOD("after_fork_in_parent", memory_after_fork_in_parent, METH_NOARGS),
		METHOD("after_fork_in_child", memory_after_fork_in_child, METH_NOARGS),
		{0},
	};
	static PyModuleDef definition = {
		.m_base = PyModuleDef_HEAD_INIT,
		.m_name = "kvlane._core",
		.m_size = -1,
		.m_methods = functions,
	};
	PyObject *errors = PyImport_ImportModule("kvlane._errors");

	from_errno = errors ? PyObject_GetAttrString(errors, "from_errno") : NULL;
	Py_XDECREF(errors);
	if (!from_errno)
		return NULL;
	if (pthread_atfork(NULL, NULL, count_fork))
		return PyErr_NoMemory();

	PyObject *module = PyModule_Create(&definition);

	if (module && !fill(module))
		Py_CLEAR(module);
	return module;
}
