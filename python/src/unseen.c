/*
 * Failures that nobody has looked at, for the node's close to raise. The library counts one as told
 * once it has given the event.
 */
#include "core.h"

enum { ERRNOS = 256, LEAST_LIMIT = 16 };

/* Those that the program has dropped can't be looked at any more, so one of each kind will do. */
static int thin_out(struct node *node)
{
	PyObject *kept = PyDict_New(); /* which may start a collection, and so run other threads */
	PyObject *all = node->unseen, *each;
	bool has_dropped[ERRNOS] = {false};
	Py_ssize_t place = 0;

	while (kept && PyDict_Next(all, &place, &each, NULL)) {
		bool *has_its_kind = &has_dropped[-((struct request *)each)->status % ERRNOS];

		if (Py_REFCNT(each) == 1 && *has_its_kind)
			continue;
		*has_its_kind |= Py_REFCNT(each) == 1;
		if (PyDict_SetItem(kept, each, Py_None))
			Py_CLEAR(kept);
	}
	if (!kept)
		return -1;
	node->unseen = kept;
	node->unseen_limit = LEAST_LIMIT + 2 * PyDict_Size(kept);
	Py_DECREF(all);
	return 0;
}

void unseen_add(struct request *request)
{
	struct node *node = request->node;

	if (PyDict_SetItem(node->unseen, (PyObject *)request, Py_None) ||
	    (PyDict_Size(node->unseen) > node->unseen_limit && thin_out(node)))
		PyErr_WriteUnraisable(NULL);
}

void unseen_remove(struct request *request)
{
	if (PyDict_Contains(request->node->unseen, (PyObject *)request) > 0)
		PyDict_DelItem(request->node->unseen, (PyObject *)request);
}

/* The end of a group or of the job fails all of its ops, and needs raising only once. */
static bool was_raised(const struct request *request)
{
	if (request->group && request->group->failure_raised && ends_the_group(request->status))
		return true;
	return request->node->failure_raised && ends_the_job(request->status);
}

const struct request *unseen_failure(const struct node *node)
{
	Py_ssize_t place = 0;
	PyObject *each;

	while (PyDict_Next(node->unseen, &place, &each, NULL)) {
		const struct request *request = (struct request *)each;

		if (!request->observed && !was_raised(request))
			return request;
	}
	return NULL;
}
