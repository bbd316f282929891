#include "engine/pool.h"

#include "base/error.h"

enum { MIN_SLOTS = 64 };
_Static_assert(MIN_SLOTS * 3 / 8 / 2 > SUM_MAX_INPUTS, "two chunks fit a link's share of slots");
_Static_assert(MIN_POOL_BYTES / MIN_SLOTS / SUM_CARRY_FACTOR >= 4 * KiB, "4 KiB is one chunk");

uint64_t kvi_pool_usual_bytes(unsigned links, uint64_t affordable)
{
	uint64_t wanted = round_up(192 * KiB * links, 2 * MiB);

	return clamp_u64(min_u64(wanted, affordable / (2 * MiB) * (2 * MiB)), 16 * MiB, 48 * MiB);
}

int kvi_pool_open(struct pool *pool, uint64_t bytes)
{
	pool->slot_bytes = min_u64(MAX_SLOT_BYTES, bytes / MIN_SLOTS / (4 * KiB) * (4 * KiB));
	pool->slot_count = (unsigned)(bytes / pool->slot_bytes);
	pool->free = calloc(pool->slot_count, sizeof(char *));
	pool->unpacked = malloc(SUM_MAX_INPUTS * MAX_SLOT_BYTES);
	pool->carry = malloc(MAX_SLOT_BYTES);
	if (!pool->free || !pool->unpacked || !pool->carry)
		return kvi_fail_memory("the staging pool");

	int status = kvi_region_map(&pool->region, bytes, false, "the staging pool");

	/* A stack: the slots in use are few and warm, and the rest is never touched. */
	for (unsigned slot = pool->slot_count; !status && slot-- > 0;)
		pool->free[pool->free_count++] = pool->region.base + slot * pool->slot_bytes;
	return status;
}

void kvi_pool_close(struct pool *pool)
{
	kvi_region_unmap(&pool->region);
	free(pool->free);
	free(pool->unpacked);
	free(pool->carry);
}
