/*
 * A worker's state, all of it under one lock.
 *
 *   worker.c    links, and the job's failure
 *   buffer.c    kvl_alloc and kvl_register
 *   key.c       declarations
 *   drop.c      keys that are dropped
 *   submit.c    checks a caller's ops, and makes requests of them
 *   plan.c      cuts an op into pieces, and stages rows and compressed values
 *   op.c        an op's life: its turn on its key, its pieces, its end
 *   phase.c     the steps of an op that must agree across stripes
 *   piece.c     the protocol with a lane
 *   queue.c     completion queues
 *   segment.c   messages, as ops
 *   barrier.c   barriers, and becoming a member
 *   checkpoint.c  kvl_save and kvl_restore
 *   lease.c     an observer's right to write
 *   stuck.c     its part in proving a deadlock
 *   progress.c  who drives the links, and how callers wait
 *   report.c    stalls and counters
 *   link_info.c    the network under a link
 */
#pragma once

#include "base/buffer_cache.h"
#include "base/slab.h"
#include "base/stall.h"
#include "mem/arena.h"
#include "sum/sum.h"
#include "wire/record.h"
#include "worker/buffer.h"
#include "worker/trace.h"
#include "worker/worker.h"

/* A lane, as a worker sees it. */
struct route {
	struct worker *worker;
	struct link *link; /* NULL once the job has failed */
	unsigned server;
	enum transport transport;
	struct list backlog; /* pieces whose record waits for credit */
	uint32_t inline_used;
	struct link_counters counters;
	struct kvl_key *message_key; /* what messages are ops of; made when first needed */
};

struct key_stripe {
	struct route *route;
	struct span span;
	/* From the lane's last reply: how to read the value without it. Version 0 if we can't. */
	uint64_t version;
	struct handle value;
	uint32_t stamp; /* of the last write that it had seen */
	bool cut_short;
};

struct kvl_key {
	struct worker *worker;
	unsigned declarations; /* 0: the handle is stale */
	uint32_t id;
	struct spec spec;
	uint64_t stripe_bytes;
	unsigned stripe_count;
	struct key_stripe *stripes;

	bool has_value; /* for certain; see op.c */
	bool is_dropped;
	uint32_t dropper;
	bool is_for_messages; /* no key of the program's: see segment.c */
	/* Of 2-bit compression. A round may be refused, so its push leaves what it owes aside. */
	float *residual, *next_residual;
	uint64_t lasting_stamps; /* stripes that differ for good; see phase.c */

	uint32_t next_round;
	uint32_t placed_round;         /* the scheduler's count, at the latest declaration */
	struct list waiting;           /* ops whose turn hasn't come */
	unsigned active;               /* ops whose turn has */
	unsigned ticketless;           /* those of them that wait for their tickets */
	bool barred;                   /* by an active op that later ones might overtake */
	const struct op *last_awaited; /* scratch, for op.c */
};

/* The first failure among several things. A message is only allocated when there is one. */
struct outcome {
	int status;
	char *message;
};

struct request {
	size_t ops_left;
	bool awaited;
	struct outcome outcome;
};

struct kvl_queue {
	struct worker *worker;
	bool open;
	size_t ops_left;
	struct list done; /* ops */
	int fd;
	bool fd_wanted, fd_set;
	struct outcome *errors; /* of the last poll's events */
	size_t error_count, error_capacity;
};

/* Where an op's rows went. It is kept out of the staging, which lanes can write. */
struct row_map {
	size_t size;
	uint8_t *stripes; /* of each row */
	char *results[];  /* by stripe: its next row of the result, in the staging */
};

enum op_phase { PHASE_VALUE, PHASE_TICKET, PHASE_FENCE, PHASE_DECIDE, PHASE_MAIN };

struct op {
	struct list node;     /* on its key while it waits; on its queue when done */
	struct list age_node; /* on the worker while pending */
	struct kvl_op args;   /* with the buffers that its kind doesn't use set to NULL */
	struct buffer *src_buffer, *dst_buffer;
	struct request *request; /* or else: */
	struct kvl_queue *queue;

	struct segment *segment; /* that it carries */
	bool passes_pause;       /* a handler waits for it, or it needs no other worker */
	struct block staging;    /* if the lanes don't get the caller's own bytes */
	struct row_map *row_map; /* on a table */

	struct stall stall;
	uint32_t round, admissions; /* as in its requests */
	bool bars;                  /* its key */
	struct list pieces;
	unsigned open; /* pieces of this phase that have no answer yet */
	enum op_phase phase;
	uint32_t ordering; /* flags of its requests */
	struct ticket ticket;
	unsigned tries;  /* of a pull, before this one */
	uint64_t stamps; /* a hash of those that the last one saw */
	uint32_t contributors;
	struct outcome outcome;
};

