#include "base/slab.h"

#include "base/array.h"

void kvi_slab_init(struct slab *slab, size_t object_size)
{
	*slab = (struct slab){
		.stride = round_up(sizeof(struct slab_slot) + object_size,
				   _Alignof(struct slab_slot)),
		/* So that one slab's handles are most unlikely to be good in another. */
		.salt = (uint32_t)((uintptr_t)slab * UINT64_C(0x9e3779b97f4a7c15) >> 32) & ~1U,
	};
}

void kvi_slab_destroy(struct slab *slab)
{
	for (uint32_t i = 0; i < slab->capacity / SLAB_BLOCK_OBJECTS; i++)
		free(slab->blocks[i].slots);
	free(slab->blocks);
	*slab = (struct slab){0};
}

bool kvi_slab_grow(struct slab *slab)
{
	uint32_t count = slab->capacity / SLAB_BLOCK_OBJECTS;

	if (slab->capacity > UINT32_MAX - 2 * SLAB_BLOCK_OBJECTS ||
	    !array_reserve(slab->blocks, slab->block_capacity, count + 1))
		return false;

	char *slots = malloc(SLAB_BLOCK_OBJECTS * slab->stride);

	if (!slots)
		return false;
	for (uint32_t i = 0; i < SLAB_BLOCK_OBJECTS; i++)
		*(struct slab_slot *)(slots + i * slab->stride) =
			(struct slab_slot){.index = slab->capacity + i, .generation = slab->salt};
	slab->blocks[count] = (struct slab_block){slots, UINT64_MAX, slab->first_open};
	slab->first_open = count + 1;
	slab->capacity += SLAB_BLOCK_OBJECTS;
	return true;
}
