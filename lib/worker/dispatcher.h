/*
 * The pending ops, each from its turn on its key to its end.
 *
 * Ops on one key go one at a time, which keeps their order over stripes, chunks and one-sided
 * reads, and bounds what a lane must park. The exceptions are on async keys: a lane applies an
 * inline op, and a table's ops, in the order sent, so the next may follow at once.
 *
 * A call here may start ops. Their requests leave when the caller flushes the poll group.
 */
#pragma once

#include "message/messenger.h"
#include "worker/layout.h"
#include "worker/lease.h"
#include "worker/stuck.h"
#include "worker/trace.h"

struct dispatcher {
	/* Set before kvi_dispatcher_init. */
	struct control_client *control;
	struct messenger *messenger;
	struct node_lock *lock;
	struct keys *keys;
	struct stuck *stuck;
	const struct sum_kernels *kernels;
	struct trace *trace; /* or NULL */

	struct op_pool pool;
	struct list pending; /* oldest first */
	size_t count;        /* of those */
	struct list to_compress;
	unsigned compressing;
	bool is_ending; /* no compression may begin */

	struct write_lease lease;
	bool is_observer;
	bool outsider; /* it came late, and is no member yet */

	/* An op waits for the saves and restores that were issued before it, unless it
	 * passes_pause. */
	uint32_t checkpoints_issued, checkpoints_ended;
	bool frozen;        /* no op at all may start */
	bool handler_waits; /* for an op */
	bool handler_moved; /* it began what others may wait for, since the scheduler last asked */
};

void kvi_dispatcher_init(struct dispatcher *dispatcher, struct buffers *buffers);
void kvi_dispatcher_destroy(struct dispatcher *dispatcher);

static inline bool dispatcher_is_member(const struct dispatcher *dispatcher)
{
	return !dispatcher->is_observer && !dispatcher->outsider;
}

static inline bool dispatcher_has_checkpoint(const struct dispatcher *dispatcher)
{
	return dispatcher->checkpoints_issued != dispatcher->checkpoints_ended;
}

/* Whether no op is pending but those that come after a checkpoint. */
bool kvi_dispatcher_is_drained(const void *dispatcher);

/*
 * Takes over a list of ops that have their pieces and their completions. There are `checkpoints`
 * among them, and an op's epoch counts those of the list that are before it.
 */
void kvi_dispatcher_add(struct dispatcher *dispatcher, struct list *ops, uint32_t checkpoints,
			uint64_t now);
/* With this thread's error. The op may have ended meanwhile. */
void kvi_dispatcher_end_lookup(struct dispatcher *dispatcher, uint64_t op_handle, int status);
/* When a poll has left pieces on the pool's list: advances their ops. */
void kvi_dispatcher_advance(struct dispatcher *dispatcher);
/* What held ops back may be gone. */
void kvi_dispatcher_start_waiting(struct dispatcher *dispatcher);

static inline bool dispatcher_has_compression(const struct dispatcher *dispatcher)
{
	return !list_empty(&dispatcher->to_compress) && !dispatcher->is_ending;
}

/* If so, the calling thread takes an op, and then compresses it. That releases the lock. */
struct op *kvi_dispatcher_claim_compression(struct dispatcher *dispatcher);
void kvi_dispatcher_compress(struct dispatcher *dispatcher, struct op *op);

/* The message handler waits for a request or a queue. Its ops may start despite a pause. */
void kvi_dispatcher_let_pass(struct dispatcher *dispatcher, const struct waitable *awaited);
/* Returns the scheduler's echo, unless a handler may yet start what another worker waits for. */
void kvi_dispatcher_confirm_paused(struct dispatcher *dispatcher,
				   const struct control_message *echo);

/* Fails the ops of a dropped key that haven't started, and lets go of it after the others. */
void kvi_dispatcher_revoke(struct dispatcher *dispatcher, struct control_revoke order);

/* Returns once no thread reads an op's source to compress it, or will. May release the lock. */
void kvi_dispatcher_stop_compression(struct dispatcher *dispatcher);
/* After that, and once the links are closed: fences the ops' memory, and then fails them. */
void kvi_dispatcher_fail(struct dispatcher *dispatcher, const struct failure *failure);
