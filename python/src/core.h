/*
 * The extension kvlane._core, over kvlane.h alone.
 *
 * The GIL guards everything here. A thread that releases it to call the library is counted in its
 * node's `calls`, so that kvl_close never runs beside another call.
 */
#pragma once

#include <patchlevel.h>
#include <pyconfig.h>

/*
 * The stable ABI, so that one wheel serves every Python. It has the buffer protocol from 3.11 on.
 * What is used of it here is the same in 3.9 and 3.10, though their headers leave some out.
 */
#if PY_VERSION_HEX >= 0x030b0000 && !defined(Py_GIL_DISABLED)
#define Py_LIMITED_API 0x030b0000
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <kvlane.h>

#define WITHOUT_GIL(statement)                                                                     \
	do {                                                                                       \
		PyThreadState *thread_ = PyEval_SaveThread();                                      \
		statement;                                                                         \
		PyEval_RestoreThread(thread_);                                                     \
	} while (0)

#define METHOD(name, function, flags)                                                              \
	{                                                                                          \
		name, (PyCFunction)(void (*)(void))(function), flags, NULL                         \
	}

#define TYPE(short_name, type)                                                                     \
	.name = "kvlane._core." short_name, .basicsize = sizeof(type), .flags = Py_TPFLAGS_DEFAULT

enum { LONG_WAIT_MS = 250 };
enum { SLICE_MS = 50 }; /* the longest that a wait goes without running signal handlers */
enum { OBJECT_MAY_BE_MISSING = 0x100 }; /* in an op's kind: -ENOENT is no failure */

struct node {
	PyObject ob_base;
	kvl_node *handle; /* NULL once kvl_close has begun */
	kvl_queue *queue; /* a worker's one queue; other roles have none */
	unsigned generation, calls;
	bool closing, closed, failure_raised;

	/* progress.c */
	struct request *oldest, *newest; /* those pending; the list owns a reference to each */
	size_t pending, watched;
	PyObject *due;    /* list of the callbacks of requests that have ended */
	PyObject *unseen; /* dict of the failed requests that nobody has looked at */
	Py_ssize_t unseen_limit;
	PyObject *abandoned; /* set of the waits that have ended here, but not in the library */
	bool polling, is_sole_caller;
	uint64_t epoch; /* counts the polls; written with both the GIL and `lock` */
	pthread_mutex_t lock;
	pthread_cond_t polled;

	/* memory.c */
	struct memory **aliases; /* by address */
	size_t alias_count, alias_capacity;
	bool shares_memory;
	PyObject *registered; /* dict from an address to the capsule that holds its view */
};

struct key {
	PyObject ob_base;
	struct node *node;
	kvl_key *handle; /* NULL once undeclared */
	PyObject *name;
	uint64_t count;
	uint32_t dtype;
	unsigned calls;
	bool table;
};

struct group {
	PyObject ob_base;
	struct node *node;
	kvl_group *handle; /* NULL once closed, and stale once the node is */
	PyObject *name;
	size_t size;
	bool closing, failure_raised;
};

/* An array's memory, which stays in place until view_close. */
struct view {
	void *data;
	size_t bytes;
	unsigned code, bits; /* the element type, as DLPack gives it */
	Py_buffer buffer;    /* from the buffer protocol, */
	PyObject *holder;    /* or DLPack's capsule, or a DeviceArray of kvlane/_device.py */
	bool on_device;
	void *stream; /* that has work for it, or NULL */
};

/* What only an op on an object has. */
struct object_slot {
	PyObject *name;
	PyObject *result;      /* the bytes or the Object that the op makes, or NULL */
	struct object *source; /* of a read */
	struct view *views;    /* of a list of arrays, with the library's parts or rooms */
	struct kvl_part *parts;
	struct kvl_room *rooms;
	uint32_t view_count;
	bool may_be_missing, may_not_fit;
	size_t length; /* of what came into new bytes */
	struct kvl_object_info info;
};

