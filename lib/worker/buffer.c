#include "worker/buffer.h"

#include <hwloc/glibc-sched.h>
#include <sys/mman.h>

static const struct logger *logger_of(const struct buffers *buffers)
{
	return buffers->routes->control->logger;
}

/* Without the lock. */
static void register_region(struct buffers *buffers, struct region *region)
{
	if (!kvi_poll_group_register(&buffers->routes->group, region, REGION_ALL_ACCESS))
		return;
	kvi_log(logger_of(buffers),
		atomic_exchange(&buffers->told_of_memlock, true) ? LOG_DEBUG : LOG_WARN,
		"%s. Until then this memory is copied by the CPUs, where it could go one-sided",
		kvl_error());
}

static void report_unshared(struct buffers *buffers, const struct region *region)
{
	kvi_log(logger_of(buffers),
		atomic_exchange(&buffers->told_of_file_limit, true) ? LOG_DEBUG : LOG_WARN,
		"can't share %s with the servers on this host: raise ulimit -f. Until then this "
		"memory is copied, where they could reach it directly",
		kvi_bytes_text(region->size).text);
}

/* NULL if it can't be loaded. Both pools may be growing, and then the first to load it wins. */
static hwloc_topology_t topology_of(struct buffers *buffers)
{
	hwloc_topology_t loaded, none = NULL;

	if (!buffers->topology && kvi_topology_load(&loaded) == 0 &&
	    !atomic_compare_exchange_strong(&buffers->topology, &none, loaded))
		hwloc_topology_destroy(loaded);
	return buffers->topology;
}

/* Beside the worker's NICs if they are in one place, and otherwise beside the calling thread. */
static void place_region(struct buffers *buffers, const struct region *region)
{
	struct poll_group *group = &buffers->routes->group;
	hwloc_topology_t topology = topology_of(buffers);
	hwloc_cpuset_t near = NULL;
	cpu_set_t cpus;

	if (!topology)
		return;
	if (group->options->bind != BIND_NONE && kvi_poll_group_nic_cpus(group, &cpus))
		near = hwloc_bitmap_alloc();
	if (near)
		hwloc_cpuset_from_glibc_sched_affinity(topology, near, &cpus, sizeof(cpus));
	kvi_place_memory_near(topology, near, region->base, region_mapped_bytes(region));
	hwloc_bitmap_free(near);
}

/* Without the lock. */
static int make_region(struct buffers *buffers, struct arena *arena, size_t bytes,
		       struct region **made)
{
	int status = kvi_arena_map(arena, bytes, made);

	if (status)
		return status;

	struct region *region = *made;

	if (arena->shareable && region->fd < 0)
		report_unshared(buffers, region);
	place_region(buffers, region);
	/* A job that never outgrows the first regions takes only the pages that it touches. */
	if (region->fd >= 0 && !arena->scratch && region->size > FIRST_ZONE_BYTES)
		kvi_region_use_huge_pages(region);
	if (arena == &buffers->pinned.arena) {
		kvi_region_use_huge_pages(region);
		status = kvi_stager_pin(buffers->stager, region);
	}
	if (status)
		kvi_arena_unmap(region);
	else
		register_region(buffers, region);
	return status;
}

/* No link has seen a new region, so a job that fails meanwhile has nothing to fence in it. */
static int pool_alloc(struct buffers *buffers, struct pool *pool, size_t bytes, struct block *block)
{
	int status = kvi_arena_take(&pool->arena, bytes, block);

	if (status != -ENOSPC)
		return status;
	lock_release(buffers->lock);
	pthread_mutex_lock(&pool->growth_lock);
	kvi_lock(buffers->lock);
	status = kvi_arena_take(&pool->arena, bytes, block);
	if (status == -ENOSPC) {
		struct region *region;

		lock_release(buffers->lock);
		status = make_region(buffers, &pool->arena, bytes, &region);
		kvi_lock(buffers->lock);
		if (!status)
			status = kvi_arena_add(&pool->arena, region, bytes, block);
	}
	pthread_mutex_unlock(&pool->growth_lock);
	return status;
}

/*
 * A failed job's pinned memory is never used again, so only its unmapping needs a fence. That must
 * come after this, as a device would keep the old pages of a region that is mapped again.
 */
static void unpin_region(struct buffers *buffers, struct region *region, bool has_failed)
{
	kvi_stager_unpin(buffers->stager, region);
	if (has_failed)
		kvi_buffers_fence(buffers, region, NULL, 0);
}

