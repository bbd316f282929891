/* A batch of ops with the arrays that they use, and the ways to wait for it. */
#include "core.h"

#include <math.h>

struct request *request_new(struct node *node, Py_ssize_t ops)
{
	struct request *request = (struct request *)PyType_GenericAlloc(request_type, ops);

	if (!request)
		return NULL;
	Py_INCREF((PyObject *)node);
	request->node = node;
	request->ops_left = ops;
	request->done = !ops;
	request->by_handle = !node->queue;
	for (Py_ssize_t i = 0; i < ops; i++)
		request->slots[i].request = request;
	return request;
}

void request_release_arrays(struct request *request)
{
	for (Py_ssize_t i = 0; i < request_size(request); i++) {
		view_close(&request->slots[i].src);
		view_close(&request->slots[i].dst);
		view_close(&request->slots[i].ids);
		view_close(&request->slots[i].places);
		if (request->is_on_objects)
			object_slot_release_arrays(&request->slots[i].object);
	}
	Py_CLEAR(request->owner);
}

static void request_dealloc(struct request *request)
{
	request_release_arrays(request);
	for (Py_ssize_t i = 0; i < request_size(request); i++) {
		Py_XDECREF(request->slots[i].object.name);
		Py_XDECREF(request->slots[i].object.result);
	}
	free(request->message);
	Py_XDECREF(request->callbacks);
	Py_XDECREF((PyObject *)request->group);
	Py_DECREF(request->node);
	free_object(request);
}

const char *request_message(const struct request *request)
{
	return request->message ? request->message : strerror(-request->status);
}

PyObject *request_fail(const struct request *request)
{
	if (request->is_on_objects && !ends_the_job(request->status))
		return fail_on_object(request->status, request_message(request));
	if (!request->group)
		return node_fail(request->node, request->status, request_message(request));
	request->node->failure_raised |=
		ends_the_job(request->status) && node_has_failed(request->node);
	request->group->failure_raised |= ends_the_group(request->status);
	return fail_in_group(request->status, request_message(request));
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
	if (request->status) {
		unseen_remove(request);
		return request_fail(request);
	}
	for (Py_ssize_t i = 0; i < request_size(request); i++)
		most = Py_MAX(most, request->slots[i].contributors);
	return PyLong_FromUnsignedLong(most);
}

static void give_up(struct request *request, const char *where)
{
	PyObject *type, *value, *traceback;

	PyErr_Fetch(&type, &value, &traceback);
	PyErr_NormalizeException(&type, &value, &traceback);

	PyObject *name = name_of_type(value);
	PyObject *text = name ? PyObject_Str(value) : NULL;
	PyObject *reason =
		text ? PyUnicode_FromFormat("%S%s%U %s", name,
					    PyUnicode_GetLength(text) ? ": " : "", text, where)
		     : NULL;
	PyObject *encoded = reason ? PyUnicode_AsEncodedString(reason, "utf-8", "replace") : NULL;
	const char *utf8 = encoded ? PyBytes_AsString(encoded) : "an exception";

	PyErr_Clear();
	if (request->group)
		group_abort_with(request->group, utf8);
	else
		node_abort_with(request->node, utf8);
	Py_XDECREF(encoded);
	Py_XDECREF(reason);
	Py_XDECREF(text);
	Py_XDECREF(name);
	while (!request->done && request->node->generation == fork_generation)
		progress_turn(request->node, request, SLICE_MS);
	PyErr_Restore(type, value, traceback);
}

static void stop_waiting(struct request *request)
{
	PyObject *type, *value, *traceback;

	PyErr_Fetch(&type, &value, &traceback);
	progress_abandon_waits(request->node, request);
	PyErr_Restore(type, value, traceback);
}

/* The caller is about to have its arguments back, and an op can't be withdrawn. */
int request_await_or_abort(struct request *request, const char *where)
{
	int status = await(request, INFINITY);

	if (!status || request->done)
		return status;
	if (request->is_version_wait)
		stop_waiting(request);
	else
		give_up(request, where);
	return status;
}

PyObject *request_complete(struct request *request, PyObject *Py_UNUSED(unused))
{
	if (request_await_or_abort(request, "while it waited for an operation"))
		return NULL;
	return request_result(request, NULL);
}

static PyObject *for_each_slot(struct request *request, long long (*number_of)(const struct slot *))
{
	PyObject *numbers = PyTuple_New(request_size(request));

	for (Py_ssize_t i = 0; numbers && i < request_size(request); i++) {
		PyObject *number = PyLong_FromLongLong(number_of(&request->slots[i]));

		PyTuple_SetItem(numbers, i, number);
		if (!number)
			Py_CLEAR(numbers);
	}
	return numbers;
}

static long long slot_contributors(const struct slot *slot)
{
	return slot->contributors;
}

static long long slot_errno(const struct slot *slot)
{
	return -slot->status;
}

static PyObject *request_contributors(struct request *request, PyObject *Py_UNUSED(args))
{
	return for_each_slot(request, slot_contributors);
}

static PyObject *request_errnos(struct request *request, PyObject *Py_UNUSED(args))
{
	return for_each_slot(request, slot_errno);
}

PyObject *slot_received(const struct slot *slot)
{
	if (!slot->is_receive)
		Py_RETURN_NONE;
	return Py_BuildValue("LK", (long long)slot->received.from,
			     (unsigned long long)slot->received.bytes);
}

static PyObject *request_received(struct request *request, PyObject *number)
{
	Py_ssize_t index = PyNumber_AsSsize_t(number, NULL);

	if (PyErr_Occurred())
		return NULL;
	if (!request->done || index < 0 || index >= request_size(request))
		return fail(-EINVAL, "the request has no op %zd that has ended", index);
	return slot_received(&request->slots[index]);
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
	METHOD("errnos", request_errnos, METH_NOARGS),
	METHOD("outcomes", request_outcomes, METH_NOARGS),
	METHOD("received", request_received, METH_O),
	METHOD("result", request_result, METH_NOARGS),
	METHOD("wait", request_wait, METH_O),
	METHOD("watch", request_watch, METH_O),
	{0},
};

static PyType_Slot request_slots[] = {
	{Py_tp_new, refuse_new},
	{Py_tp_dealloc, request_dealloc},
	{Py_tp_methods, request_methods},
	{0},
};

PyType_Spec request_type_spec = {TYPE("Request", struct request), .itemsize = sizeof(struct slot),
				 .slots = request_slots};