struct slot {
	struct request *request;
	struct key *key;
	struct view src, dst, ids, places;
	uint32_t dtype; /* of src and dst */
	uint32_t contributors;
	int status; /* if it ended by an event of the queue, or was alone in its request */
	bool is_receive;
	struct kvl_received received;
	struct object_slot object;
};

struct request {
	PyVarObject ob_base;
	struct node *node;
	struct request *older, *newer;
	struct group *group; /* of all its ops, or NULL */
	PyObject *owner;     /* of a group's buffers */
	bool by_handle;      /* it ends by kvl_wait on `handle`, not by the events of the queue */
	kvl_request handle;
	Py_ssize_t ops_left;
	bool done, observed;
	bool is_on_objects;
	bool is_version_wait; /* it lends the library nothing of the caller's, so it can be given up
			       */
	bool claimed;         /* a thread is submitting it, or waiting on its handle */
	int status;
	char *message;
	PyObject *callbacks; /* a list, or NULL */
	struct slot slots[];
};

/* What a complaint about an array begins with: push of key "weights": src */
struct subject {
	const char *argument;
	const char *op; /* NULL if there is no op, and so no key */
	PyObject *key;
	bool of_object; /* `key` is an object's name */
};

static inline Py_ssize_t request_size(const struct request *request)
{
	return request->ob_base.ob_size;
}

static inline PyObject *none_unless(int status)
{
	if (status)
		return NULL;
	Py_RETURN_NONE;
}

static inline bool ends_the_job(int status)
{
	return status == -ECONNRESET || status == -ETIMEDOUT || status == -ECANCELED ||
	       status == -EDEADLK;
}

static inline bool ends_the_group(int status)
{
	return ends_the_job(status) || status == -ENOTCONN;
}

/* module.c */
extern unsigned fork_generation;
extern PyTypeObject *group_type, *key_type, *memory_type, *object_type, *request_type;
PyObject *refuse_new(PyTypeObject *type, PyObject *args, PyObject *keywords);
void free_object(void *object); /* the end of every type's dealloc */
PyObject *name_of_type(PyObject *object);
/* Borrows the items of a tuple that must have `count`. -1 raises. */
int unpack_tuple(PyObject *tuple, PyObject **items, Py_ssize_t count);
PyObject *fail(int status, const char *format, ...); /* as PyUnicode_FromFormat; gives NULL */
PyObject *fail_in_group(int status, const char *message);
PyObject *fail_on_object(int status, const char *message);
const char *dtype_name(uint32_t dtype);
const char *op_name(uint32_t kind);
int to_uint64(PyObject *number, const char *what, uint64_t *value);
int to_int32(PyObject *number, const char *what, int32_t *value);

/* node.c */
extern PyType_Spec node_type_spec;
int node_check_process(const struct node *node);
int node_enter(struct node *node);
void node_leave(struct node *node);
bool node_has_failed(const struct node *node); /* whether an open worker's job has */
PyObject *node_fail(struct node *node, int status, const char *message);
PyObject *node_finish(struct node *node, int status); /* leaves; gives None, or raises */

/* closing.c */
void node_abort_with(struct node *node, const char *reason);
PyObject *node_abort(struct node *node, PyObject *reason);
PyObject *node_drain(struct node *node, PyObject *unused);
PyObject *node_close(struct node *node, PyObject *unused);
PyObject *node_close_at_exit(struct node *node, PyObject *args);

/* key.c */
extern PyType_Spec key_type_spec;
int key_check(const struct key *key);
PyObject *node_drop(struct node *node, PyObject *args);
PyObject *node_declare(struct node *node, PyObject *args);

/* export.c */
extern PyType_Spec export_type_spec;

/* group.c */
extern PyType_Spec group_type_spec;
PyObject *node_group(struct node *node, PyObject *args);
void group_abort_with(struct group *group, const char *reason);

/* object.c */
extern PyType_Spec object_type_spec;
PyObject *node_start_objects(struct node *node, PyObject *const *ops, Py_ssize_t count);
PyObject *node_run_objects(struct node *node, PyObject *const *ops, Py_ssize_t count);
PyObject *node_list_objects(struct node *node, PyObject *args);
PyObject *node_object_usage(struct node *node, PyObject *unused);
PyObject *request_outcomes(struct request *request, PyObject *unused);
bool object_slot_expects(const struct object_slot *own, int status); /* so it is no failure */
void object_slot_release_arrays(struct object_slot *own);