static void pool_trim(struct buffers *buffers, struct pool *pool)
{
	for (struct region *region; (region = kvi_arena_next_retired(&pool->arena));) {
		bool has_failed = buffers->routes->failure.status;

		kvi_routes_withdraw(buffers->routes, region);
		lock_release(buffers->lock);
		kvi_poll_group_deregister(&buffers->routes->group, region);
		if (pool == &buffers->pinned)
			unpin_region(buffers, region, has_failed);
		kvi_arena_unmap(region);
		kvi_lock(buffers->lock);
	}
}

int kvi_staging_alloc(struct buffers *buffers, size_t bytes, struct block *block)
{
	return pool_alloc(buffers, &buffers->staging, bytes, block);
}

int kvi_staging_take(struct buffers *buffers, size_t bytes, struct block *block)
{
	return kvi_arena_take(&buffers->staging.arena, bytes, block);
}

void kvi_staging_free(struct buffers *buffers, const struct block *block)
{
	kvi_arena_put(&buffers->staging.arena, block);
}

void kvi_staging_trim(struct buffers *buffers)
{
	pool_trim(buffers, &buffers->staging);
}

/* Pinning is slow, so a region stays until an op finds it empty and too small. */
static int alloc_pinned(void *owner, size_t bytes, struct block *block)
{
	struct buffers *buffers = owner;
	int status = kvi_arena_take(&buffers->pinned.arena, bytes, block);

	if (status != -ENOSPC)
		return status;
	kvi_arena_retire_huge(&buffers->pinned.arena);
	pool_trim(buffers, &buffers->pinned);
	return pool_alloc(buffers, &buffers->pinned, bytes, block);
}

static void free_pinned(void *owner, const struct block *block)
{
	kvi_arena_put(&((struct buffers *)owner)->pinned.arena, block);
}

static void abort_for_device(void *owner)
{
	kvi_error_set("failed: %s", kvl_error());
	kvi_control_abort(((struct buffers *)owner)->routes->control, -EIO, kvl_error());
}

const struct stager_handler kvi_buffers_stager_handler = {alloc_pinned, free_pinned,
							  abort_for_device};

static void insert(struct buffers *buffers, struct buffer *buffer)
{
	buffer->by_end.key = (uintptr_t)buffer->start + buffer->bytes;
	kvi_tree_insert(&buffers->by_end, &buffer->by_end);
}

int kvi_buffers_alloc(struct buffers *buffers, size_t bytes, void **start)
{
	struct buffer *buffer = calloc(1, sizeof(*buffer));

	if (!buffer)
		return kvi_fail_memory("the list of buffers");
	kvi_lock(buffers->lock);

	int status = pool_alloc(buffers, &buffers->allocated, bytes, &buffer->block);

	if (status) {
		free(buffer);
		pool_trim(buffers, &buffers->allocated);
	} else {
		*start = buffer->start = buffer->block.start;
		buffer->bytes = bytes;
		insert(buffers, buffer);
	}
	lock_release(buffers->lock);
	return status;
}

/* Takes the lock. Ops can find the buffer only once it `is_ready`. */
static int claim_addresses(struct buffers *buffers, struct buffer *buffer, bool is_ready)
{
	int status = 0;

	kvi_lock(buffers->lock);

	const struct buffer *next = buffers_search(buffers, buffer->start);

	if (next && (uintptr_t)next->start < (uintptr_t)buffer->start + buffer->bytes)
		status = kvi_fail(
			-EEXIST, "kvl_register: the %zu bytes at %p overlap the %s buffer at %p",
			buffer->bytes, (void *)buffer->start,
			next->registered ? "registered" : "kvl_alloc", (void *)next->start);
	else if (is_ready)
		insert(buffers, buffer);
	lock_release(buffers->lock);
	return status;
}

/* One allocation, which begins with the buffer. */
struct registration {
	struct buffer buffer;
	struct region region;
};

