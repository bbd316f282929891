/* SPDX-License-Identifier: Apache-2.0 */
/* Requests and completion queues. */
#ifndef KVLANE_REQUESTS_H
#define KVLANE_REQUESTS_H

#include "base.h"

struct kvl_received;
struct kvl_object_info;

/*
 * Gives a request's result, once; after that the request is stale, and -EINVAL.
 *
 * timeout_ms: 0 polls, -1 waits. -EAGAIN means still pending, and nothing else. When a request
 * fails, no server can write its buffers any more, and their contents are undefined.
 *
 * -EBUSY if another thread is waiting for the request; that thread gets the result. A message
 * handler gets -EDEADLK, and the request stays pending, if it would wait for an op that needs its
 * thread: a send, an op of checkpoints, or a barrier behind a save or a restore.
 */
KVL_API int kvl_wait(kvl_node *node, kvl_request request, int timeout_ms);

/*
 * Workers that provably wait for each other fail the job with -EDEADLK. Most such proofs need to
 * know that no other thread will make the missing call, which is plain if a process has no other.
 * While `on`, the program promises that one thread alone makes this node's calls, and repeats any
 * wait that times out. It suits programs whose other threads only compute, and language bindings.
 */
KVL_API int kvl_set_sole_caller(kvl_node *node, int on);

/*
 * The calls that wait for other nodes are kinds of op too, which can be batched, queued and timed
 * out. An op gives its call's arguments in the fields named here, and has that call's result. A
 * struct, a number or a text at src or name is copied. Buffers, the parts of a message, and what
 * dst and length point to are the library's until the op is complete.
 *
 * The ops of one thread, and those of one array, are issued in order. Then:
 *
 * Ops on one key take effect in the order issued.
 *
 * Barriers, saves and restores run one at a time, in the order issued. A barrier has no order with
 * any other op. A save or a restore comes after the ops on keys, declarations, undeclarations and
 * drops that were issued before it, and ops on keys that are issued after it start when it is over.
 *
 * Declarations, undeclarations and drops run one at a time, in the order issued. They wait for no
 * other op, so wait for a save before you drop a key that it should hold, and for a key's ops
 * before you undeclare it. A declaration's handle can be used once its op is complete.
 *
 * A latecomer's first barrier holds back ops on keys and declarations until it is over; see node.h.
 * An op that fails doesn't stop those after it.
 *
 * Sends have only the order of messages, and ops on a group only the order that groups.h gives.
 * Ops on objects have the order that objects.h gives, and that of ops on keys with a checkpoint.
 */
enum kvl_op_kind {
	KVL_OP_PUSH = 0x80,
	KVL_OP_PULL,
	KVL_OP_PUSHPULL,
	KVL_OP_SET,
	KVL_OP_BROADCAST,
	KVL_OP_SET_ONCE,
	KVL_OP_SET_UPDATER,    /* key; src: a struct kvl_updater */
	KVL_OP_GET_STEPS,      /* key; dst: a uint64_t */
	KVL_OP_SET_STEPS,      /* key; src: a uint64_t */
	KVL_OP_SCAN_ROWS,      /* key; offset, dst and bytes as tables.h says */
	KVL_OP_CLEAR_ROWS,     /* key */
	KVL_OP_DELETE_ROWS,    /* key; ids, or offset; bytes: 8 for each id */
	KVL_OP_COUNT_ROWS,     /* key; dst: a uint64_t */
	KVL_OP_GET_TABLE_STEP, /* likewise */
	KVL_OP_SCAN_CHANGES,   /* as KVL_OP_SCAN_ROWS; src: the step, a uint64_t */
	KVL_OP_SCAN_DELETIONS, /* likewise */

	/*
	 * These are on objects, and all but the last four take a name and an `info`. With a
	 * part_count, src is an array of kvl_part and dst one of kvl_room, and `bytes` is 0.
	 */
	KVL_OP_PUT = 0xa0, /* src, bytes */
	KVL_OP_GET,        /* dst, bytes: its room; length: gets the length, or is NULL; offset */
	KVL_OP_STAT,       /* needs nothing more */
	KVL_OP_AWAIT_VERSION, /* version, timeout_ms */
	KVL_OP_DELETE,        /* its info is that of the deleted version */
	KVL_OP_OBJECT_OPEN,   /* dst: a kvl_object *, for the handle */
	KVL_OP_OBJECT_READ,   /* object, offset, dst, bytes */
	KVL_OP_OBJECT_CLOSE,  /* object */
	KVL_OP_LIST,          /* name: the prefix; src: after; dst: the entries; length: count */
	KVL_OP_OBJECT_USAGE,  /* dst: a struct kvl_object_usage */

