/* A node, and its calls that map one to one onto the library's. */
#include "core.h"

#include <sys/mman.h>
#include <sys/resource.h>

#define MAX_BLOB_BYTES ((size_t)1 << 30)

int node_check_process(const struct node *node)
{
	if (node->generation == fork_generation)
		return 0;
	fail(-EPERM, "this node belongs to the parent process; a forked child must open its own");
	return -1;
}

int node_enter(struct node *node)
{
	if (node_check_process(node))
		return -1;
	if (node->closing) {
		fail(-EINVAL, "the node was closed");
		return -1;
	}
	node->calls++;
	return 0;
}

void node_leave(struct node *node)
{
	if (!--node->calls && node->closing)
		progress_announce(node);
}

bool node_has_failed(const struct node *node)
{
	return node->handle && node->queue && node->generation == fork_generation &&
	       kvl_queue_submit(node->queue, NULL, 0);
}

PyObject *node_fail(struct node *node, int status, const char *message)
{
	node->failure_raised |= ends_the_job(status);
	return fail(status, "%s", message);
}

PyObject *node_finish(struct node *node, int status)
{
	node_leave(node);
	if (status)
		return node_fail(node, status, kvl_error());
	Py_RETURN_NONE;
}

/* `store` is NULL for a job, and else an address, or "" for the default one. */
static int join(struct node *node, const char *store, const char *const *options)
{
	int status = store ? kvl_connect(&node->handle, *store ? store : NULL, options)
			   : kvl_open(&node->handle, options);

	if (status || kvl_node_role(node->handle) != KVL_ROLE_WORKER)
		return status;
	for (int server = 0; server < kvl_num_servers(node->handle); server++)
		node->shares_memory |= strcmp(kvl_transport(node->handle, server), "shm") == 0;
	return kvl_queue_open(node->handle, &node->queue);
}

static int open_node(struct node *node, PyObject *settings, PyObject *keywords)
{
	PyObject *address = keywords ? PyDict_GetItemString(keywords, "store") : NULL;
	char *store = NULL;
	Py_ssize_t count = PyTuple_Size(settings);
	char **options = PyMem_Calloc((size_t)count + 1, sizeof(*options));
	int status = 0;

	if (!options) {
		PyErr_NoMemory();
		return -1;
	}
	if (address)
		status = PyBytes_AsStringAndSize(address, &store, NULL);
	for (Py_ssize_t i = 0; i < count && !status; i++)
		status = PyBytes_AsStringAndSize(PyTuple_GetItem(settings, i), &options[i], NULL);
	if (!status) {
		WITHOUT_GIL(status = join(node, store, (const char *const *)options));
		if (status)
			fail(status, "%s", kvl_error());
	}
	PyMem_Free(options);
	return status;
}

static PyObject *node_new(PyTypeObject *type, PyObject *settings, PyObject *keywords)
{
	struct node *node = (struct node *)PyType_GenericAlloc(type, 0);

	if (!node)
		return NULL;
	node->generation = fork_generation;
	if (progress_init(node) || !(node->registered = PyDict_New()) ||
	    open_node(node, settings, keywords))
		Py_CLEAR(node);
	return (PyObject *)node;
}

/* kvlane.Node closes its own, so one that is open here never reached its caller. */
static void node_dealloc(struct node *node)
{
	if (node->handle && node->generation == fork_generation)
		WITHOUT_GIL(kvl_abort(node->handle, "gave up joining"); kvl_close(node->handle));
	progress_destroy(node);
	Py_XDECREF(node->registered);
	PyMem_Free(node->aliases);
	free_object(node);
}

static const char *role_name(uint32_t role)
{
	if (role == KVL_ROLE_WORKER)
		return "worker";
	return role == KVL_ROLE_SERVER ? "server" : "scheduler";
}

