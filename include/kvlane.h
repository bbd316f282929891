/* SPDX-License-Identifier: Apache-2.0 */
/*
 * kvlane moves and sums tensors between training processes.
 *
 * Errors.    Calls return 0 or a negative errno; kvl_error() then gives this thread's full message.
 *              -EINVAL     a bad argument or setting, or workers that disagree; nothing changed
 *              -EBUSY      the buffer, key or queue has requests pending, or a request has a waiter
 *              -ECONNRESET a node that the call needs died, aborted or can't be reached
 *              -ETIMEDOUT  a node that the call needs fell silent, or the job never assembled
 *              -EDEADLK    the job has failed, as its workers provably wait for each other
 *              -ECANCELED  this node aborted or closed
 *              -EPERM      the node's role doesn't allow the call, or this is a forked child
 * Roles.     Memory, keys, their ops and queues, and checkpoints are for workers only.
 * Threads.   Any thread may make any call at any time, except that nothing may run beside, or
 *            after, the call that ends a handle: kvl_close, kvl_undeclare, kvl_queue_close.
 * Structs.   Those that callers fill, but for kvl_part, begin with their size and have no padding,
 *            so they can grow. Zero is every field's default.
 * Process.   The library has no signal handlers, and never aborts or exits. Several nodes can live
 *            in one process; all that they share is the news of an RDMA device that fails.
 */
#ifndef KVLANE_H
#define KVLANE_H

#include <stddef.h>
#include <stdint.h>

#define KVL_VERSION_MAJOR 0
#define KVL_VERSION_MINOR 2
#define KVL_VERSION_PATCH 0

#define KVL_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kvl_node kvl_node;
typedef struct kvl_key kvl_key;
typedef struct kvl_queue kvl_queue;
typedef struct kvl_kept kvl_kept;
typedef uint64_t kvl_request; /* never 0; a stale one is an error, not a crash */

/* Values differ between enums, so that one in the wrong field is refused. */
enum kvl_role { KVL_ROLE_WORKER = 0x10, KVL_ROLE_SERVER, KVL_ROLE_SCHEDULER };
enum kvl_dtype { KVL_F32 = 0x20, KVL_F64, KVL_F16, KVL_BF16, KVL_I32, KVL_I64, KVL_I8, KVL_U8 };
enum kvl_mode { KVL_MODE_SYNC = 0x40, KVL_MODE_ASYNC };
enum kvl_reduce { KVL_REDUCE_SUM = 0x50, KVL_REDUCE_MEAN };
enum kvl_update {
	KVL_UPDATE_ASSIGN = 0x60,
	KVL_UPDATE_ADD,
	/* These have settings, and so come by kvl_set_updater. */
	KVL_UPDATE_SGD,
	KVL_UPDATE_ADAM,
	KVL_UPDATE_ADAMW,
	KVL_UPDATE_ADAGRAD,
	KVL_UPDATE_CUSTOM,
};
enum kvl_op_kind {
	KVL_OP_PUSH = 0x80,
	KVL_OP_PULL,
	KVL_OP_PUSHPULL,
	KVL_OP_SET,
	KVL_OP_BROADCAST,
	KVL_OP_SET_ONCE,
};
enum kvl_compression { KVL_COMPRESS_NONE = 0xa0, KVL_COMPRESS_2BIT, KVL_COMPRESS_BF16 };

/* The message of this thread's last failed call; valid until its next call. Never NULL. */
KVL_API const char *kvl_error(void);

/* The version of the library that is running, such as "0.2.0". */
KVL_API const char *kvl_version(void);

/* ---- Nodes ---------------------------------------------------------------------------------- */

/*
 * Joins a job, and returns when every node has joined. With no settings at all the job is this
 * process alone, or with the other ranks that mpirun, srun or torchrun started.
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
 * Fails the job; an elastic job only drops an observer that calls it. Pending and later requests
 * fail here, and the peers' errors carry the reason, which may be NULL. kvl_close must follow.
 */
KVL_API int kvl_abort(kvl_node *node, const char *reason);

