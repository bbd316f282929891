/* SPDX-License-Identifier: Apache-2.0 */
/*
 * kvlane moves and sums tensors between training processes.
 *
 * Errors.    Calls return 0 or a negative errno; kvl_error() then gives this thread's full message.
 *              -EINVAL     a bad argument or setting, or workers that disagree; nothing changed
 *              -EBUSY      the buffer, key or queue has requests pending, or a request has a waiter
 *              -ECONNRESET a node that the call needs died, aborted or can't be reached
 *              -ETIMEDOUT  a node that the call needs fell silent, or the job never assembled
 *              -ECANCELED  this node aborted or closed
 *              -EPERM      the node's role doesn't allow the call, or this is a forked child
 * Threads.   Any thread may make any call at any time, except that nothing may run beside, or
 *            after, the call that ends a handle: kvl_close, kvl_undeclare, kvl_queue_close.
 * Structs.   Those that callers fill begin with their size and have no padding, so they can grow.
 *            Zero is every field's default.
 * Process.   The library has no global state and no signal handlers, and never aborts or exits.
 *            Several nodes can live in one process.
 */
#ifndef KVLANE_H
#define KVLANE_H

#include <stddef.h>
#include <stdint.h>

#define KVL_VERSION_MAJOR 0
#define KVL_VERSION_MINOR 1
#define KVL_VERSION_PATCH 0

#define KVL_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kvl_node kvl_node;
typedef struct kvl_key kvl_key;
typedef struct kvl_queue kvl_queue;
typedef uint64_t kvl_request; /* never 0; a stale one is an error, not a crash */

/* Values differ between enums, so that one in the wrong field is refused. */
enum kvl_role { KVL_ROLE_WORKER = 0x10, KVL_ROLE_SERVER, KVL_ROLE_SCHEDULER };
enum kvl_dtype { KVL_F32 = 0x20, KVL_F64, KVL_F16, KVL_BF16, KVL_I32, KVL_I64, KVL_I8, KVL_U8 };
enum kvl_mode { KVL_MODE_SYNC = 0x40, KVL_MODE_ASYNC };
enum kvl_reduce { KVL_REDUCE_SUM = 0x50, KVL_REDUCE_MEAN };
enum kvl_update { KVL_UPDATE_ASSIGN = 0x60, KVL_UPDATE_ADD };
enum kvl_op_kind { KVL_OP_PUSH = 0x80, KVL_OP_PULL, KVL_OP_PUSHPULL, KVL_OP_SET, KVL_OP_BROADCAST };

/* The message of this thread's last failed call; valid until its next call. Never NULL. */
KVL_API const char *kvl_error(void);

/* The version of the library that is running, such as "0.1.0". */
KVL_API const char *kvl_version(void);

/* ---- Nodes ---------------------------------------------------------------------------------- */

/*
 * Joins a job, and returns when every node has joined. With no settings at all the job is this
 * process alone, unless a launcher such as mpirun says that there are other ranks: that is -EINVAL.
 * Every role serves from here on, on threads of its own.
 *
 * options: NULL, or "name=value" strings ending in NULL; they override the environment, and are
 * not kept. docs/options.md lists them.
 *
 * -EINVAL for a bad or missing setting, -EACCES for a wrong token, -ETIMEDOUT at start_timeout,
 * -ENODEV when the transport asked for can't be had, or the errno of the system call that failed.
 */
KVL_API int kvl_open(kvl_node **node, const char *const *options);

/* Servers and the scheduler: returns when the job ends, with its failure if it failed. */
KVL_API int kvl_serve(kvl_node *node);

/*
 * Fails the job. Pending and later requests fail here, and the errors of the peers carry the
 * reason, which may be NULL. kvl_close must still follow.
 */
KVL_API int kvl_abort(kvl_node *node, const char *reason);

/*
 * Leaves the job and frees the node with its keys, queues and buffers, whatever it returns.
 *
 * A worker with nothing pending leaves the rounds, and the others go on. With requests pending it
 * aborts the job and returns -EBUSY. A node that runs a server or the scheduler returns after the
 * last worker has left, with the job's failure if it failed meanwhile. NULL is allowed.
 *
 * If the job had failed before, it returns that failure, unless a call or an event on this node has
 * given it already, or this node called kvl_abort.
 */
