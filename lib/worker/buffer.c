/*
 * The memory that links can reach directly. Only what the caller has allocated or registered is
 * here: a cache keyed by address would go on moving the old pages after a free and a new mmap.
 */
#include <sys/mman.h>

#include "base/array.h"
#include "mem/placement.h"
#include "worker/state.h"

static void report_unpinned(struct worker *worker)
{
	kvi_log(worker->logger, worker->told_of_memlock ? LOG_DEBUG : LOG_WARN,
		"%s. Until then this memory is copied by the CPUs, where it could go one-sided",
		kvl_error());
	worker->told_of_memlock = true;
}

static void place_and_pin(struct worker *worker, struct region *region, bool huge)
{
	if (worker->topology || kvi_topology_load(&worker->topology) == 0)
		kvi_place_memory_here(worker->topology, region->base, region->size);
	if (huge)
		kvi_region_use_huge_pages(region);
	if (kvi_rdma_pin(&worker->hub, region, RIGHTS_BUFFER))
		report_unpinned(worker);
}

/* A job that never outgrows the first small regions takes only the pages that it touches. */
static void buffers_created(void *owner, struct region *region)
{
	place_and_pin(owner, region, region->size > FIRST_ZONE_BYTES);
}

static void staging_created(void *owner, struct region *region)
{
	place_and_pin(owner, region, false);
}

static void region_retiring(void *owner, struct region *region)
{
	struct worker *worker = owner;

	for (size_t lane = 0; lane < worker->member->lane_count; lane++)
		if (worker->routes[lane].link)
			kvi_link_withdraw(worker->routes[lane].link, region);
	kvi_rdma_unpin(&worker->hub, region);
}

void kvi_buffers_init(struct worker *worker)
{
	static const struct arena_hooks hooks = {buffers_created, region_retiring};
	static const struct arena_hooks staging_hooks = {staging_created, region_retiring};

	worker->arena = (struct arena){.hooks = &hooks, .owner = worker, .what = "a buffer"};
	kvi_arena_init(&worker->arena);
	/* The two arenas' regions go to the same links, so their ids must differ. */
	worker->staging = (struct arena){.hooks = &staging_hooks,
					 .owner = worker,
					 .what = "staging an op",
					 .scratch = true,
					 .last_id = UINT32_MAX / 2};
	kvi_arena_init(&worker->staging);
}

