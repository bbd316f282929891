/*
 * The memory that links can reach directly. Only what the caller has allocated or registered is
 * here: a cache keyed by address would go on moving the old pages after a free and a new mmap.
 */
#include <sys/mman.h>

#include "mem/placement.h"
#include "worker/state.h"

static void report_unpinned(struct worker *worker)
{
	kvi_log(worker->logger, worker->told_of_memlock ? LOG_DEBUG : LOG_WARN,
		"%s. Until then this memory is copied by the CPUs, where it could go one-sided",
		kvl_error());
	worker->told_of_memlock = true;
}

static void report_unshared(struct worker *worker, const struct region *region)
{
	kvi_log(worker->logger, worker->buffers.told_of_file_limit ? LOG_DEBUG : LOG_WARN,
		"can't share %s with the servers on this host: raise ulimit -f. Until then this "
		"memory is copied, where they could reach it directly",
		kvi_bytes_text(region->size).text);
	worker->buffers.told_of_file_limit = true;
}

static void place_and_pin(struct worker *worker, struct region *region, bool huge)
{
	if (worker->arena.shareable && region->fd < 0)
		report_unshared(worker, region);
	if (worker->topology || kvi_topology_load(&worker->topology) == 0)
		kvi_place_memory_here(worker->topology, region->base, region->size);
	if (huge)
		kvi_region_use_huge_pages(region);
	if (kvi_poll_group_register(&worker->group, region, REGION_ALL_ACCESS))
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

	for (size_t lane = 0; lane < worker->control->lane_count; lane++)
		if (worker->routes[lane].link)
			kvi_link_withdraw(worker->routes[lane].link, region);
	kvi_poll_group_deregister(&worker->group, region);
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

/* The first buffer that ends after `address`, or NULL. */
static struct buffer *search(const struct worker *worker, const void *address)
{
	struct tree_node *node = tree_at_least(&worker->buffers.by_end, (uintptr_t)address + 1);

	return node ? container_of(node, struct buffer, by_end) : NULL;
}

int kvi_buffer_find(const struct worker *worker, const void *start, size_t bytes,
		    struct buffer **found)
{
	struct buffer *buffer = search(worker, start);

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

static int new_buffer(struct buffer **buffer)
{
	*buffer = calloc(1, sizeof(**buffer));
	return *buffer ? 0 : kvi_fail_memory("the list of buffers");
}

static void insert(struct worker *worker, struct buffer *buffer)
{
	buffer->by_end.key = (uintptr_t)buffer->start + buffer->bytes;
	kvi_tree_insert(&worker->buffers.by_end, &buffer->by_end);
}

int kvi_buffer_alloc(struct worker *worker, size_t bytes, void **start)
{
	struct buffer *buffer;

	kvi_worker_lock(worker);

	int status = new_buffer(&buffer);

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
	const struct buffer *next = search(worker, start);
	size_t slack = (uintptr_t)start % kvi_page_size();

	if (bytes > SIZE_MAX / 2 || msync(start - slack, bytes + slack, MS_ASYNC) < 0)
		return kvi_fail(-EFAULT, "kvl_register: the %zu bytes at %p are not all mapped",
				bytes, (void *)start);
	if (next && (uintptr_t)next->start < (uintptr_t)start + bytes)
		return kvi_fail(-EEXIST,
				"kvl_register: the %zu bytes at %p overlap the %s buffer at %p",
				bytes, (void *)start, next->registered ? "registered" : "kvl_alloc",
				(void *)next->start);
	return 0;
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
		status = new_buffer(&buffer);
	if (status) {
		free(region);
	} else {
		*region = (struct region){.base = start, .size = bytes, .fd = -1};
		*buffer = (struct buffer){
			.start = start, .bytes = bytes, .block.region = region, .registered = true};
		if (kvi_poll_group_register(&worker->group, region, REGION_ALL_ACCESS))
			report_unpinned(worker);
		insert(worker, buffer);
	}
	worker_unlock(worker);
	return status;
}

static void free_buffer(struct worker *worker, struct buffer *buffer)
{
	kvi_tree_remove(&worker->buffers.by_end, &buffer->by_end);
	if (buffer->registered) {
		kvi_poll_group_deregister(&worker->group, buffer->block.region);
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

	struct buffer *buffer = search(worker, start);

	if (!buffer || buffer->start != start || buffer->registered != registered) {
		status =
			kvi_fail(-EINVAL, "%s: %p is not the start of a buffer from this node's %s",
				 call, start, registered ? "kvl_register" : "kvl_alloc");
	} else if (buffer->users) {
		status =
			kvi_fail(-EBUSY, "%s: a pending request uses the buffer at %p; wait for it",
				 call, start);
	} else {
		free_buffer(worker, buffer);
	}
	worker_unlock(worker);
	return status;
}

void kvi_buffers_destroy(struct worker *worker)
{
	for (struct buffer *buffer; (buffer = search(worker, NULL));)
		free_buffer(worker, buffer);
	kvi_arena_destroy(&worker->arena);
	kvi_arena_destroy(&worker->staging);
	if (worker->topology)
		hwloc_topology_destroy(worker->topology);
}