enum piece_state {
	PIECE_NEW,
	PIECE_UNSENT,   /* in the backlog */
	PIECE_SENT,     /* the lane may use its buffers */
	PIECE_READING,  /* the value, by itself */
	PIECE_CHECKING, /* then the version */
	PIECE_DONE,
};

/* An op's part on one stripe. */
struct piece {
	struct list op_node, backlog_node;
	struct op *op;
	struct key_stripe *stripe;
	struct span part; /* of a value */
	uint64_t rows;    /* of a table */
	struct request_sizes sizes;
	char *src, *dst;
	const struct region *src_region, *dst_region;
	enum piece_state state;
	bool is_inline;
	struct transfer transfer;
};

enum background_state { BACKGROUND_BUSY, BACKGROUND_IDLE, BACKGROUND_ASLEEP_ON_LINKS };

struct worker {
	kvl_node *node;
	struct control_client *control;
	struct messenger *messenger;
	const struct logger *logger;
	pthread_mutex_t lock;
	atomic_uint contenders;
	pthread_mutex_t declare_lock; /* held across a declaration's round trip; before `lock` */
	pthread_mutex_t barrier_lock; /* and across a call's barriers; before that */

	const struct sum_kernels *kernels;
	struct poll_group group;
	struct route *routes;
	struct trace *trace; /* or NULL */
	struct failure failure;
	bool retired;

	struct slab keys, ops, pieces, requests, queues;
	struct buffer_cache row_maps;
	struct kvl_key **keys_by_id;
	size_t key_capacity;
	struct list pending; /* ops, oldest first */
	size_t program_ops;  /* those of them that aren't messages */
	bool frozen;         /* none of those may start */
	bool gathering;      /* for a checkpoint; an op with passes_pause may start all the same */
	bool outsider;       /* it came late, and is no member yet; changes under both locks */
	bool listening;
	bool handler_waits; /* for an op */
	bool handler_moved; /* it began what others may wait for, since the scheduler last asked */
	enum lease lease;
	unsigned leased_writes; /* under way */
	bool lease_used;        /* since the last look */
	uint64_t next_lease_look;

	bool declaring;
	struct control_revoke *revocations; /* that wait for that to end */
	size_t revocation_count, revocation_capacity;

	bool has_sole_caller, is_stuck;
	uint64_t next_look;

	struct updater *known_updaters; /* that every server has, under declare_lock */
	size_t known_count, known_capacity;

	struct arena arena, staging;
	struct buffers buffers;
	hwloc_topology_t topology; /* loaded with the first region */
	bool told_of_memlock;

	struct spin spin;
	uint64_t next_path_check;
	bool driven;         /* by a waiting caller */
	struct list waiters; /* other callers */
	pthread_cond_t changed;
	struct thread background;
	enum background_state background_state;
	pthread_cond_t background_needed;
};

/* progress.c */
void kvi_worker_lock(struct worker *worker);
/* False, and without the lock, if the time runs out. */
bool kvi_worker_lock_within(struct worker *worker, uint64_t patience);
int kvi_progress_start(struct worker *worker);
/* Without the lock. The worker has retired or failed. */
void kvi_progress_stop(struct worker *worker);
/* Returns whether `done` came true before the time-out. */
bool kvi_progress_await(struct worker *worker, bool (*done)(const void *), const void *subject,
			int timeout_ms);
/* Something that a caller may be waiting for has happened. */
void kvi_progress_notify(struct worker *worker);
/* The caller leaves, perhaps with ops pending. */
void kvi_progress_hand_over(struct worker *worker);

static inline void worker_unlock(struct worker *worker)
{
	pthread_mutex_unlock(&worker->lock);
}

/* For a status on its way to the caller, so that kvl_close doesn't repeat the job's failure. */
static inline int worker_returns(struct worker *worker, int status)
{
	if (status && status == worker->failure.status)
		worker->control->failure_returned = true;
	return status;
}

/* key.c */
/* What they owed was for values that a restore has replaced. */
void kvi_keys_clear_residuals(struct worker *worker);
void kvi_keys_destroy(struct worker *worker);

/* drop.c */
void kvi_key_take_revocation(struct worker *worker, struct control_revoke order);
void kvi_keys_end_declaring(struct worker *worker);
int kvi_key_check_not_dropped(const struct kvl_key *key);
/* When a dropped key's last op has ended. */
void kvi_key_let_go(struct kvl_key *key);

/* lease.c. For one write; if false, the write must wait. */
bool kvi_lease_acquire(struct worker *worker);
void kvi_lease_release(struct worker *worker);
/* Gives back a lease that has been idle, and returns when to look again. */
uint64_t kvi_lease_watch(struct worker *worker);
/* False if it makes no sense. */
bool kvi_lease_take_order(struct worker *worker, bool granted);