/* bags.c */
PyObject *pack_bags(PyObject *module, PyObject *args);

/* ids.c */
PyObject *index_ids(PyObject *module, PyObject *args);

/* instances.c */
PyObject *instances_of(PyObject *module, PyObject *args);

/* unseen.c */
void unseen_add(struct request *request);
void unseen_remove(struct request *request);
/* The oldest that the program hasn't heard of in any way, or NULL. */
const struct request *unseen_failure(const struct node *node);

/* view.c */
extern PyType_Spec view_type_spec;
int view_open(struct view *view, PyObject *array, bool writable, const struct subject *subject);
int view_open_on_host(struct view *view, PyObject *array, bool writable,
		      const struct subject *subject);
int view_check_dtype(const struct view *view, uint32_t dtype, const struct subject *subject);
int view_check_no_pointers(const struct view *view, PyObject *array, const struct subject *subject);
void view_close(struct view *view);
int check_on_host(PyObject *array, const struct subject *subject);
int complain(const struct subject *subject, const char *format, ...); /* gives -1 */
size_t dtype_bytes(uint32_t dtype);

/* memory.c */
extern PyType_Spec memory_type_spec;
PyObject *node_allocate(struct node *node, PyObject *args);

/* register.c */
PyObject *node_register(struct node *node, PyObject *array);
PyObject *node_unregister(struct node *node, PyObject *array);
void *memory_address(const struct node *node, const struct view *view);
void memory_detach_all(struct node *node);
PyObject *memory_before_fork(PyObject *module, PyObject *args);
PyObject *memory_after_fork_in_parent(PyObject *module, PyObject *args);
PyObject *memory_after_fork_in_child(PyObject *module, PyObject *args);

/* submit.c */
/* With `and_wait`, a request that has a handle also gets its first slice of waiting. -1 raises. */
int request_submit(struct request *request, const struct kvl_op *ops, bool and_wait);
/* These take one op whose arguments need no view. `key` is the op's, or NULL. */
struct request *node_start_op(struct node *node, struct key *key, struct kvl_op op);
/* Returns 0, or a failure that it has raised. The op is over by then, even after Ctrl-C. */
int node_run_op(struct node *node, struct key *key, struct kvl_op op, const char *where);
PyObject *node_start(struct node *node, PyObject *const *ops, Py_ssize_t count);
PyObject *node_run(struct node *node, PyObject *const *ops, Py_ssize_t count);

/* request.c */
extern PyType_Spec request_type_spec;
struct request *request_new(struct node *node, Py_ssize_t ops);
void request_release_arrays(struct request *request);
/*
 * If a signal handler raises, it gives -1, and fails the request's group, or else the job. `where`
 * completes the reason. A wait for a version is only given up.
 */
int request_await_or_abort(struct request *request, const char *where);
PyObject *request_complete(struct request *request, PyObject *unused);
const char *request_message(const struct request *request);
PyObject *request_fail(const struct request *request); /* raises its failure */
PyObject *slot_received(const struct slot *slot);      /* the sender and the bytes, or None */

/* progress.c */
int progress_init(struct node *node);
void progress_destroy(struct node *node);
void progress_add(struct request *request);
void progress_remove(struct request *request);
void progress_announce(struct node *node);
void progress_end(struct request *request, int status); /* with what kvl_wait gave */
/* Ends one pending wait for a version, or with NULL all. It needs no exception to be set. */
void progress_abandon_waits(struct node *node, struct request *only);
void progress_turn(struct node *node, struct request *goal, int timeout_ms);
/* For a wait with no end: tells the library whether another thread could end it. -1 raises. */
int progress_note_long_wait(struct node *node);
void progress_end_long_wait(struct node *node);
void progress_sleep(struct node *node, int timeout_ms);
void progress_collect(struct node *node);
PyObject *node_due_callbacks(struct node *node, PyObject *unused);