/* The index of the first buffer that ends after `address`. */
static size_t search(const struct worker *worker, const void *address)
{
	size_t low = 0, high = worker->buffers.count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;
		const struct buffer *buffer = worker->buffers.by_address[middle];

		if ((uintptr_t)buffer->start + buffer->bytes <= (uintptr_t)address)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

int kvi_buffer_find(const struct worker *worker, const void *start, size_t bytes,
		    struct buffer **found)
{
	size_t index = search(worker, start);
	struct buffer *buffer =
		index < worker->buffers.count ? worker->buffers.by_address[index] : NULL;

	*found = NULL;
	if (!buffer || (uintptr_t)start < (uintptr_t)buffer->start)
		return 0;

	size_t offset = (size_t)((const char *)start - buffer->start);

	if (range_fits(offset, bytes, buffer->bytes))
		*found = buffer;
	else if (!buffer->registered)
		return kvi_fail(-EINVAL,
				"%zu bytes at offset %zu overrun a kvl_alloc buffer of %zu", bytes,
				offset, buffer->bytes);
	return 0;
}

static int new_buffer(struct worker *worker, struct buffer **buffer)
{
	*buffer = NULL;
	if (array_reserve(worker->buffers.by_address, worker->buffers.capacity,
			  worker->buffers.count + 1))
		*buffer = calloc(1, sizeof(**buffer));
	return *buffer ? 0 : kvi_fail_memory("the list of buffers");
}

static void insert(struct worker *worker, struct buffer *buffer)
{
	size_t index = search(worker, buffer->start);

	memmove(&worker->buffers.by_address[index + 1], &worker->buffers.by_address[index],
		(worker->buffers.count++ - index) * sizeof(struct buffer *));
	worker->buffers.by_address[index] = buffer;
}

int kvi_buffer_alloc(struct worker *worker, size_t bytes, void **start)
{
	struct buffer *buffer;

	kvi_worker_lock(worker);

	int status = new_buffer(worker, &buffer);

	if (!status)
		status = kvi_arena_alloc(&worker->arena, bytes, &buffer->block);
	if (status) {
		free(buffer);
	} else {
		*start = buffer->start = buffer->block.start;
		buffer->bytes = bytes;
		insert(worker, buffer);
	}
	worker_unlock(worker);
	return status;
}

static int check_registrable(const struct worker *worker, char *start, size_t bytes)
{
	size_t index = search(worker, start);
	size_t slack = (uintptr_t)start % kvi_page_size();

	if (bytes > SIZE_MAX / 2 || msync(start - slack, bytes + slack, MS_ASYNC) < 0)
		return kvi_fail(-EFAULT, "kvl_register: the %zu bytes at %p are not all mapped",
				bytes, (void *)start);
	if (index < worker->buffers.count &&
	    (uintptr_t)worker->buffers.by_address[index]->start < (uintptr_t)start + bytes)
		return kvi_fail(
			-EEXIST, "kvl_register: the %zu bytes at %p overlap the %s buffer at %p",
			bytes, (void *)start,
			worker->buffers.by_address[index]->registered ? "registered" : "kvl_alloc",
			(void *)worker->buffers.by_address[index]->start);
	return 0;
}

static void pin_callers_memory(struct worker *worker, struct region *region)
{
	int status = kvi_rdma_pin(&worker->hub, region, RIGHTS_BUFFER);

	if (status == -EFAULT) { /* constants and read-only files can still be pushed */
		kvi_rdma_unpin(&worker->hub, region);
		region->read_only = true;
		status = kvi_rdma_pin(&worker->hub, region, RIGHTS_PEER_READS);
	}
	if (status)
		report_unpinned(worker);
}

int kvi_buffer_register(struct worker *worker, void *start, size_t bytes)
{
	struct region *region = malloc(sizeof(*region));
	struct buffer *buffer;

	if (!region)
		return kvi_fail_memory("a registration");
	kvi_worker_lock(worker);

	int status = check_registrable(worker, start, bytes);

	if (!status)
		status = new_buffer(worker, &buffer);
	if (status) {
		free(region);
	} else {
		*region = (struct region){.base = start, .size = bytes, .fd = -1};
		*buffer = (struct buffer){start, bytes, {.region = region}, .registered = true};
		pin_callers_memory(worker, region);
		insert(worker, buffer);
	}
	worker_unlock(worker);
	return status;
}

static void free_buffer(struct worker *worker, struct buffer *buffer)
{
	if (buffer->registered) {
		kvi_rdma_unpin(&worker->hub, buffer->block.region);
		free(buffer->block.region);
	} else {
		kvi_arena_free(&worker->arena, &buffer->block);
	}
	free(buffer);
}

int kvi_buffer_release(struct worker *worker, void *start, bool registered)
{
	const char *call = registered ? "kvl_unregister" : "kvl_free";
	int status = 0;

	kvi_worker_lock(worker);

	size_t index = search(worker, start);
	struct buffer *buffer =
		index < worker->buffers.count ? worker->buffers.by_address[index] : NULL;

	if (!buffer || buffer->start != start || buffer->registered != registered) {
		status =
			kvi_fail(-EINVAL, "%s: %p is not the start of a buffer from this node's %s",
				 call, start, registered ? "kvl_register" : "kvl_alloc");
	} else if (buffer->users) {
		status =
			kvi_fail(-EBUSY, "%s: a pending request uses the buffer at %p; wait for it",
				 call, start);
	} else {
		memmove(&worker->buffers.by_address[index], &worker->buffers.by_address[index + 1],
			(--worker->buffers.count - index) * sizeof(struct buffer *));
		free_buffer(worker, buffer);
	}
	worker_unlock(worker);
	return status;
}

void kvi_buffers_destroy(struct worker *worker)
{
	while (worker->buffers.count)
		free_buffer(worker, worker->buffers.by_address[--worker->buffers.count]);
	free(worker->buffers.by_address);
	kvi_arena_destroy(&worker->arena);
	kvi_arena_destroy(&worker->staging);
	if (worker->topology)
		hwloc_topology_destroy(worker->topology);
}
