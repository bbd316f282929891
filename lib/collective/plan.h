/* The algorithms. Every member works out its own flows, from the call and the group's layout. */
#pragma once

#include "collective/state.h"

/* Whether so many bytes ride in a call. In an all-to-all that is up to each pair. */
static inline bool is_eager(const kvl_group *group, uint64_t bytes)
{
	return bytes <= group->eager_bytes;
}

/* Once every member's identity is known. */
void kvi_plan_find_hosts(kvl_group *group);
/* For a collective that isn't eager, and any all-to-all. */
int kvi_plan_collective(struct group_op *op);
