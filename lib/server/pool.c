/* A lane's fixed memory for data on its way through. */
#include "server/lane.h"

#define MIN_POOL_BYTES (1 * MiB)
enum { MIN_SLOTS = 64 };
_Static_assert(MIN_SLOTS * 3 / 8 > MAX_CHUNK_SLOTS, "any chunk fits a link's share of the slots");
_Static_assert(MIN_POOL_BYTES / MIN_SLOTS / SUM_CARRY_FACTOR >= 4 * KiB, "4 KiB is one chunk");

int kvi_pool_open(struct lane *lane)
{
	struct pool *pool = &lane->pool;
	/* A small pool that is registered beats a large one that isn't. */
	uint64_t bytes = clamp_u64(kvi_poll_group_pool_limit(&lane->group), MIN_POOL_BYTES,
				   lane->group.options->pool_bytes);

	pool->slot_bytes = min_u64(MAX_SLOT_BYTES, bytes / MIN_SLOTS / (4 * KiB) * (4 * KiB));
	pool->slot_count = (unsigned)(bytes / pool->slot_bytes);
	pool->free = calloc(pool->slot_count, sizeof(char *));
	/* Pages of these that no key needs are never touched. */
	pool->unpacked = malloc(SUM_MAX_INPUTS * MAX_SLOT_BYTES);
	lane->scratch =
		(struct scratch){lane->config.kernels, malloc(SUM_CARRY_FACTOR * MAX_ROW_BYTES),
				 malloc(2 * MAX_ROW_BYTES)};
	if (!pool->free || !pool->unpacked || !lane->scratch.carry || !lane->scratch.sum)
		return kvi_fail_memory("the staging pool");

	int status = kvi_region_map(&pool->region, bytes, false, "the staging pool");

	if (status)
		return status;
	kvi_place_memory(lane->config.topology, lane->config.place, pool->region.base, bytes);
	if (kvi_poll_group_register(&lane->group, &pool->region, REGION_LOCAL_WRITE))
		kvi_log(lane->logger, LOG_WARN,
			"%s. Until then pushes are copied by the CPUs, where they could be "
			"one-sided",
			kvl_error());
	/* A stack: the slots in use are few and warm, and the rest is never touched. */
	for (unsigned slot = pool->slot_count; slot-- > 0;)
		pool->free[pool->free_count++] = pool->region.base + slot * pool->slot_bytes;
	return 0;
}

void kvi_pool_close(struct lane *lane)
{
	kvi_buffer_cache_destroy(&lane->payloads);
	kvi_poll_group_deregister(&lane->group, &lane->pool.region);
	kvi_region_unmap(&lane->pool.region);
	free(lane->pool.free);
	free(lane->pool.unpacked);
	free(lane->scratch.carry);
	free(lane->scratch.sum);
	kvi_row_batch_destroy(&lane->row_batch);
}
