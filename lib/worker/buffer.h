/*
 * The memory that links can reach directly: the buffers of kvl_alloc and kvl_register, and the
 * library's own staging. Only what the caller has allocated or registered is here: a cache keyed by
 * address would go on moving the old pages after a free and a new mmap.
 *
 * Mapping, filling and registering a region can take seconds, and so can undoing that. The calls
 * that say so release the worker's lock meanwhile.
 */
#pragma once

#include "base/tree.h"
#include "device/stage.h"
#include "mem/arena.h"
#include "mem/placement.h"
#include "request/lock.h"
#include "worker/route.h"

struct buffer {
	struct tree_node by_end;
	char *start;
	size_t bytes;
	struct block block; /* from the arena, or else only its region, which is the buffer's own */
	bool registered;
	unsigned users; /* ops and segments; it can't be freed while it has any */
};

struct pool {
	struct arena arena;
	/* Taken before the worker's lock, so that threads which find no room add one region. */
	pthread_mutex_t growth_lock;
};

struct buffers {
	struct node_lock *lock;
	struct routes *routes;
	struct stager *stager;
	struct tree by_end;
	struct pool allocated, staging, pinned;
	_Atomic(hwloc_topology_t) topology; /* loaded with the first region */
	atomic_bool told_of_memlock, told_of_file_limit;
};

/* For the stager, whose owner they are. */
extern const struct stager_handler kvi_buffers_stager_handler;

void kvi_buffers_init(struct buffers *buffers, struct node_lock *lock, struct routes *routes,
		      struct stager *stager);
/* A lane in another process on this host will map the regions. Before the first is made. */
void kvi_buffers_share(struct buffers *buffers);
/* Without the lock, and after the links are closed. */
void kvi_buffers_destroy(struct buffers *buffers);

/* The caller doesn't hold the lock. */
int kvi_buffers_alloc(struct buffers *buffers, size_t bytes, void **start);
int kvi_buffers_register(struct buffers *buffers, void *start, size_t bytes);
int kvi_buffers_release(struct buffers *buffers, void *start, bool registered);

/* The first buffer that ends after `address`, or NULL. */
static inline struct buffer *buffers_search(const struct buffers *buffers, const void *address)
{
	struct tree_node *node = tree_at_least(&buffers->by_end, (uintptr_t)address + 1);

	return node ? container_of(node, struct buffer, by_end) : NULL;
}

/*
 * Counts a user of the buffer that holds these bytes, and sets `held`. Leaves it alone for memory
 * that isn't in one buffer. -EINVAL for an overrun.
 */
static inline int buffers_hold(const struct buffers *buffers, const void *start, size_t bytes,
			       struct buffer **held)
{
	struct buffer *buffer = buffers_search(buffers, start);

	if (!buffer || (uintptr_t)start < (uintptr_t)buffer->start)
		return 0;
	if (bytes <= buffer->by_end.key - (uintptr_t)start) {
		buffer->users++;
		*held = buffer;
	} else if (!buffer->registered) {
		return kvi_fail(-EINVAL,
				"%zu bytes at offset %zu overrun a kvl_alloc buffer of %zu", bytes,
				(size_t)((const char *)start - buffer->start), buffer->bytes);
	}
	return 0;
}

/* Harmless on NULL. */
static inline void buffer_let_go(struct buffer *buffer)
{
	if (buffer)
		buffer->users--;
}

static inline struct region *buffer_region(const struct buffer *buffer)
{
	return buffer ? buffer->block.region : NULL;
}

/* May release the lock. */
int kvi_staging_alloc(struct buffers *buffers, size_t bytes, struct block *block);
/* Never releases the lock, and fails instead. */
int kvi_staging_take(struct buffers *buffers, size_t bytes, struct block *block);
/* Never releases the lock. It may leave a region for kvi_staging_trim. */
void kvi_staging_free(struct buffers *buffers, const struct block *block);

static inline bool staging_needs_trim(const struct buffers *buffers)
{
	return !list_empty(&buffers->staging.arena.retired);
}

/* Releases the lock. */
void kvi_staging_trim(struct buffers *buffers);

/*
 * After the links are closed, for the region of each buffer of each request that is under way. A
 * lane on this host may be stopped, and go on later with our regions still mapped. It must then
 * neither write a destination, nor sum what the caller has since put in a source.
 */
void kvi_buffers_fence(const struct buffers *buffers, struct region *region, void *dst,
		       size_t bytes);
