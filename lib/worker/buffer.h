/* SPDX-License-Identifier: Apache-2.0 */
/* The buffers of kvl_alloc and kvl_register. The worker's lock guards them. */
#pragma once

#include "base/tree.h"
#include "mem/arena.h"

struct worker;

struct buffer {
	struct tree_node by_end;
	char *start;
	size_t bytes;
	struct block block; /* from the arena, or else only its region, which is the buffer's own */
	bool registered;
	unsigned users; /* pending ops */
};

struct buffers {
	struct tree by_end;
	bool told_of_file_limit;
};

void kvi_buffers_init(struct worker *worker);
void kvi_buffers_destroy(struct worker *worker);

/* Gives NULL for memory that isn't in one buffer, and -EINVAL for an overrun. */
int kvi_buffer_find(const struct worker *worker, const void *start, size_t bytes,
		    struct buffer **found);