/*
 * Leaves the job and frees the node with its keys, queues and buffers, whatever it returns.
 *
 * A worker with nothing pending leaves the rounds, and the others go on; see KVL_KEY_UNEVEN. With
 * requests pending it aborts, as by kvl_abort, and returns -EBUSY. A node that runs a server or the
 * scheduler returns after the last worker has left, with the job's failure if it failed meanwhile.
 * NULL is allowed.
 *
 * If the job had failed before, it returns that failure, unless a call or an event on this node has
 * given it already, or this node called kvl_abort.
 */
KVL_API int kvl_close(kvl_node *node);

KVL_API enum kvl_role kvl_node_role(const kvl_node *node);
/* Counts from 0 within a role. Observers and an elastic job's empty places count as workers. */
KVL_API int kvl_rank(const kvl_node *node);
KVL_API int kvl_num_workers(const kvl_node *node);
KVL_API int kvl_num_servers(const kvl_node *node);

/*
 * The members are the workers that rounds wait for. These give their number, and this worker's
 * place among them in rank order (-EPERM if it is none), as of its last kvl_barrier or the start.
 */
KVL_API int kvl_num_members(const kvl_node *node);
KVL_API int kvl_member_rank(const kvl_node *node);

/* What carries this worker's traffic to a server: "rdma", "shm" or "tcp". NULL on an error. */
KVL_API const char *kvl_transport(const kvl_node *node, int server);

/*
 * Waits for every worker that hasn't closed. It doesn't wait for pending requests.
 *
 * A worker that joined an elastic job late is in no round and holds up no barrier until it has
 * called this. That first call waits for its pending requests, and then for a barrier of the others
 * at which no round is open.
 */
KVL_API int kvl_barrier(kvl_node *node);

/* Sets of roles. */
#define KVL_WORKERS 0x100u
#define KVL_SERVERS 0x200u
#define KVL_SCHEDULER 0x400u

/*
 * Waits until every node that plays one of the roles has called this with the same set; a node of
 * a joint job calls once, however many it plays. A node is in one barrier at a time.
 */
KVL_API int kvl_barrier_among(kvl_node *node, uint32_t roles);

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
 * flags: 0, for host memory. -EEXIST if it overlaps a registered or allocated buffer, and -EFAULT
 * if it isn't all mapped.
 */
KVL_API int kvl_register(kvl_node *node, void *buffer, size_t bytes, uint32_t flags);

/* -EBUSY while a request uses the buffer; -EINVAL unless it was given to kvl_register. */
KVL_API int kvl_unregister(kvl_node *node, void *buffer);

/* ---- Keys ----------------------------------------------------------------------------------- */

/* A key starts as zeros; with this flag, other operations wait for a set or a broadcast. */
#define KVL_KEY_NEEDS_INIT 1u
/* An f16 or bf16 key keeps an f32 copy of its value, to which updates are applied. */
#define KVL_KEY_MASTER_COPY 2u
/* The key is a table: rows of `count` elements under any 64-bit ids. See "Tables" below. */
#define KVL_KEY_TABLE 4u
/*
 * Sums go on without members that have closed. Otherwise such a round changes nothing, and fails
 * with -ENOTCONN, unless it is a mean, nobody gives a value, or the job is elastic.
 */
#define KVL_KEY_UNEVEN 8u

/*
 * A sync key applies one push of every member together, as a round, summed in rank order; an async
 * key applies each push as it comes. The sum, or the mean, replaces the value or is added to it.
 *
 * f16 and bf16 are summed in f32 and rounded once. Integer sums wrap; an integer mean is that of
 * the true sum, rounded towards zero.
 */
struct kvl_key_spec { /* defaults: f32, sync, sum, assign */
	uint32_t size, flags;
	const char *name; /* 1 to 255 bytes of UTF-8, with no control characters; copied */
	uint64_t count;   /* of elements */
	uint32_t dtype, mode, reduce, update;

	/*
	 * Async keys: a member's push waits while it would put that member more than this many
	 * pushes ahead of the slowest. 0 is no bound.
	 */
	uint32_t staleness;

	/*
	 * How pushes to an f32 key that is no table travel. KVL_COMPRESS_2BIT sends each element as
	 * -threshold, 0 or +threshold (default 0.5), and carries the rest over to the next push.
	 */
	uint32_t compression;
	double threshold;

