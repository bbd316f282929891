/* The algorithms. Every member works out its own flows, from the call and the group's layout. */
#pragma once

#include "collective/state.h"

/* Whether so many bytes ride in a call. In an all-to-all that is up to each pair. */
static inline bool is_eager(const kvl_group *group, uint64_t bytes)
{
	return bytes <= group->eager_bytes;
}

/* One of `count` slices, which start on cache lines. The last ones may be empty. */
static inline struct span slice_of(uint64_t bytes, unsigned count, unsigned index)
{
	uint64_t stride = round_up(div_up(bytes, count), CACHE_LINE);
	uint64_t start = min_u64(index * stride, bytes);

	return (struct span){start, min_u64(stride, bytes - start)};
}

/* Once every member's identity is known. */
void kvi_plan_find_hosts(kvl_group *group);
/* For a collective that isn't eager, and any all-to-all. */
int kvi_plan_collective(struct group_op *op);