KVL_API int kvl_close(kvl_node *node);

KVL_API enum kvl_role kvl_node_role(const kvl_node *node);
/* Counts from 0 within a role. Observers count as workers. */
KVL_API int kvl_rank(const kvl_node *node);
KVL_API int kvl_num_workers(const kvl_node *node);
KVL_API int kvl_num_servers(const kvl_node *node);

/* What carries this worker's traffic to a server: "rdma", "shm" or "tcp". NULL on an error. */
KVL_API const char *kvl_transport(const kvl_node *node, int server);

/* Waits for every worker that hasn't closed. It doesn't wait for pending requests. */
KVL_API int kvl_barrier(kvl_node *node);

/* ---- Memory --------------------------------------------------------------------------------- */

/*
 * Any host memory can be pushed and pulled. Memory from kvl_alloc is the fastest on every link: it
 * is shared with the servers on this host and registered for RDMA. It is aligned to 64 bytes, is
 * not cleared, isn't inherited by a forked child, and lives until kvl_free or kvl_close.
 */
KVL_API int kvl_alloc(kvl_node *node, size_t bytes, void **buffer);

/* -EBUSY while a request uses the buffer; -EINVAL unless kvl_alloc gave it. NULL is allowed. */
KVL_API int kvl_free(kvl_node *node, void *buffer);

/*
 * Registers the caller's own memory for RDMA. It must stay mapped until kvl_unregister or
 * kvl_close. Memory that can't be pinned still works, more slowly, and the log says why.
 *
 * flags: 0, for host memory. -EEXIST if it overlaps a registered or allocated buffer.
 */
KVL_API int kvl_register(kvl_node *node, void *buffer, size_t bytes, uint32_t flags);

/* -EBUSY while a request uses the buffer; -EINVAL unless it was given to kvl_register. */
KVL_API int kvl_unregister(kvl_node *node, void *buffer);

/* ---- Keys ----------------------------------------------------------------------------------- */

/* A key starts as zeros; with this flag, other operations wait for a set or a broadcast. */
#define KVL_KEY_NEEDS_INIT 1u

/*
 * A sync key applies one push of every member together, as a round, summed in rank order; an async
 * key applies each push as it comes. The sum, or the mean, replaces the value or is added to it.
 *
 * f16 and bf16 are summed in f32 and rounded once. Integer sums wrap; an integer mean is that of
 * the true sum, rounded towards zero.
 */
struct kvl_key_spec { /* defaults: f32, sync, sum, assign */
	uint32_t size, flags;
	const char *name; /* 1 to 255 bytes; copied */
	uint64_t count;   /* of elements */
	uint32_t dtype, mode, reduce, update;
};

/*
 * Gives this worker's handle of a key, and waits for no other worker. Declarations of one name
 * must agree, and may come in any order. Declaring a name again gives the same handle, which then
 * takes as many kvl_undeclare calls.
 *
 * -EINVAL names both declarations if they differ; -ENOMEM if a server can't hold the value.
 */
KVL_API int kvl_declare(kvl_node *node, const struct kvl_key_spec *spec, kvl_key **key);

/*
 * Servers free the key once every declaration of it has been undone. kvl_close undoes none: a
 * worker's keys outlive it, since others may declare them later.
 *
 * -EBUSY if this is the handle's last declaration and it has ops pending.
 */
KVL_API int kvl_undeclare(kvl_key *key);

/* ---- Operations ----------------------------------------------------------------------------- */

/*
 * These take whole values: a wrong length is -EINVAL. With request NULL they block; otherwise they
 * return at once, and kvl_wait gives the result. The buffers are the library's until then.
 *
 * One worker's operations on one key take effect in the order issued; different keys are
 * independent. A blocking sync push waits for every member, so blocking calls need one key order.
 */

/* Complete when applied. With src NULL a sync push is in the round and adds nothing. */
KVL_API int kvl_push(kvl_key *key, const void *src, size_t bytes, kvl_request *request);

/* A member's pull of a sync key sees a whole round. */
KVL_API int kvl_pull(kvl_key *key, void *dst, size_t bytes, kvl_request *request);