int kvi_buffers_register(struct buffers *buffers, void *start, size_t bytes)
{
	size_t slack = (uintptr_t)start % kvi_page_size();

	if (bytes > SIZE_MAX / 2 || msync((char *)start - slack, bytes + slack, MS_ASYNC) < 0)
		return kvi_fail(-EFAULT, "kvl_register: the %zu bytes at %p are not all mapped",
				bytes, start);

	struct registration *own = malloc(sizeof(*own));

	if (!own)
		return kvi_fail_memory("a registration");
	own->region = (struct region){.base = start, .size = bytes, .fd = -1};
	own->buffer = (struct buffer){
		.start = start, .bytes = bytes, .block.region = &own->region, .registered = true};

	int status = claim_addresses(buffers, &own->buffer, false);

	if (!status) {
		register_region(buffers, &own->region);
		/* Another thread may have registered some of it meanwhile. */
		status = claim_addresses(buffers, &own->buffer, true);
	}
	if (status) {
		kvi_poll_group_deregister(&buffers->routes->group, &own->region);
		free(own);
	}
	return status;
}

/* May release the lock. */
static void free_buffer(struct buffers *buffers, struct buffer *buffer)
{
	kvi_tree_remove(&buffers->by_end, &buffer->by_end);
	if (buffer->registered) {
		lock_release(buffers->lock);
		kvi_poll_group_deregister(&buffers->routes->group, buffer->block.region);
		kvi_lock(buffers->lock);
	} else {
		kvi_arena_put(&buffers->allocated.arena, &buffer->block);
		pool_trim(buffers, &buffers->allocated);
	}
	free(buffer);
}

int kvi_buffers_release(struct buffers *buffers, void *start, bool registered)
{
	const char *call = registered ? "kvl_unregister" : "kvl_free";
	int status = 0;

	kvi_lock(buffers->lock);

	struct buffer *buffer = buffers_search(buffers, start);

	if (!buffer || buffer->start != start || buffer->registered != registered) {
		status =
			kvi_fail(-EINVAL, "%s: %p is not the start of a buffer from this node's %s",
				 call, start, registered ? "kvl_register" : "kvl_alloc");
	} else if (buffer->users) {
		status =
			kvi_fail(-EBUSY, "%s: a pending request uses the buffer at %p; wait for it",
				 call, start);
	} else {
		free_buffer(buffers, buffer);
	}
	lock_release(buffers->lock);
	return status;
}

void kvi_buffers_fence(const struct buffers *buffers, struct region *region, void *dst,
		       size_t bytes)
{
	/* A registered buffer's region has no id, and no lane maps it. */
	if (!region || !region->id || !buffers->allocated.arena.shareable)
		return;
	if (kvi_region_unshare(region))
		kvi_log(logger_of(buffers), LOG_ERROR, "%s", kvl_error());
	else if (dst)
		kvi_region_isolate(dst, bytes);
}

static void pool_init(struct pool *pool)
{
	kvi_arena_init(&pool->arena);
	pthread_mutex_init(&pool->growth_lock, NULL);
}

void kvi_buffers_init(struct buffers *buffers, struct node_lock *lock, struct routes *routes,
		      struct stager *stager)
{
	*buffers = (struct buffers){
		.lock = lock,
		.routes = routes,
		.stager = stager,
		.allocated.arena.what = "a buffer",
		/* The arenas' regions go to the same links, so their ids must differ. */
		.staging.arena = {.what = "staging an op",
				  .scratch = true,
				  .last_id = UINT32_MAX / 2},
		.pinned.arena = {.what = "staging device memory",
				 .scratch = true,
				 .keeps_huge = true,
				 .last_id = UINT32_MAX / 4 * 3},
	};
	pool_init(&buffers->allocated);
	pool_init(&buffers->staging);
	pool_init(&buffers->pinned);
}

/* Otherwise private memory is better: more huge pages, no descriptors. */
void kvi_buffers_share(struct buffers *buffers)
{
	buffers->allocated.arena.shareable = buffers->staging.arena.shareable = true;
	buffers->pinned.arena.shareable = true;
}

static void pool_destroy(struct buffers *buffers, struct pool *pool)
{
	kvi_arena_retire_all(&pool->arena);
	pool_trim(buffers, pool);
	kvi_arena_destroy(&pool->arena);
	pthread_mutex_destroy(&pool->growth_lock);
}

void kvi_buffers_destroy(struct buffers *buffers)
{
	kvi_lock(buffers->lock);
	for (struct buffer *buffer; (buffer = buffers_search(buffers, NULL));)
		free_buffer(buffers, buffer);
	pool_destroy(buffers, &buffers->allocated);
	pool_destroy(buffers, &buffers->staging);
	pool_destroy(buffers, &buffers->pinned);
	lock_release(buffers->lock);
	if (buffers->topology)
		hwloc_topology_destroy(buffers->topology);
}
