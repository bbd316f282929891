/*
 * Objects of one size that never move, each with a handle that can be given to a caller or a peer
 * and checked when it comes back. Memory is kept until the end, so a steady state allocates
 * nothing.
 */
#pragma once

#include "base/util.h"

struct slab {
	size_t stride;
	char **blocks;
	size_t block_capacity;
	uint32_t capacity, used;
	uint32_t first_free; /* index + 1, or 0 */
	uint32_t salt;
};

void kvi_slab_init(struct slab *slab, size_t object_size);
void kvi_slab_destroy(struct slab *slab);

/* Not cleared. NULL when memory runs out. */
void *kvi_slab_take(struct slab *slab);
void kvi_slab_give(struct slab *slab, void *object);

/* Never 0, and dead once the object is given back. */
uint64_t kvi_slab_handle(const void *object);
/* NULL unless the handle is that of a live object. */
void *kvi_slab_find(const struct slab *slab, uint64_t handle);
/* The live object at an index below the capacity, or NULL. */
void *kvi_slab_at(const struct slab *slab, uint32_t index);