	/* A table's rows start uniform in [-init_range, init_range), by their id and the seed. */
	double init_range;
	uint64_t seed;

	/*
	 * Optional: the sizes of the value or of a row, at most 64, whose product is `count`;
	 * copied. Declarations and restores that have a shape must have the same, and an export
	 * keeps it.
	 */
	const uint64_t *shape;
	uint64_t dimensions;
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
 * Servers free the key once every declaration of it has been undone, and a worker that declares it
 * after that gets a new key, without the value. So if others have yet to declare it, wait for them
 * first, in a round or a barrier. kvl_close undoes none; kvl_drop frees what it leaves.
 *
 * -EBUSY if this is the handle's last declaration and it has ops pending.
 */
KVL_API int kvl_undeclare(kvl_key *key);

/*
 * Frees a key, whoever declared it, and returns when no worker has an op on it. Its ops that wait,
 * and all later ones on the old handles, fail with -ENOENT; kvl_undeclare still frees a handle.
 * Declaring the name again makes a new key. -ENOENT if there is no such key.
 */
KVL_API int kvl_drop(kvl_node *node, const char *name);

/* ---- Operations ----------------------------------------------------------------------------- */

/*
 * These take whole values: a wrong length is -EINVAL. With request NULL they block; otherwise they
 * return at once, and kvl_wait gives the result. The buffers are the library's until then.
 *
 * One worker's operations on one key take effect in the order issued; different keys are
 * independent. A blocking sync push waits for every member, so blocking calls need one key order.
 * Writes by several workers take one order on the whole value, except that an async key may
 * interleave pushes which accumulate, and its pulls see writes that are under way.
 */

/* Complete when applied. With src NULL a sync push is in the round and adds nothing. */
KVL_API int kvl_push(kvl_key *key, const void *src, size_t bytes, kvl_request *request);

/* A pull of a sync key sees the whole of one round or set. An observer's holds nobody up. */
KVL_API int kvl_pull(kvl_key *key, void *dst, size_t bytes, kvl_request *request);

/*
 * A push, and the value that it left. src may equal dst, but not overlap it otherwise. On an async
 * key of up to 4 KiB this is atomic, and so with KVL_UPDATE_ADD an add-and-fetch.
 */
KVL_API int kvl_pushpull(kvl_key *key, const void *src, void *dst, size_t bytes,
			 kvl_request *request);

/* Replaces the value: no round, no updater. */
KVL_API int kvl_set(kvl_key *key, const void *src, size_t bytes, kvl_request *request);

/*
 * A set that does nothing if the key was ever set, pushed to or restored, so that a restarted chief
 * doesn't wipe the model. Of several at once, one wins whole; its event has one contributor.
 */
KVL_API int kvl_set_once(kvl_key *key, const void *src, size_t bytes, kvl_request *request);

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

/*
 * Workers that provably wait for each other fail the job with -EDEADLK. Most such proofs need to
 * know that no other thread will make the missing call, which is plain if a process has no other.
 * While `on`, the program promises that one thread alone makes this node's calls, and repeats any
 * wait that times out. It suits programs whose other threads only compute, and language bindings.
 */
KVL_API int kvl_set_sole_caller(kvl_node *node, int on);

/* The general form: ranges, priorities, and many keys coalesced into few writes. */
struct kvl_op {
	uint32_t size, kind; /* a kind of 0 is a push, if there is a src and no dst */
	kvl_key *key;
	const void *src;        /* the range's bytes, not the whole value's */
	void *dst;              /* likewise; a broadcast's buffer, on every member */
	uint64_t offset, bytes; /* a range of the value, on element boundaries; bytes is never 0 */
	int32_t priority, root; /* higher priorities are served first */
	uint64_t flags;         /* 0, or see "State" below */
	uint64_t user;          /* comes back in the op's event */
	/* Tables: one id for each row in `bytes`, or NULL for consecutive ids from `offset` on. */
	const uint64_t *ids;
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

/* ---- Tables --------------------------------------------------------------------------------- */

/*
 * A table's ops name rows. Ids may come in any order and be repeated, and the list may be empty;
 * `bytes` must be `count` rows, and the ids are copied. A row that was never pushed or set has its
 * initial value and takes no memory. Many ops on an async table are in flight at once, in order.
 *
 * A push sums the rows given for one id, in rank order and then list order, and updates those rows
 * only. In a sync round each member has a list of its own, and counts as a contributor unless its
 * src is NULL, which needs an empty list. A kvl_op can set rows; the last of a repeated id wins.
 */
KVL_API int kvl_push_rows(kvl_key *table, const uint64_t *ids, size_t count, const void *src,
			  size_t bytes, kvl_request *request);
KVL_API int kvl_pull_rows(kvl_key *table, const uint64_t *ids, size_t count, void *dst,
			  size_t bytes, kvl_request *request);
KVL_API int kvl_pushpull_rows(kvl_key *table, const uint64_t *ids, size_t count, const void *src,
			      void *dst, size_t bytes, kvl_request *request);
/* The rows of the ids first, first + 1, ... */
KVL_API int kvl_pull_row_range(kvl_key *table, uint64_t first, size_t count, void *dst,
			       size_t bytes, kvl_request *request);

/* ---- Updaters: optimizers that run on the servers ------------------------------------------- */

/* PyTorch's form of SGD, Adam or AdaGrad, where the default is MXNet's. AdamW is PyTorch's. */
#define KVL_UPDATER_PYTORCH 1u

/* docs/updaters.md has the formulas. The gradient is the sum or mean, rescaled and then clipped. */
struct kvl_updater {
	uint32_t size, flags;
	uint32_t kind, reserved; /* enum kvl_update; the default is KVL_UPDATE_SGD */
	const char *name;        /* KVL_UPDATE_CUSTOM: as the servers registered it */
	double learning_rate;
	double weight_decay;
	double rescale;      /* default 1 */
	double clip;         /* to [-clip, clip]; 0 is none */
	double momentum;     /* SGD */
	double beta1, beta2; /* Adam and AdamW; defaults 0.9 and 0.999 */
	double epsilon;      /* default 1e-8; AdaGrad's is 1e-7, and 1e-10 in PyTorch's form */
};

/*
 * Sets how the key's later pushes change its value. The struct is copied. On a sync key this is a
 * round: every member gives the same settings at the same point among its pushes, or all get
 * -EINVAL and nothing changes. On an async key the last call, by any worker, holds for all.
 *
 * New settings of the same updater keep its state and step count; another updater starts afresh.
 * Optimizers need a floating-point key. -ENOENT names a server that lacks a custom updater; the
 * first use of each name blocks until the servers have registered it or called kvl_serve.
 */
KVL_API int kvl_set_updater(kvl_key *key, const struct kvl_updater *updater, kvl_request *request);

/* A part of a value, or one row, for a custom updater. All of it is valid during the call only. */
struct kvl_update_call {
	const char *key;
	const struct kvl_updater *updater; /* as given, with defaults filled in */
	uint64_t step;                     /* of the key, from 1 */
	uint64_t position;                 /* the first element's index, or the row's id */
	uint64_t count;                    /* of elements */
	const void *sum;                   /* or the mean; neither rescaled nor clipped */
	void *value;
	void *state[2];           /* as many as registered: float, or double for an f64 key */
	uint32_t dtype, reserved; /* of sum and value: the key's, or KVL_F32 with a master copy */
};

/*
 * On each server before kvl_serve, or on each worker of a joint job. `states` is 0, 1 or 2 numbers
 * to keep for each element; they start at zero and are in checkpoints. The function runs on the
 * lanes' threads, on several at once, and must not block or call this library.
 *
 * -EEXIST if the name is taken.
 */
KVL_API int kvl_register_updater(kvl_node *node, const char *name, unsigned states,
				 void (*update)(void *context, const struct kvl_update_call *call),
				 void *context);

/* ---- State: for frameworks that keep checkpoints of their own -------------------------------- */

/*
 * With one of these in its flags, a kvl_op that is a pull or a set is of the key's master copy, or
 * of its updater's first or second state, and its range or rows count in that: f32 elements, or
 * f64 for an f64 key. A state that the updater lacks reads as zeros, and setting it is -EINVAL.
 * Setting the master copy sets the value too. A server holds a copy of its part meanwhile.
 */
#define KVL_OP_MASTER_COPY 0x100u
#define KVL_OP_STATE0 0x200u
#define KVL_OP_STATE1 0x400u

/* The updater's step count, below 2^63. Like all here, these are in no round. */
KVL_API int kvl_get_steps(kvl_key *key, uint64_t *steps);
KVL_API int kvl_set_steps(kvl_key *key, uint64_t steps);

/*
 * Gives some of the ids of the rows that were ever written, in no order. *cursor starts as 0.
 * *count has the room in `ids`, and gets their number, which is 0 only at the end. A scan gives
 * each row once, if it was there at the start and the table isn't cleared or restored meanwhile.
 */
KVL_API int kvl_scan_rows(kvl_key *table, uint64_t *cursor, uint64_t *ids, size_t *count);

/* Frees every row with its state, so that all have their initial values again. */
KVL_API int kvl_clear_rows(kvl_key *table);

/* ---- Checkpoints ---------------------------------------------------------------------------- */

/*
 * Every worker that hasn't closed calls these together, with the same folder, and all get the same
 * result. Each call first waits for its worker's pending ops; ops issued meanwhile start after it.
 * Those that a message handler waits for may come before it, as docs/messages.md says.
 * Observers aren't waited for. One that makes the call gets the others' result, and gives no blob.
 * The servers do the reading and writing, so they must all see the folder. A relative path starts
 * at the working directory of the lowest rank.
 */

/*
 * Saves every key with its updater, state and step count, and the blob of the lowest rank (NULL for
 * none, at most 1 GiB). The folder keeps the newest sound checkpoint before this one too. A save
 * that fails leaves the earlier ones as they were. -EBUSY if another job saves to the folder.
 */
KVL_API int kvl_save(kvl_node *node, const char *folder, const void *blob, size_t bytes);

/*
 * Loads the folder's newest checkpoint, on any number of servers. Its keys must have been declared,
 * with the same type, count and shape; other keys stay as they are. A refusal changes nothing.
 *
 * *bytes gives the room in `blob`, and gets the blob's length, even if that is too much; both may
 * be NULL to do without it.
 *
 * -ENOENT if there is no checkpoint, -EBADMSG naming a damaged file, -ERANGE with too little room,
 * -ENOTSUP for the format of a later release. A read that fails in mid-load fails the job: -EIO.
 */
KVL_API int kvl_restore(kvl_node *node, const char *folder, void *blob, size_t *bytes);

/* Gives the blob as kvl_restore would, but loads no key and waits for no other worker. */
KVL_API int kvl_read_blob(kvl_node *node, const char *folder, void *blob, size_t *bytes);

/* ---- Messages: for programs with server logic of their own ---------------------------------- */

struct kvl_part {
	const void *data;
	size_t bytes;
};

/* A request or a reply, as it arrives. Its parts are aligned to 16 bytes. */
struct kvl_message {
	uint32_t role; /* the sender's */
	int32_t rank;
	uint32_t to_role; /* in a joint job, which of this node's roles it is for */
	uint32_t part_count;
	const struct kvl_part *parts;
	uint64_t tag; /* a reply has its request's */
};

#define KVL_EVERY_RANK (-1)

struct kvl_envelope {
	uint32_t size;
	uint32_t roles; /* KVL_WORKERS, KVL_SERVERS, KVL_SCHEDULER, or several */
	int32_t rank;   /* within one role, or KVL_EVERY_RANK, which includes the sender */
	uint32_t part_count;
	const struct kvl_part *parts; /* at most 1024; the array is copied, the data is not */
	uint64_t tag;
	/* Optional. Runs on the message thread, for each reply, which is valid during the call. */
	void (*on_reply)(void *context, const struct kvl_message *reply);
	void *context;
	/* Optional. Runs there once the send is complete; kvl_error() explains a failure. */
	void (*on_done)(void *context, int status);
};

/*
 * Sends a request from any role. It is complete when every destination has replied, and the parts
 * are the library's until then. Requests from one node to another are handled in the order sent.
 * With request NULL it blocks, which the message thread can't: -EDEADLK. With on_done, request must
 * be NULL and the call returns at once; if with 0, on_done runs once, before kvl_close ends.
 *
 * -ENOTCONN if the one worker addressed has left, or one leaves without replying; -ENOSYS from a
 * node that serves with no handler; -ENOMEM if a node has no memory for the request or its reply.
 */
KVL_API int kvl_send(kvl_node *node, const struct kvl_envelope *envelope, kvl_request *request);

/*
 * Sets this node's handler, once; requests wait for it until kvl_serve or kvl_close. It runs on the
 * node's one message thread, and owns the request until it gives it to kvl_reply.
 */
KVL_API int kvl_on_message(kvl_node *node,
			   void (*handler)(void *context, struct kvl_message *request),
			   void *context);

/*
 * Answers a request, at any time and from any thread, and frees it unless the arguments are bad.
 * The parts are copied, and may be the request's own. It never blocks.
 */
KVL_API int kvl_reply(kvl_node *node, struct kvl_message *request, const struct kvl_part *parts,
		      size_t count);

/*
 * As kvl_reply, but large parts are sent from where they are, so the data must stay as it is until
 * `release` runs. If the call returns 0 it does so once, on the message thread; otherwise never.
 */
KVL_API int kvl_reply_in_place(kvl_node *node, struct kvl_message *request,
			       const struct kvl_part *parts, size_t count,
			       void (*release)(void *context), void *context);

/*
 * Keeps the data of a request or a reply where it is, past kvl_reply, on_reply and even kvl_close,
 * until kvl_release. The keeper may write to it. The message itself ends as it would have.
 */
KVL_API int kvl_keep(const struct kvl_message *message, kvl_kept **kept);

/* Undoes one kvl_keep. NULL is allowed. */
KVL_API void kvl_release(kvl_kept *kept);

/* ---- Counters: what `kvlane status` shows --------------------------------------------------- */

/* One end of a link between a worker and one of a server's lanes, since the job started. */
struct kvl_link_counters {
	uint32_t size;
	uint32_t role; /* of the far end */
	int32_t rank;  /* likewise */
	uint32_t lane; /* within the server */
	const char *transport;

