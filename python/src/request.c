/* A batch of ops with the arrays that they use, and the ways to wait for it. */
#include "core.h"

#include <math.h>

struct request *request_new(struct node *node, Py_ssize_t ops)
{
	struct request *request = (struct request *)request_type.tp_alloc(&request_type, ops);

	if (!request)
		return NULL;
	Py_INCREF(node);
	request->node = node;
	request->ops_left = ops;
	request->done = !ops;
	for (Py_ssize_t i = 0; i < ops; i++)
		request->slots[i].request = request;
	return request;
}

void request_release_arrays(struct request *request)
{
	for (Py_ssize_t i = 0; i < Py_SIZE(request); i++) {
		view_close(&request->slots[i].src);
		view_close(&request->slots[i].dst);
		view_close(&request->slots[i].ids);
	}
}

static void request_dealloc(struct request *request)
{
	request_release_arrays(request);
	free(request->message);
	Py_XDECREF(request->callbacks);
	Py_DECREF(request->node);
	Py_TYPE(request)->tp_free(request);
}

const char *request_message(const struct request *request)
{
	return request->message ? request->message : strerror(-request->status);
}

static double now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

/* Signal handlers don't run in the first slice, so Ctrl-C never breaks into a quick op. */
static int await_in_slices(struct request *request, double timeout_ms)
{
	double began = now_ms(), left = timeout_ms;

	do {
		if (node_check_process(request->node))
			return -1;
		progress_turn(request->node, request, left < SLICE_MS ? (int)ceil(left) : SLICE_MS);
		if (request->done)
			break;

		double waited = now_ms() - began;

		if (waited >= SLICE_MS && PyErr_CheckSignals())
			return -1;
		if (waited >= LONG_WAIT_MS && isinf(timeout_ms) &&
		    progress_note_long_wait(request->node))
			return -1;
		left = timeout_ms - waited;
	} while (left > 0 && !request->done);
	return 0;
}

static int await(struct request *request, double timeout_ms)
{
	if (request->done)
		return 0;

	int status = await_in_slices(request, timeout_ms);

	progress_end_long_wait(request->node);
	return status;
}

static PyObject *request_wait(struct request *request, PyObject *timeout)
{
	double seconds = timeout == Py_None ? INFINITY : PyFloat_AsDouble(timeout);

	if (PyErr_Occurred() || await(request, seconds > 0 ? seconds * 1e3 : 0))
		return NULL;
	return PyBool_FromLong(request->done);
}

static PyObject *request_result(struct request *request, PyObject *Py_UNUSED(args))
{
	uint32_t most = 0;

	request->observed = true;
	if (request->status)
		return node_fail(request->node, request->status, request_message(request));
	for (Py_ssize_t i = 0; i < Py_SIZE(request); i++)
		most = Py_MAX(most, request->slots[i].contributors);
	return PyLong_FromUnsignedLong(most);
}

static void give_up(struct request *request, const char *where)
{
	PyObject *type, *value, *traceback;

	PyErr_Fetch(&type, &value, &traceback);
	PyErr_NormalizeException(&type, &value, &traceback);

	PyObject *text = PyObject_Str(value);
	PyObject *reason =
		text ? PyUnicode_FromFormat("%s%s%U %s", ((PyTypeObject *)type)->tp_name,
					    PyUnicode_GET_LENGTH(text) ? ": " : "", text, where)
		     : NULL;
	const char *utf8 = reason ? PyUnicode_AsUTF8(reason) : NULL;

	PyErr_Clear();
	node_abort_with(request->node, utf8 ? utf8 : ((PyTypeObject *)type)->tp_name);
	Py_XDECREF(reason);
	Py_XDECREF(text);
	while (!request->done && request->node->generation == fork_generation)
		progress_turn(request->node, request, SLICE_MS);
	PyErr_Restore(type, value, traceback);
}

/* The caller is about to have its arguments back, and an op can't be withdrawn. */
int request_await_or_abort(struct request *request, const char *where)
{
	int status = await(request, INFINITY);

	if (status && !request->done)
		give_up(request, where);
	return status;
}

PyObject *request_complete(struct request *request, PyObject *Py_UNUSED(unused))
{
	if (request_await_or_abort(request, "while it waited for an operation"))
		return NULL;
	return request_result(request, NULL);
}

static PyObject *request_contributors(struct request *request, PyObject *Py_UNUSED(args))
{
	PyObject *counts = PyTuple_New(Py_SIZE(request));

	for (Py_ssize_t i = 0; counts && i < Py_SIZE(request); i++) {
		PyObject *count = PyLong_FromUnsignedLong(request->slots[i].contributors);

		PyTuple_SET_ITEM(counts, i, count);
		if (!count)
			Py_CLEAR(counts);
	}
	return counts;
}

/* Gives False, and keeps nothing, if the request has ended. */
static PyObject *request_watch(struct request *request, PyObject *callback)
{
	PyObject *callbacks = PyList_New(0); /* first, since a collection may let others run */

	if (!callbacks)
		return NULL;
	if (!request->done && !request->callbacks) {
		request->callbacks = callbacks;
		request->node->watched++;
	} else {
		Py_DECREF(callbacks);
	}
	if (request->done)
		Py_RETURN_FALSE;
	if (node_check_process(request->node) || PyList_Append(request->callbacks, callback))
		return NULL;
	Py_RETURN_TRUE;
}

static PyMethodDef request_methods[] = {
	METHOD("complete", request_complete, METH_NOARGS),
	METHOD("contributors", request_contributors, METH_NOARGS),
	METHOD("result", request_result, METH_NOARGS),
	METHOD("wait", request_wait, METH_O),
	METHOD("watch", request_watch, METH_O),
	{0},
};

PyTypeObject request_type = {
	TYPE("Request", struct request, request_dealloc),
	.tp_itemsize = sizeof(struct slot),
	.tp_methods = request_methods,
};