	KVL_OP_BARRIER = 0xc0, /* flags: the roles, by default KVL_WORKERS */
	KVL_OP_SAVE,           /* name: the folder; src and bytes: the blob */
	KVL_OP_RESTORE,   /* name: the folder; dst: the blob; length: its room, then its length */
	KVL_OP_READ_BLOB, /* likewise */
	KVL_OP_DECLARE,   /* src: a struct kvl_key_spec; dst: a kvl_key *, for the handle */
	KVL_OP_UNDECLARE, /* key */
	KVL_OP_DROP,      /* name */
	KVL_OP_SEND,      /* src: a struct kvl_envelope, with no on_done */
	KVL_OP_SERVE,     /* complete when the job ends, as kvl_serve */

	/*
	 * These take a group. `bytes` is their call's count, times the size of an element. Members
	 * must agree on a collective's `tag` too, so it can stand for whatever else a program wants
	 * checked.
	 */
	KVL_OP_ALLREDUCE = 0xd0, /* src, dst, bytes, dtype, reduce */
	KVL_OP_REDUCE_SCATTER,   /* likewise */
	KVL_OP_ALLGATHER,        /* src, dst, bytes, dtype */
	KVL_OP_GROUP_BROADCAST,  /* dst, bytes, dtype, root */
	KVL_OP_ALLTOALL,         /* src: the sends; dst: the receives */
	KVL_OP_GROUP_BARRIER,
	KVL_OP_GROUP_SEND,    /* src, bytes, peer, tag */
	KVL_OP_GROUP_RECEIVE, /* dst, bytes, peer, tag, received */
};

/* The general form: ranges, priorities, and many keys coalesced into few writes. */
struct kvl_op {
	uint32_t size, kind; /* a kind of 0 is a push, if there is a src and no dst */
	kvl_key *key;
	const void *src;        /* the range's bytes, not the whole value's */
	void *dst;              /* likewise; a broadcast's buffer, on every member */
	uint64_t offset, bytes; /* a range of the value, on element boundaries; bytes is never 0 */
	int32_t priority, root; /* higher priorities are served first */
	uint64_t flags;         /* 0, or see state.h, objects.h and groups.h */
	uint64_t user;          /* comes back in the op's event */
	/* Tables: one id for each row in `bytes`, or NULL for consecutive ids from `offset` on. */
	const uint64_t *ids;
	const char *name;
	size_t *length;

	kvl_group *group;
	uint32_t dtype, reduce; /* by default f32, and a sum */
	int32_t peer;
	uint32_t tag;
	struct kvl_received *received;

	uint64_t on_device; /* 0, or see device.h */
	void *stream;

	uint32_t part_count;
	int32_t timeout_ms;
	uint64_t version;
	struct kvl_object_info *info;
	kvl_object *object;

	/* A push to a table whose ids share rows: id i gets row places[i] of the src_rows in src.
	 */
	const uint32_t *places;
	uint64_t src_rows;
};

#ifdef __cplusplus
/* clang-format off */
#define KVL_OP_INIT \
	{sizeof(struct kvl_op), 0, nullptr, nullptr, nullptr, 0, 0, 0, 0, 0, 0, nullptr, nullptr, \
	 nullptr, nullptr, 0, 0, 0, 0, nullptr, 0, nullptr, 0, 0, 0, nullptr, nullptr, nullptr, 0}
/* clang-format on */
#else
#define KVL_OP(...) ((struct kvl_op){.size = sizeof(struct kvl_op), __VA_ARGS__})
#endif

/*
 * One request for all the ops, which fails with the first that fails. If any op is invalid, none
 * starts. The array is not kept. With request NULL it blocks; otherwise it waits for no other node.
 * Servers and the scheduler can submit barriers, sends and KVL_OP_SERVE.
 */
KVL_API int kvl_submit(kvl_node *node, const struct kvl_op *ops, size_t count,
		       kvl_request *request);

/*
 * kvl_submit and then kvl_wait, for a caller that blocks but must look up now and then, as for a
 * signal. It is as cheap as a blocking call, since no thread is woken to take the ops over. After
 * -EAGAIN, wait for the request again. It is 0 if no op has started, and mustn't be NULL.
 */
KVL_API int kvl_submit_and_wait(kvl_node *node, const struct kvl_op *ops, size_t count,
				kvl_request *request, int timeout_ms);

/* A worker's queue gives one event for each op, which suits event loops and futures. */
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

#endif