	/* Finished ones, with the values, rows and messages that they moved. */
	uint64_t requests, bytes_sent, bytes_received;
	uint64_t credit_stalls; /* times that this end had to queue for room at the other */

	/* At a server: rounds to which this worker came last, and how long others waited for it. */
	uint64_t rounds_last, waited_ns;
};

/*
 * Fills in the counters of this node's link number `link`; set their `size` first. A worker has a
 * link to each lane, a server one from each worker to each of its lanes, and a worker that runs a
 * server has both. They count from 0, and -ENOENT is past the last. It works after a failure too.
 */
KVL_API int kvl_counters(kvl_node *node, size_t link, struct kvl_link_counters *counters);

#ifdef __cplusplus
}
#endif

/* ---- Initializers --------------------------------------------------------------------------- */

#ifdef __cplusplus
/* kvl_key_spec spec = KVL_KEY_INIT; spec.name = "weights"; */
/* clang-format off */
#define KVL_KEY_INIT \
	{sizeof(struct kvl_key_spec), 0, nullptr, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, nullptr, 0}
#define KVL_OP_INIT {sizeof(struct kvl_op), 0, nullptr, nullptr, nullptr, 0, 0, 0, 0, 0, 0, nullptr}
#define KVL_UPDATER_INIT {sizeof(struct kvl_updater), 0, 0, 0, nullptr, 0, 0, 0, 0, 0, 0, 0, 0}
#define KVL_ENVELOPE_INIT \
	{sizeof(struct kvl_envelope), 0, 0, 0, nullptr, 0, nullptr, nullptr, nullptr}
/* clang-format on */
#else
/* kvl_declare(node, KVL_KEY(.name = "weights", .count = 1000), &key) */
#define KVL_KEY(...) (&(struct kvl_key_spec){.size = sizeof(struct kvl_key_spec), __VA_ARGS__})
#define KVL_OP(...) ((struct kvl_op){.size = sizeof(struct kvl_op), __VA_ARGS__})
#define KVL_UPDATER(...) (&(struct kvl_updater){.size = sizeof(struct kvl_updater), __VA_ARGS__})
#define KVL_ENVELOPE(...) (&(struct kvl_envelope){.size = sizeof(struct kvl_envelope), __VA_ARGS__})
#endif

#endif
