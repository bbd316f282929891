/* A table of an exported file. It closes with its last reference, so never beside another call. */
#include "core.h"

struct exported {
	PyObject ob_base;
	kvl_export *handle;
};

static PyObject *none_or_failure(int status)
{
	return status ? fail(status, "%s", kvl_error()) : none_unless(0);
}

static PyObject *export_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
	const char *path, *name;
	int status;

	if (!PyArg_ParseTuple(args, "yz:ExportedTable", &path, &name))
		return NULL;

	struct exported *table = (struct exported *)PyType_GenericAlloc(type, 0);

	if (!table)
		return NULL;
	WITHOUT_GIL(status = kvl_export_open(path, name, &table->handle));
	if (!status)
		return (PyObject *)table;
	Py_DECREF(table);
	return none_or_failure(status);
}

static void export_dealloc(struct exported *table)
{
	kvl_export_close(table->handle);
	free_object(table);
}

static PyObject *export_apply(struct exported *table, PyObject *args)
{
	const char *path;
	int status;

	if (!PyArg_ParseTuple(args, "y:apply", &path))
		return NULL;
	WITHOUT_GIL(status = kvl_export_apply(table->handle, path));
	return none_or_failure(status);
}

static PyObject *export_describe(struct exported *table, PyObject *Py_UNUSED(args))
{
	struct kvl_export_info info = {.size = sizeof(info)};

	kvl_export_describe(table->handle, &info);

	PyObject *shape = PyTuple_New((Py_ssize_t)info.dimensions);

	for (size_t i = 0; shape && i < info.dimensions; i++) {
		PyObject *size = PyLong_FromUnsignedLongLong(info.shape[i]);

		PyTuple_SetItem(shape, i, size);
		if (!size)
			Py_CLEAR(shape);
	}
	return Py_BuildValue("sNsK", info.name, shape, dtype_name(info.dtype),
			     (unsigned long long)info.step);
}

static PyObject *pull_into(struct exported *table, const Py_buffer *ids, PyObject *array,
			   PyObject *name, uint8_t *stored)
{
	const struct subject subject = {.argument = "dst", .op = "pull", .key = name};
	struct kvl_export_info info = {.size = sizeof(info)};
	struct view dst = {0};
	PyObject *result = NULL;
	int status;

	kvl_export_describe(table->handle, &info);
	if (!view_open_on_host(&dst, array, true, &subject) &&
	    !view_check_dtype(&dst, info.dtype, &subject)) {
		WITHOUT_GIL(status = kvl_export_pull(table->handle, ids->buf,
						     (size_t)ids->len / sizeof(uint64_t), dst.data,
						     dst.bytes, stored));
		result = none_or_failure(status);
	}
	view_close(&dst);
	return result;
}

/* Gives a byte for each id, which says whether its row is stored. */
static PyObject *export_pull(struct exported *table, PyObject *args)
{
	PyObject *array, *name;
	Py_buffer ids;

	if (!PyArg_ParseTuple(args, "y*OU:pull", &ids, &array, &name))
		return NULL;

	PyObject *stored = PyBytes_FromStringAndSize(NULL, ids.len / (Py_ssize_t)sizeof(uint64_t));
	PyObject *done =
		stored ? pull_into(table, &ids, array, name, (uint8_t *)PyBytes_AsString(stored))
		       : NULL;

	PyBuffer_Release(&ids);
	if (!done)
		Py_CLEAR(stored);
	Py_XDECREF(done);
	return stored;
}

static PyMethodDef export_methods[] = {
	METHOD("apply", export_apply, METH_VARARGS),
	METHOD("describe", export_describe, METH_NOARGS),
	METHOD("pull", export_pull, METH_VARARGS),
	{0},
};

static PyType_Slot export_slots[] = {
	{Py_tp_new, export_new},
	{Py_tp_dealloc, export_dealloc},
	{Py_tp_methods, export_methods},
	{0},
};

PyType_Spec export_type_spec = {TYPE("Export", struct exported), .slots = export_slots};
