/*
 * Objects of one size that never move, each with a handle that can be given to a caller or a peer
 * and checked when it comes back. Memory is kept until the end, so a steady state allocates
 * nothing.
 *
 * A block gives out its free objects in order of address, however they came back. Thousands of ops
 * in flight outgrow a core's cache, and the processor fetches ahead only along such a line.
 */
#pragma once

#include "base/util.h"

enum { SLAB_BLOCK_OBJECTS = 64 };

struct slab_slot {
	uint32_t index;
	uint32_t generation; /* odd while the object is live */
	_Alignas(16) char object[];
};

struct slab_block {
	char *slots;
	uint64_t free;      /* a bit for each slot */
	uint32_t next_open; /* as first_open */
};

struct slab {
	size_t stride;
	struct slab_block *blocks;
	size_t block_capacity;
	uint32_t capacity, used;
	uint32_t first_open; /* 1 more than the index of a block with a free slot, or 0 */
	uint32_t salt;
};

void kvi_slab_init(struct slab *slab, size_t object_size);
void kvi_slab_destroy(struct slab *slab);
bool kvi_slab_grow(struct slab *slab);

/* Not cleared. NULL when memory runs out. */
static inline void *slab_take(struct slab *slab)
{
	if (!slab->first_open && !kvi_slab_grow(slab))
		return NULL;

	struct slab_block *block = &slab->blocks[slab->first_open - 1];
	struct slab_slot *slot =
		(struct slab_slot *)(block->slots + __builtin_ctzll(block->free) * slab->stride);

	block->free &= block->free - 1;
	if (!block->free)
		slab->first_open = block->next_open;
	slab->used++;
	slot->generation++;
	return slot->object;
}

static inline void slab_give(struct slab *slab, void *object)
{
	struct slab_slot *slot = container_of(object, struct slab_slot, object);
	struct slab_block *block = &slab->blocks[slot->index / SLAB_BLOCK_OBJECTS];

	if (!block->free) {
		block->next_open = slab->first_open;
		slab->first_open = slot->index / SLAB_BLOCK_OBJECTS + 1;
	}
	block->free |= UINT64_C(1) << slot->index % SLAB_BLOCK_OBJECTS;
	slot->generation++;
	slab->used--;
}

/* Never 0, and dead once the object is given back. */
static inline uint64_t slab_handle(const void *object)
{
	const struct slab_slot *slot = container_of(object, struct slab_slot, object);

	return (uint64_t)slot->generation << 32 | slot->index;
}

/* The live object at an index below the capacity, or NULL. */
static inline void *slab_at(const struct slab *slab, uint32_t index)
{
	struct slab_slot *slot =
		(struct slab_slot *)(slab->blocks[index / SLAB_BLOCK_OBJECTS].slots +
				     index % SLAB_BLOCK_OBJECTS * slab->stride);

	return slot->generation & 1 ? slot->object : NULL;
}

/* NULL unless the handle is that of a live object. */
static inline void *slab_find(const struct slab *slab, uint64_t handle)
{
	void *object = (uint32_t)handle < slab->capacity ? slab_at(slab, handle) : NULL;

	return object && slab_handle(object) == handle ? object : NULL;
}

/* Every live object, in no order. The body may give it back. */
/* NOLINTBEGIN(bugprone-macro-parentheses): it declares variables */
#define slab_for_each(type, item, slab)                                                            \
	for (uint32_t item##_index = 0; item##_index < (slab)->capacity; item##_index++)           \
		for (type *item = slab_at(slab, item##_index); item; item = NULL)
/* NOLINTEND(bugprone-macro-parentheses) */
