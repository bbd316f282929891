/*
 * A stage is pinned host memory that stands in for an op's device buffers, and the copies between
 * the two. The links see only the host memory. Each op has room for all of its data, so none waits
 * for room that another holds, and workers may push their keys in any order.
 *
 * Nothing is loaded, started or polled before the first stage. Unless a function says otherwise,
 * its caller holds the worker's lock.
 */
#pragma once

#include "base/reactor.h"
#include "device/copier.h"
#include "kvlane.h"
#include "mem/arena.h"
#include "request/lock.h"

struct stager_handler {
	/* From regions that have been through kvi_stager_pin. May release the lock. */
	int (*alloc)(void *owner, size_t bytes, struct block *block);
	void (*free)(void *owner, const struct block *block);
	/* With this thread's error. No stage of that device will move on. */
	void (*fault)(void *owner);
};

struct stager {
	/* Set before kvi_stager_init. */
	struct node_lock *lock;
	struct reactor *reactor; /* whose driver takes the news */
	const struct stager_handler *handler;
	void *owner;

	bool is_polled;
	struct poller poller;
	struct list spares; /* stages, which keep their events */

	pthread_mutex_t driver_lock; /* for the callers' use of the driver; never under `lock` */
	bool is_loaded;
	_Atomic(struct gpu *) home; /* in whose context memory is pinned, for all devices */
	struct copier copier;
};

struct stage {
	struct copy_job job;
	struct stager *stager;
	struct block block;
	/* Once this is set, it is called when the job has moved on, while the links are polled. */
	void (*advance)(struct stage *stage);
	void *owner, *context;

	struct list node;
	struct copy *room; /* for the job's copies */
	size_t capacity;
};

/* What an op needs. Zeros, and then a kvi_stage_plan_add for each of its device buffers. */
struct stage_plan {
	bool has_device;
	int ordinal;
	uint64_t bytes;
	size_t copies[DIRECTIONS]; /* at most */
};

/* Its thread polls for `spin_time` after its last work, before it naps. */
void kvi_stager_init(struct stager *stager, uint64_t spin_time);
/* Without the lock, with no stage left, and once all is unpinned. */
void kvi_stager_destroy(struct stager *stager);

/* Without the lock. */
int kvi_stager_pin(struct stager *stager, const struct region *region);
void kvi_stager_unpin(struct stager *stager, const struct region *region);

/* Whether some op will move on with no help from another node. */
static inline bool stager_is_busy(struct stager *stager)
{
	return stager->is_polled && kvi_copier_is_busy(&stager->copier);
}

/* -EINVAL unless `on_device` is made of the known flags, and of both if the op works in place. */
int kvi_check_on_device(const struct kvl_op *args, bool is_in_place);

/* Without the lock. Checks where a buffer is, which isn't empty, and makes room for it. */
int kvi_stage_plan_add(struct stager *stager, struct stage_plan *plan, const void *start,
		       uint64_t bytes);
/* Likewise, for one that may be host memory, and then needs no room. */
int kvi_stage_plan_add_any(struct stager *stager, struct stage_plan *plan, const void *start,
			   uint64_t bytes, bool *is_on_device);
/* Releases the lock. The stage's copies will come after the work that the stream has now. */
int kvi_stage_open(struct stager *stager, const struct stage_plan *plan, void *stream,
		   int32_t priority, struct stage **opened);
/* When this returns no copy is in flight. It never waits for the caller's stream. */
void kvi_stage_close(struct stage *stage);

/* Add those of a direction in the order of their host addresses. None is allowed yet. */
struct copy *kvi_stage_add_copy(struct stage *stage, enum direction direction, char *host,
				const void *device, uint64_t bytes);
/* Uses a copy that is done again, with its host memory, and allows all of it. */
void kvi_stage_repeat_copy(struct copy *copy, const void *device, uint64_t bytes);
/* The copy of exactly these bytes, or NULL. */
struct copy *kvi_stage_find_copy(const struct stage *stage, enum direction direction,
				 const char *host, uint64_t bytes);
/* Allows all of the copies of that direction, to their ends. */
void kvi_stage_allow(struct stage *stage, enum direction direction);
/* Whether the stream has done its work, and each copy to the host has done its first part. */
bool kvi_stage_has_begun(const struct stage *stage);
/* Likewise, and all of its parts. */
bool kvi_stage_is_loaded(const struct stage *stage);

static inline bool stage_holds(const struct stage *stage, const char *host)
{
	return (uintptr_t)host - (uintptr_t)stage->block.start < stage->block.bytes;
}

/* Of a buffer in a stage. */
static inline uint64_t stage_room(uint64_t bytes)
{
	return round_up(bytes, CACHE_LINE);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares a variable */
#define stage_for_each_copy(item, stage, direction)                                                \
	for (struct copy *item = (stage)->job.copies[direction];                                   \
	     item < (stage)->job.copies[direction] + (stage)->job.counts[direction]; item++)
/* NOLINTEND(bugprone-macro-parentheses) */
