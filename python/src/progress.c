/*
 * Who polls the node's queue. One waiting thread does, and so drives the links and gets its reply
 * with no hand-off. It ends every request whose events it meets; other threads sleep until then.
 *
 * A blocking op of a group or on an object goes past the queue: its caller waits on its handle,
 * which is cheaper.
 */
#include "core.h"

enum { EVENTS_PER_POLL = 64, STARTS_PER_POLL = 64 };

int progress_init(struct node *node)
{
	pthread_condattr_t attributes;

	pthread_mutex_init(&node->lock, NULL);
	pthread_condattr_init(&attributes);
	pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
	pthread_cond_init(&node->polled, &attributes);
	pthread_condattr_destroy(&attributes);
	node->due = PyList_New(0);
	node->abandoned = node->due ? PySet_New(NULL) : NULL;
	node->unseen = node->abandoned ? PyDict_New() : NULL;
	return node->unseen ? 0 : -1;
}

void progress_destroy(struct node *node)
{
	if (node->generation == fork_generation) { /* or it may count a parent's thread as asleep */
		pthread_cond_destroy(&node->polled);
		pthread_mutex_destroy(&node->lock);
	}
	Py_XDECREF(node->due);
	Py_XDECREF(node->abandoned);
	Py_XDECREF(node->unseen);
}

void progress_add(struct request *request)
{
	struct node *node = request->node;

	Py_INCREF((PyObject *)request);
	request->older = node->newest;
	*(node->newest ? &node->newest->newer : &node->oldest) = request;
	node->newest = request;
	node->pending++;
}

/* The list's reference goes to the caller. */
void progress_remove(struct request *request)
{
	struct node *node = request->node;

	*(request->older ? &request->older->newer : &node->oldest) = request->newer;
	*(request->newer ? &request->newer->older : &node->newest) = request->older;
	node->pending--;
}

void progress_announce(struct node *node)
{
	pthread_mutex_lock(&node->lock);
	node->epoch++;
	pthread_mutex_unlock(&node->lock);
	pthread_cond_broadcast(&node->polled);
}

static void sleep_past(struct node *node, uint64_t epoch, int timeout_ms)
{
	struct timespec until;

	clock_gettime(CLOCK_MONOTONIC, &until);
	until.tv_nsec += timeout_ms * 1000000L;
	until.tv_sec += until.tv_nsec / 1000000000;
	until.tv_nsec %= 1000000000;
	pthread_mutex_lock(&node->lock);
	while (node->epoch == epoch && !pthread_cond_timedwait(&node->polled, &node->lock, &until))
		continue;
	pthread_mutex_unlock(&node->lock);
}

void progress_sleep(struct node *node, int timeout_ms)
{
	uint64_t epoch = node->epoch;

	WITHOUT_GIL(sleep_past(node, epoch, timeout_ms));
}

/* Runs no Python code. A request that has ended joins `ended`, for release_all. */
static void end_op(struct request *request, int status, const char *message, struct request **ended)
{
	struct node *node = request->node;

	if (status && !request->status) {
		request->status = status;
		request->message = strdup(message);
		if (node_has_failed(node))
			memory_detach_all(node);
	}
	if (!request->by_handle && --request->ops_left)
		return;
	request->done = true;
	progress_remove(request);
	request->newer = NULL;
	while (*ended)
		ended = &(*ended)->newer;
	*ended = request;
	if (!request->callbacks)
		return;
	node->watched--;
	if (PyList_SetSlice(node->due, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, request->callbacks))
		PyErr_WriteUnraisable(NULL);
}

/* Letting go of an array can run any Python code, so this comes when the node is in order. */
static void release_all(struct node *node, struct request *ended)
{
	while (ended) {
		struct request *request = ended;

		ended = request->newer;
		if (request->status && !request->observed && node->handle)
			unseen_add(request);
		request_release_arrays(request);
		Py_CLEAR(request->callbacks);
		Py_DECREF(request);
	}
}

/* Gives the op's failure, or 0 if its caller expects that status. */
static int note_status(struct slot *slot, int status)
{
	slot->status = status;
	return object_slot_expects(&slot->object, status) ? 0 : status;
}

