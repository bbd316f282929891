/* The live instances of a class. */
#include "core.h"

/*
 * The collector's list has what other threads are still building, and Python raises SystemError in
 * a thread whose unfinished tuple is referred to. No thread runs while this holds the list, as
 * nothing from there on runs Python code or makes an object that could start a collection.
 */
PyObject *instances_of(PyObject *Py_UNUSED(module), PyObject *args)
{
	PyTypeObject *type;

	if (!PyArg_ParseTuple(args, "O!", &PyType_Type, &type))
		return NULL;

	PyObject *gc = PyImport_ImportModule("gc");
	PyObject *found = gc ? PyList_New(0) : NULL;
	PyObject *all = found ? PyObject_CallMethod(gc, "get_objects", NULL) : NULL;
	Py_ssize_t count = all ? PyList_Size(all) : -1;
	int status = count < 0;

	for (Py_ssize_t i = 0; !status && i < count; i++) {
		PyObject *each = PyList_GetItem(all, i);

		if (PyObject_TypeCheck(each, type))
			status = PyList_Append(found, each);
	}
	Py_XDECREF(all);
	Py_XDECREF(gc);
	if (status)
		Py_CLEAR(found);
	return found;
}
