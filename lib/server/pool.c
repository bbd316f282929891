/* A lane's fixed memory for data on its way through. */
#include "server/lane.h"

/* Eight inputs and a value of this size fit a core's L2 cache. */
#define USUAL_SLOT_BYTES (128 * KiB)
#define MIN_POOL_BYTES (1 * MiB)
#define MAX_CACHED_PAYLOADS (16 * MiB)
enum { MIN_SLOTS = 64 };
_Static_assert(MIN_SLOTS * 3 / 8 > MAX_CHUNK_SLOTS, "any chunk fits a link's share of the slots");
_Static_assert(MIN_POOL_BYTES / MIN_SLOTS / SUM_CARRY_FACTOR >= 4 * KiB, "4 KiB is one chunk");

int kvi_pool_open(struct lane *lane)
{
	struct pool *pool = &lane->pool;
	uint64_t bytes = lane->hub.options->pool_bytes;

	if (lane->hub.rdma) /* a small pool that is pinned beats a large one that isn't */
		bytes = clamp_u64(lane->hub.memlock, MIN_POOL_BYTES, bytes);
	pool->slot_bytes = min_u64(USUAL_SLOT_BYTES, bytes / MIN_SLOTS / (4 * KiB) * (4 * KiB));
	pool->slot_count = (unsigned)(bytes / pool->slot_bytes) - 1;
	pool->free = calloc(pool->slot_count, sizeof(char *));
	if (!pool->free)
		return kvi_fail_memory("the staging pool");

	int status = kvi_region_map(&pool->region, bytes, false, "the staging pool");

	if (status)
		return status;
	kvi_place_memory(lane->config.topology, lane->config.place, pool->region.base, bytes);
	if (kvi_rdma_pin(&lane->hub, &pool->region, RIGHTS_STAGING))
		kvi_log(lane->logger, LOG_WARN,
			"%s. Until then pushes are copied by the CPUs, where they could be "
			"one-sided",
			kvl_error());
	/* A stack: the slots in use are few and warm, and the rest is never touched. */
	pool->scratch = pool->region.base;
	for (unsigned slot = pool->slot_count; slot > 0; slot--)
		pool->free[pool->free_count++] = pool->region.base + slot * pool->slot_bytes;
	return 0;
}

static void **class_of(struct payloads *payloads, uint32_t charge)
{
	_Static_assert(MIN_INLINE_CHARGE << (ARRAY_SIZE(payloads->free) - 1) == MAX_INLINE_BYTES,
		       "a class for every charge");
	return &payloads->free[__builtin_ctz(charge / MIN_INLINE_CHARGE)];
}

char *kvi_payload_take(struct payloads *payloads, uint32_t charge)
{
	void **first = class_of(payloads, charge);
	void **payload = *first;

	if (!payload)
		return aligned_alloc(CACHE_LINE, charge);
	*first = *payload;
	payloads->cached_bytes -= charge;
	return (char *)payload;
}

void kvi_payload_give(struct payloads *payloads, char *payload, uint32_t charge)
{
	void **first = class_of(payloads, charge);

	if (payloads->cached_bytes >= MAX_CACHED_PAYLOADS) {
		free(payload);
		return;
	}
	*(void **)payload = *first;
	*first = payload;
	payloads->cached_bytes += charge;
}

void kvi_pool_close(struct lane *lane)
{
	for (uint32_t charge = MIN_INLINE_CHARGE; charge <= MAX_INLINE_BYTES; charge *= 2)
		while (*class_of(&lane->payloads, charge))
			free(kvi_payload_take(&lane->payloads, charge));
	kvi_rdma_unpin(&lane->hub, &lane->pool.region);
	kvi_region_unmap(&lane->pool.region);
	free(lane->pool.free);
}
