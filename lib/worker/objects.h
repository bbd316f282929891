/*
 * The pending ops on objects, each from its turn on its name to its end. Reads of one name go side
 * by side, and a put or a deletion goes alone. Its parts, each calling only those below it:
 *
 *   object_steps   the exchanges that make up an op
 *   object_op      an op, its arguments and its results
 *   object_device  moves the parts that are on a device
 *   object_list    merges the lanes' pages of names
 *   object_route   one request and its reply
 *
 * A call here may start ops. Their requests leave when the caller flushes the poll group.
 */
#pragma once

#include "worker/object_op.h"
#include "worker/stuck.h"
#include "worker/trace.h"

struct objects {
	/* Set before kvi_objects_init. */
	struct stuck *stuck;
	struct trace *trace; /* or NULL */

	struct object_pool pool;
	struct list pending, waiting; /* oldest first; the second has the waits for versions */
	size_t count;                 /* of both */
	size_t active; /* those that a checkpoint waits for: not paused, and no wait */
	size_t paused_count;
	struct list paused;
	uint32_t epoch; /* how many saves and restores have ended */
	struct slab turns;
	struct tree turns_by_hash;
};

void kvi_objects_init(struct objects *objects, struct worker *worker, struct buffers *buffers);
/* Once the routes are open. */
int kvi_objects_open(struct objects *objects);
/* After the links are closed. */
void kvi_objects_close(struct objects *objects);

/* Takes over a list of new ops. Their epochs count from `checkpoints_issued`. */
void kvi_objects_add(struct objects *objects, struct list *ops, uint32_t checkpoints_issued,
		     uint64_t now);

static inline bool objects_have_work(const struct objects *objects)
{
	return !list_empty(&objects->pool.routes.answered);
}

/* Whether some op may end with no help from a worker that this one waits for. */
static inline bool objects_may_move(const struct objects *objects)
{
	return objects->count > objects->paused_count;
}

void kvi_objects_advance(struct objects *objects);
/* Starts the ops that waited for so many checkpoints. */
void kvi_objects_resume(struct objects *objects, uint32_t checkpoints_ended);
/* The message handler waits for a request or a queue. Its ops start despite a pause. */
void kvi_objects_let_pass(struct objects *objects, const struct waitable *awaited);

/* Logs a stall if one is due. Returns when to call it again. */
uint64_t kvi_objects_watch(struct objects *objects, uint64_t now);
/* For an inspector. False if no op has started. */
bool kvi_objects_describe_oldest(struct objects *objects, struct report_wait *wait, char *text,
				 size_t size);

/* The worker is leaving, and has no other op pending. */
void kvi_objects_cancel_waits(struct objects *objects);
/* Once the links are closed: first this, for all of the worker's memory, and then the next. */
void kvi_objects_fence(const struct objects *objects);
void kvi_objects_fail(struct objects *objects, const struct failure *failure);
