#include "link/ring.h"

void *kvi_ring_reserve(struct ring *ring, uint64_t freed, size_t bytes)
{
	size_t needed = round_up(bytes, FRAME_ALIGNMENT);
	size_t until_end = ring->size - ring_offset(ring, ring->position);
	size_t skipped = needed > until_end ? until_end : 0;

	if (ring->position - freed + skipped + needed > ring->size)
		return NULL;
	if (skipped) {
		const struct frame wrap = {FRAME_WRAP, 0};

		memcpy(ring->base + ring_offset(ring, ring->position), &wrap, sizeof(wrap));
		ring->last_wrap = ring->position;
		ring->position += skipped;
	}
	return ring_take(ring, bytes);
}