static PyObject *node_identity(struct node *node, PyObject *Py_UNUSED(args))
{
	return Py_BuildValue("siii", role_name(kvl_node_role(node->handle)), kvl_rank(node->handle),
			     kvl_num_workers(node->handle), kvl_num_servers(node->handle));
}

static PyObject *node_usable(struct node *node, PyObject *Py_UNUSED(args))
{
	return PyBool_FromLong(node->generation == fork_generation && !node->closing);
}

static PyObject *node_members(struct node *node, PyObject *Py_UNUSED(args))
{
	if (node_enter(node))
		return NULL;

	int count = kvl_num_members(node->handle);
	int place = count < 0 ? count : kvl_member_rank(node->handle);

	node_leave(node);
	return count < 0 ? fail(count, "%s", kvl_error()) : Py_BuildValue("ii", count, place);
}

static PyObject *node_transport(struct node *node, PyObject *number)
{
	int32_t server;

	if (to_int32(number, "server", &server) || node_enter(node))
		return NULL;

	const char *name = kvl_transport(node->handle, server);

	node_leave(node);
	return name ? PyUnicode_FromString(name) : fail(-EINVAL, "%s", kvl_error());
}

static int append_counters(PyObject *links, const struct kvl_link_counters *link)
{
	PyObject *fields = Py_BuildValue("siisKKKKKK", role_name(link->role), link->rank,
					 (int)link->lane, link->transport, link->requests,
					 link->bytes_sent, link->bytes_received,
					 link->credit_stalls, link->rounds_last, link->waited_ns);
	int status = fields ? PyList_Append(links, fields) : -1;

	Py_XDECREF(fields);
	return status;
}

static PyObject *node_counters(struct node *node, PyObject *Py_UNUSED(args))
{
	struct kvl_link_counters link = {.size = sizeof(link)};
	int status = 0;

	if (node_enter(node))
		return NULL;

	PyObject *links = PyList_New(0);

	for (size_t index = 0; links && !status; index++) {
		WITHOUT_GIL(status = kvl_counters(node->handle, index, &link));
		if (!status && append_counters(links, &link))
			Py_CLEAR(links);
	}
	node_leave(node);
	if (!links || status == -ENOENT)
		return links;
	Py_DECREF(links);
	return node_fail(node, status, kvl_error());
}

static PyObject *node_barrier(struct node *node, PyObject *number)
{
	struct kvl_op op = KVL_OP(.kind = KVL_OP_BARRIER);

	return none_unless(to_uint64(number, "roles", &op.flags) ||
			   node_run_op(node, NULL, op, "in barrier"));
}

static PyObject *node_serve(struct node *node, PyObject *Py_UNUSED(args))
{
	return none_unless(node_run_op(node, NULL, KVL_OP(.kind = KVL_OP_SERVE), "in serve"));
}

static PyObject *node_save(struct node *node, PyObject *args)
{
	PyObject *folder;
	Py_buffer blob;
	int incremental;

	if (!PyArg_ParseTuple(args, "O&y*p:save", PyUnicode_FSConverter, &folder, &blob,
			      &incremental))
		return NULL;

	const struct kvl_op op =
		KVL_OP(.kind = KVL_OP_SAVE, .name = PyBytes_AsString(folder), .src = blob.buf,
		       .bytes = (uint64_t)blob.len, .flags = incremental ? KVL_OP_CHANGES : 0);
	int status = node_run_op(node, NULL, op, "in save");

	PyBuffer_Release(&blob);
	Py_DECREF(folder);
	return none_unless(status);
}

static bool is_limited(int resource)
{
	struct rlimit limit;

	return !getrlimit(resource, &limit) && limit.rlim_cur != RLIM_INFINITY;
}

/*
 * A second try would need every worker, so there is room for any blob. Unused pages are free, but
 * not under ulimit: there it is enough for the present blob, or for a newer one much like it.
 */