/* stuck.c. By a caller whose wait has no end. Returns when to call it again. */
uint64_t kvi_worker_look_if_stuck(struct worker *worker, bool in_barrier, uint64_t now);
void kvi_worker_retract_stuck(struct worker *worker);
/* Returns the scheduler's echo, unless a handler may yet start what another worker waits for. */
void kvi_worker_confirm_paused(struct worker *worker, const struct control_message *echo);

/* Before anything that a stuck worker would not do. */
static inline void worker_note_progress(struct worker *worker)
{
	if (worker->is_stuck)
		kvi_worker_retract_stuck(worker);
}

/* submit.c. Starts all of the ops or none. */
int kvi_ops_submit(struct worker *worker, const struct kvl_op *ops, size_t count, enum op_form form,
		   struct request *request, struct kvl_queue *queue);

/* plan.c */
/* Gives a checked op its pieces, and copies what the caller need not keep. */
int kvi_op_plan(struct worker *worker, struct op *op);
/* When its turn has come, and when all its pieces have succeeded. */
void kvi_op_compress(const struct op *op);
void kvi_op_keep_results(const struct op *op);

/* barrier.c. No op starts in between. Without the lock. */
void kvi_worker_freeze(struct worker *worker, bool finish_ops);
void kvi_worker_thaw(struct worker *worker);
/* One BARRIER and its release. Likewise. */
int kvi_worker_meet(struct worker *worker, struct control_message *message, const char *purpose);

/* segment.c */
int kvi_segment_receive(struct route *route, const struct record *record);
void kvi_segment_done(struct worker *worker, struct op *op);

/* op.c */
/* NULL when memory runs out. */
struct op *kvi_op_new(struct worker *worker);
/* What held them back may be gone. */
void kvi_ops_start_waiting(struct worker *worker);
/* As kvi_progress_await, for the ops of `owner`, which is a request or a queue. */
bool kvi_ops_await(struct worker *worker, bool (*done)(const void *), const void *owner,
		   int timeout_ms);
/* With this thread's error. */
void kvi_ops_refuse_waiting(struct kvl_key *key, int status);
void kvi_op_free(struct worker *worker, struct op *op);
void kvi_op_begin(struct worker *worker, struct op *op, uint64_t now);
void kvi_op_piece_done(struct worker *worker, struct piece *piece, int status, const char *message);
/* Once no lane can reach their buffers. */
void kvi_ops_fail_all(struct worker *worker);
const char *kvi_outcome_message(const struct outcome *outcome);

/* report.c. Reports a stall if one is due, and returns when to look again. */
uint64_t kvi_worker_watch_stalls(struct worker *worker, uint64_t now);

/* phase.c */
bool kvi_op_needs_ticket(const struct op *op);
void kvi_op_ask_for_value(struct op *op);
void kvi_op_enter_first_phase(struct op *op);
void kvi_op_take_reply(struct op *op, const struct reply_record *reply);
/* When every piece of a phase has succeeded. False if that was the last. */
bool kvi_op_enter_next_phase(struct op *op);

/* piece.c */
extern const struct link_handler kvi_piece_link_handler;
void kvi_piece_start(struct piece *piece);
void kvi_piece_transfer_done(struct worker *worker, struct piece *piece);

/* queue.c */
void kvi_queue_add_event(struct kvl_queue *queue, struct op *op);
void kvi_queues_destroy(struct worker *worker);

static inline bool worker_is_member(const struct worker *worker)
{
	return !worker->control->options->observer && !worker->outsider;
}

static inline uint32_t op_flags(const struct op *op)
{
	const struct kvl_op *args = &op->args;

	if (!spec_is_table(&args->key->spec) || !op_has_extent(args->kind))
		return (uint32_t)args->flags;
	return (uint32_t)args->flags | REQUEST_ROWS |
	       (args->src || (op_writes(args->kind) && !op_is_push(args->kind)) ? REQUEST_VALUES
										: 0);
}

/* How many bytes of an op's buffers stand for so many of the value. */
static inline uint64_t op_buffer_bytes(const struct kvl_op *args, uint64_t value_bytes)
{
	return op_is_on_state(args->kind) ? spec_state_bytes(&args->key->spec, value_bytes)
					  : value_bytes;
}

/* The range of the value that an op is about. */
static inline struct span op_range(const struct kvl_op *args)
{
	if (!op_is_on_state(args->kind))
		return (struct span){args->offset, args->bytes};

	uint64_t size = dtype_size(args->key->spec.dtype), wide = op_buffer_bytes(args, size);

	return (struct span){args->offset / wide * size, args->bytes / wide * size};
}