/*
 * A push, and the value that it left. src may equal dst, but not overlap it otherwise. On a small
 * async key (up to 4 KiB) this is an atomic add-and-fetch.
 */
KVL_API int kvl_pushpull(kvl_key *key, const void *src, void *dst, size_t bytes,
			 kvl_request *request);

/* Replaces the value: no round, no updater. */
KVL_API int kvl_set(kvl_key *key, const void *src, size_t bytes, kvl_request *request);

/* A round of a sync key in which the root's buffer becomes the value and everyone else's buffer. */
KVL_API int kvl_broadcast(kvl_key *key, void *buffer, size_t bytes, int root, kvl_request *request);

/*
 * Gives a request's result, once; after that the request is stale, and -EINVAL.
 *
 * timeout_ms: 0 polls, -1 waits. -EAGAIN means still pending, and nothing else. When a request
 * fails, no server can write its buffers any more, and their contents are undefined.
 *
 * -EBUSY if another thread is waiting for the request; that thread gets the result.
 */
KVL_API int kvl_wait(kvl_node *node, kvl_request request, int timeout_ms);

/* The general form: ranges, priorities, and many keys coalesced into few writes. */
struct kvl_op {
	uint32_t size, kind;
	kvl_key *key;
	const void *src;        /* the range's bytes, not the whole value's */
	void *dst;              /* likewise; a broadcast's buffer, on every member */
	uint64_t offset, bytes; /* a range of the value, on element boundaries; bytes is never 0 */
	int32_t priority, root; /* higher priorities are served first */
	uint64_t flags;         /* 0 */
	uint64_t user;          /* comes back in the op's event */
};

/*
 * One request for all the ops, which fails with the first that fails. If any op is invalid, none
 * starts. The array is not kept. With request NULL it blocks.
 */
KVL_API int kvl_submit(kvl_node *node, const struct kvl_op *ops, size_t count,
		       kvl_request *request);

/* ---- Completion queues: one event per op, for event loops and futures ----------------------- */

struct kvl_event {
	uint64_t user;
	int32_t status;        /* 0 or a negative errno */
	uint32_t contributors; /* of a push: how many gave a value. 0 for a pull */
};

KVL_API int kvl_queue_open(kvl_node *node, kvl_queue **queue);

/* Never blocks. If any op is invalid, none starts; otherwise each gives exactly one event. */
KVL_API int kvl_queue_submit(kvl_queue *queue, const struct kvl_op *ops, size_t count);

/*
 * Returns how many events it stored, 0 if the time ran out. timeout_ms: 0 polls, -1 waits.
 *
 * Once the job has failed and no event is left, it returns the failure, unless timeout_ms is 0.
 */
KVL_API int kvl_queue_poll(kvl_queue *queue, struct kvl_event *events, size_t max, int timeout_ms);

/* The message of an event of the last poll, "" if it has none; valid until the next poll. */
KVL_API const char *kvl_queue_error(const kvl_queue *queue, size_t index);

/* Readable while events wait. It belongs to the queue: don't read or close it. */
KVL_API int kvl_queue_fd(const kvl_queue *queue);

/* -EBUSY while ops are pending. Events that were never polled are dropped. NULL is allowed. */
KVL_API int kvl_queue_close(kvl_queue *queue);

#ifdef __cplusplus
}
#endif

/* ---- Initializers --------------------------------------------------------------------------- */

#ifdef __cplusplus
/* kvl_key_spec spec = KVL_KEY_INIT; spec.name = "weights"; */
/* clang-format off */
#define KVL_KEY_INIT {sizeof(struct kvl_key_spec), 0, nullptr, 0, 0, 0, 0, 0}
#define KVL_OP_INIT {sizeof(struct kvl_op), 0, nullptr, nullptr, nullptr, 0, 0, 0, 0, 0, 0}
/* clang-format on */
#else
/* kvl_declare(node, KVL_KEY(.name = "weights", .count = 1000), &key) */
#define KVL_KEY(...) (&(struct kvl_key_spec){.size = sizeof(struct kvl_key_spec), __VA_ARGS__})
#define KVL_OP(...) ((struct kvl_op){.size = sizeof(struct kvl_op), __VA_ARGS__})
#endif

#endif