static void end_by_handle(struct request *request, int status, struct request **ended)
{
	if (request_size(request) == 1)
		status = note_status(request->slots, status);
	end_op(request, status, kvl_error(), ended);
}

static void await_handle(struct request *request, int timeout_ms, struct request **ended)
{
	int status;

	request->claimed = true;
	WITHOUT_GIL(status = kvl_wait(request->node->handle, request->handle, timeout_ms));
	request->claimed = false;
	if (status != -EAGAIN)
		end_by_handle(request, status, ended);
}

void progress_end(struct request *request, int status)
{
	struct node *node = request->node;
	struct request *ended = NULL;

	end_by_handle(request, status, &ended);
	progress_announce(node);
	release_all(node, ended);
}

/* The library has the request's slot until its event or kvl_close, so the node keeps it so long. */
void progress_abandon_waits(struct node *node, struct request *only)
{
	struct request *ended = NULL;

	for (struct request *each = only ? only : node->oldest, *next; each; each = next) {
		next = only ? NULL : each->newer;
		if (!each->is_version_wait || each->claimed)
			continue;
		if (PySet_Add(node->abandoned, (PyObject *)each)) {
			PyErr_Clear();
			Py_INCREF((PyObject *)each);
		}
		each->observed = true;
		end_op(each, -EINVAL, "the node was closed", &ended);
	}
	progress_announce(node);
	release_all(node, ended);
}

static void poll_queue(struct node *node, int timeout_ms, struct request **ended)
{
	struct kvl_event events[EVENTS_PER_POLL];
	int count;

	node->polling = true;
	WITHOUT_GIL(count = kvl_queue_poll(node->queue, events, EVENTS_PER_POLL, timeout_ms));
	node->polling = false;
	for (int i = 0; i < count; i++) {
		struct slot *slot = (struct slot *)(uintptr_t)events[i].user;

		if (slot->request->done) {
			PySet_Discard(node->abandoned, (PyObject *)slot->request);
			continue;
		}

		int status = note_status(slot, events[i].status);

		slot->contributors = events[i].contributors;
		end_op(slot->request, status, status ? kvl_queue_error(node->queue, (size_t)i) : "",
		       ended);
	}
}

/* Returns when there may be news. Some request must be pending, which keeps the node open. */
void progress_turn(struct node *node, struct request *goal, int timeout_ms)
{
	struct request *ended = NULL;

	if (!goal && !node->queue)
		goal = node->oldest;

	bool by_handle = goal && goal->by_handle;

	if (by_handle ? goal->claimed : node->polling) {
		progress_sleep(node, timeout_ms);
		return;
	}
	node->calls++;
	if (by_handle)
		await_handle(goal, timeout_ms, &ended);
	else
		poll_queue(node, timeout_ms, &ended);
	node->calls--;
	progress_announce(node);
	release_all(node, ended);
}

static void set_sole_caller(struct node *node, bool on)
{
	if (on == node->is_sole_caller || !node->queue || !node->handle ||
	    node->generation != fork_generation)
		return;
	node->is_sole_caller = on;
	kvl_set_sole_caller(node->handle, on);
}

int progress_note_long_wait(struct node *node)
{
	PyObject *module = PyImport_ImportModule("kvlane._waiting");
	PyObject *alone = module ? PyObject_CallMethod(module, "is_only_thread", NULL) : NULL;

	set_sole_caller(node, alone == Py_True);
	Py_XDECREF(module);
	Py_XDECREF(alone);
	return alone ? 0 : -1;
}

void progress_end_long_wait(struct node *node)
{
	set_sole_caller(node, false);
}

/* A program that drops its futures never waits, but must get its arrays back. */
void progress_collect(struct node *node)
{
	if (node->pending && !node->polling && node->generation == fork_generation &&
	    (Py_REFCNT((PyObject *)node->oldest) == 1 || node->pending % STARTS_PER_POLL == 0))
		progress_turn(node, NULL, 0);
}

PyObject *node_due_callbacks(struct node *node, PyObject *Py_UNUSED(unused))
{
	if (node_check_process(node))
		return NULL;
	while (node->watched && !PyList_Size(node->due))
		progress_turn(node, NULL, SLICE_MS);

	PyObject *fresh = PyList_New(0), *due = node->due;

	if (!fresh)
		return NULL;
	node->due = fresh;
	return due;
}