static size_t room_for_blob(struct node *node, const char *folder)
{
	size_t bytes = 0;
	char none;

	if (!is_limited(RLIMIT_AS) && !is_limited(RLIMIT_DATA))
		return MAX_BLOB_BYTES;
	if (node_enter(node))
		return 0;
	WITHOUT_GIL(
		kvl_read_blob(node->handle, folder, &none, &bytes)); /* which fails again later */
	node_leave(node);
	return Py_MIN(2 * bytes + (1 << 20), (size_t)MAX_BLOB_BYTES);
}

static PyObject *blob_from(struct node *node, uint32_t kind, PyObject *path, const char *key,
			   const char *where)
{
	PyObject *folder, *result = NULL;

	if (!PyUnicode_FSConverter(path, &folder))
		return NULL;

	size_t room = room_for_blob(node, PyBytes_AsString(folder)), bytes = room;
	const struct kvl_op op =
		KVL_OP(.kind = kind, .name = PyBytes_AsString(folder), .src = key, .length = &bytes,
		       .dst = mmap(NULL, room, PROT_READ | PROT_WRITE,
				   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

	if (op.dst != MAP_FAILED) {
		if (!node_run_op(node, NULL, op, where))
			result = PyBytes_FromStringAndSize(op.dst, (Py_ssize_t)bytes);
		munmap(op.dst, room);
	} else if (room) {
		fail(-ENOMEM, "can't reserve %zu bytes of addresses for a checkpoint's blob", room);
	}
	Py_DECREF(folder);
	return result;
}

static PyObject *node_restore(struct node *node, PyObject *args)
{
	PyObject *path;
	const char *key;

	if (!PyArg_ParseTuple(args, "Oz:restore", &path, &key))
		return NULL;
	return blob_from(node, KVL_OP_RESTORE, path, key, "in restore");
}

static PyObject *node_read_blob(struct node *node, PyObject *path)
{
	return blob_from(node, KVL_OP_READ_BLOB, path, NULL, "in read_blob");
}

static PyMethodDef node_methods[] = {
	METHOD("abort", node_abort, METH_O),
	METHOD("allocate", node_allocate, METH_VARARGS),
	METHOD("barrier", node_barrier, METH_O),
	METHOD("close", node_close, METH_NOARGS),
	METHOD("close_at_exit", node_close_at_exit, METH_VARARGS),
	METHOD("counters", node_counters, METH_NOARGS),
	METHOD("declare", node_declare, METH_VARARGS),
	METHOD("drain", node_drain, METH_NOARGS),
	METHOD("drop", node_drop, METH_VARARGS),
	METHOD("due_callbacks", node_due_callbacks, METH_NOARGS),
	METHOD("group", node_group, METH_VARARGS),
	METHOD("identity", node_identity, METH_NOARGS),
	METHOD("list_objects", node_list_objects, METH_VARARGS),
	METHOD("object_usage", node_object_usage, METH_NOARGS),
	METHOD("read_blob", node_read_blob, METH_O),
	METHOD("register", node_register, METH_O),
	METHOD("restore", node_restore, METH_VARARGS),
	METHOD("run", node_run, METH_FASTCALL),
	METHOD("run_objects", node_run_objects, METH_FASTCALL),
	METHOD("save", node_save, METH_VARARGS),
	METHOD("serve", node_serve, METH_NOARGS),
	METHOD("start", node_start, METH_FASTCALL),
	METHOD("start_objects", node_start_objects, METH_FASTCALL),
	METHOD("members", node_members, METH_NOARGS),
	METHOD("transport", node_transport, METH_O),
	METHOD("unregister", node_unregister, METH_O),
	METHOD("usable", node_usable, METH_NOARGS),
	{0},
};

static PyType_Slot node_slots[] = {
	{Py_tp_new, node_new},
	{Py_tp_dealloc, node_dealloc},
	{Py_tp_methods, node_methods},
	{0},
};

PyType_Spec node_type_spec = {TYPE("Node", struct node), .slots = node_slots};
