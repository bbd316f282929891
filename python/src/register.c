/* Node.register. The node holds a view of each array, so that its memory stays where it is. */
#include "core.h"

static const char registration[] = "kvlane.registration";

static void free_view(PyObject *holder)
{
	struct view *view = PyCapsule_GetPointer(holder, registration);

	view_close(view);
	PyMem_Free(view);
}

static PyObject *hold(PyObject *array, struct view **view)
{
	static const struct subject subject = {.argument = "the array"};

	*view = PyMem_Calloc(1, sizeof(**view));
	if (!*view)
		return PyErr_NoMemory();

	PyObject *holder = PyCapsule_New(*view, registration, free_view);

	if (!holder)
		PyMem_Free(*view);
	else if (view_open_on_host(*view, array, false, &subject))
		Py_CLEAR(holder);
	return holder;
}

static PyObject *set_registered(struct node *node, PyObject *array, bool wanted)
{
	struct view *view;
	PyObject *holder = hold(array, &view), *result = NULL;
	PyObject *address = holder ? PyLong_FromVoidPtr(view->data) : NULL;
	int status;

	if (address && !node_enter(node)) {
		void *data = memory_address(node, view);

		if (!wanted && PyDict_Contains(node->registered, address) != 1) {
			node_leave(node);
			fail(-EINVAL, "the array was not given to this node's register");
		} else {
			WITHOUT_GIL(
				status = wanted ? kvl_register(node->handle, data, view->bytes, 0)
						: kvl_unregister(node->handle, data));
			result = node_finish(node, status);
		}
	}
	if (result && (wanted ? PyDict_SetItem(node->registered, address, holder)
			      : PyDict_DelItem(node->registered, address)))
		Py_CLEAR(result);
	Py_XDECREF(address);
	Py_XDECREF(holder);
	return result;
}

PyObject *node_register(struct node *node, PyObject *array)
{
	return set_registered(node, array, true);
}

PyObject *node_unregister(struct node *node, PyObject *array)
{
	return set_registered(node, array, false);
}
