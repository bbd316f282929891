/* The ways in which a node ends. */
#include "core.h"

/* A node that is still open when the interpreter has gone. */
struct leftover {
	struct leftover *next;
	kvl_node *handle;
	unsigned generation;
	bool failed, threaded;
	bool quiet; /* its failure is not the process's */
	pthread_t thread;
};

static struct leftover *leftovers;

void node_abort_with(struct node *node, const char *reason)
{
	if (!node->handle || node->generation != fork_generation)
		return;
	node->calls++;
	node->failure_raised = true;
	WITHOUT_GIL(kvl_abort(node->handle, reason));
	node_leave(node);
}

PyObject *node_abort(struct node *node, PyObject *reason)
{
	PyObject *text = PyUnicode_AsEncodedString(reason, "utf-8", "backslashreplace");

	if (!text)
		return NULL;
	node_abort_with(node, PyBytes_AsString(text));
	Py_DECREF(text);
	Py_RETURN_NONE;
}

static int drain(struct node *node)
{
	if (node_check_process(node))
		return -1;
	node->closing = true;
	progress_abandon_waits(node, NULL);
	while (node->pending || node->calls) {
		if (node->pending)
			progress_turn(node, node->oldest, SLICE_MS);
		else
			progress_sleep(node, SLICE_MS);
		if (PyErr_CheckSignals() || (node->pending && progress_note_long_wait(node)))
			break;
	}
	progress_end_long_wait(node);
	return PyErr_Occurred() ? -1 : 0;
}

PyObject *node_drain(struct node *node, PyObject *Py_UNUSED(unused))
{
	if (drain(node))
		return NULL;
	Py_RETURN_NONE;
}

PyObject *node_close(struct node *node, PyObject *Py_UNUSED(unused))
{
	int status;

	if (drain(node))
		return NULL;

	kvl_node *handle = node->handle;

	node->handle = NULL;
	memory_detach_all(node);
	WITHOUT_GIL(status = kvl_close(handle));
	node->closed = true;
	if (status)
		fail(status, "%s", kvl_error());
	else if (unseen_failure(node))
		request_fail(unseen_failure(node));
	PyDict_Clear(node->unseen);
	PySet_Clear(node->abandoned);
	PyDict_Clear(node->registered);
	if (PyErr_Occurred())
		return NULL;
	Py_RETURN_NONE;
}

static void *close_leftover(void *argument)
{
	struct leftover *leftover = argument;

	if (kvl_close(leftover->handle) && !leftover->quiet) {
		fprintf(stderr, "kvlane: %s\n", kvl_error());
		leftover->failed = true;
	}
	return NULL;
}

/* Only here is the exit status known: an atexit handler in Python can't see that of sys.exit. */
static void close_leftovers(int exit_status, void *Py_UNUSED(unused))
{
	char reason[32];
	bool failed = false;

	if (leftovers->generation != fork_generation)
		return;
	snprintf(reason, sizeof(reason), "exit status %d", exit_status);
	/* Side by side, since one node's close may wait for another's. */
	for (struct leftover *each = leftovers; each; each = each->next) {
		if (exit_status)
			kvl_abort(each->handle, reason);
		each->threaded = !pthread_create(&each->thread, NULL, close_leftover, each);
	}
	for (struct leftover *each = leftovers; each; each = each->next) {
		if (each->threaded)
			pthread_join(each->thread, NULL);
		else
			close_leftover(each);
		failed |= each->failed;
	}
	if (failed && !exit_status) {
		fflush(NULL);
		_exit(1);
	}
}

#ifdef __GLIBC__
static int install_exit_handler(void)
{
	return on_exit(close_leftovers, NULL);
}
#else
static void close_leftovers_blindly(void)
{
	close_leftovers(0, NULL);
}

static int install_exit_handler(void)
{
	return atexit(close_leftovers_blindly);
}
#endif

/* Until then the node's arrays stay as they are, for the exit handlers that are still to run. */
PyObject *node_close_at_exit(struct node *node, PyObject *args)
{
	int interrupted, quiet;

	if (!PyArg_ParseTuple(args, "pp:close_at_exit", &interrupted, &quiet) || drain(node))
		return NULL;

	struct leftover *leftover = malloc(sizeof(*leftover));

	if (!leftover || (!leftovers && install_exit_handler())) {
		free(leftover);
		return PyErr_NoMemory();
	}
	*leftover = (struct leftover){.next = leftovers,
				      .handle = node->handle,
				      .generation = fork_generation,
				      .failed = !quiet && unseen_failure(node),
				      .quiet = quiet};
	if (leftover->failed)
		fprintf(stderr, "kvlane: %s\n", request_message(unseen_failure(node)));
	leftover->failed |= interrupted;
	leftovers = leftover;
	node->handle = NULL;
	Py_INCREF((PyObject *)node); /* registered arrays must outlive the interpreter */
	Py_RETURN_NONE;
}
