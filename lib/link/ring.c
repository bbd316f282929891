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

	char *room = ring->base + ring_offset(ring, ring->position);

	ring->position += needed;
	return room;
}

void kvi_ring_deliver(struct ring *ring, struct link *link, uint64_t written)
{
	const char *start = ring->base + ring_offset(ring, ring->position);
	size_t until_end = ring->size - ring_offset(ring, ring->position);
	/* Read once: the peer could change it between the check and the use. */
	const struct frame frame = *(const volatile struct frame *)start;
	size_t taken = round_up(sizeof(frame) + frame.bytes, FRAME_ALIGNMENT);

	if (taken > min_u64(until_end, written - ring->position)) {
		kvi_link_fail(link, -EPROTO, "it sent a frame of %u bytes that overruns the ring",
			      frame.bytes);
		return;
	}
	if (frame.type != FRAME_WRAP)
		kvi_link_receive(link, &frame, start + sizeof(frame));
	ring->position += frame.type == FRAME_WRAP ? until_end : taken;
}
