/*
 * A worker is these modules. Only the files that implement worker.h include this header. Each
 * module calls only those that are below it here.
 *
 *   progress    who drives the links, and how callers wait
 *   watch       stalls, dead paths and deadlocks
 *   segment     messages, as pieces
 *   objects     the pending ops on objects; objects.h lists its parts
 *   dispatcher  the pending ops, and their turns on their keys
 *   phase       the steps of an op that must agree across stripes
 *   room        reserves memory on the lanes for a write
 *   device      an op's copies from and to device memory, which lib/device makes
 *   layout      checks an op and cuts it into pieces: dense.c, table.c and whole_key.c
 *   op          an op, and what it holds
 *   key         the declared keys
 *   buffer      memory that links can reach
 *   route       the protocol with a lane
 *   lease, stuck, trace
 *
 * Its groups are in lib/collective. They share its poll group, and so its driver.
 */
#pragma once

#include "worker/progress.h"
#include "worker/worker.h"

struct worker {
	kvl_node *node;
	struct control_client *control;
	struct messenger *messenger;
	struct node_lock *lock;
	struct completions *completions;
	struct strands *strands;

	struct progress progress;
	struct segments segments;
	struct objects objects;
	struct dispatcher dispatcher;
	struct keys keys;
	struct buffers buffers;
	struct stager stager;
	struct routes routes;
	struct collectives collectives;
	struct stuck stuck;
	struct pairing pairing;

	pthread_mutex_t declare_lock; /* held across a declaration's round trip; before `lock` */

	bool declaring;
	struct control_revoke *revocations; /* that wait for that to end */
	size_t revocation_count, revocation_capacity;

	struct updater *known_updaters; /* that every server has */
	size_t known_count, known_capacity;
};

static inline void worker_lock(struct worker *worker)
{
	kvi_lock(worker->lock);
}

static inline void worker_unlock(struct worker *worker)
{
	lock_release(worker->lock);
}

/* Unlocks, for a caller that may have started ops or driven the links. */
static inline void worker_leave(struct worker *worker)
{
	kvi_progress_hand_over(&worker->progress);
	lock_release(worker->lock);
}

/* For a status on its way to the caller, so that kvl_close doesn't repeat the job's failure. */
static inline int worker_returns(struct worker *worker, int status)
{
	if (status && status == worker->routes.failure.status)
		worker->control->failure_returned = true;
	return status;
}

/* Returns the job's failure, if there is one. */
static inline int worker_check_job(struct worker *worker)
{
	const struct failure *failure = &worker->routes.failure;

	return failure->status ? worker_returns(worker, kvi_failure_raise(failure)) : 0;
}
