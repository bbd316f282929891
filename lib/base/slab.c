#include "base/slab.h"

#include "base/array.h"

enum { BLOCK_OBJECTS = 64 };

struct slot {
	uint32_t index;
	uint32_t generation; /* odd while the object is live */
	uint32_t next_free;
	_Alignas(16) char object[];
};

static struct slot *slot_at(const struct slab *slab, uint32_t index)
{
	return (struct slot *)(slab->blocks[index / BLOCK_OBJECTS] +
			       index % BLOCK_OBJECTS * slab->stride);
}

void kvi_slab_init(struct slab *slab, size_t object_size)
{
	*slab = (struct slab){
		.stride = round_up(sizeof(struct slot) + object_size, _Alignof(struct slot)),
		/* So that one slab's handles are most unlikely to be good in another. */
		.salt = (uint32_t)((uintptr_t)slab * UINT64_C(0x9e3779b97f4a7c15) >> 32) & ~1U,
	};
}

void kvi_slab_destroy(struct slab *slab)
{
	for (uint32_t i = 0; i < slab->capacity / BLOCK_OBJECTS; i++)
		free(slab->blocks[i]);
	free(slab->blocks);
	*slab = (struct slab){0};
}

static bool grow(struct slab *slab)
{
	size_t count = slab->capacity / BLOCK_OBJECTS;

	if (slab->capacity > UINT32_MAX - 2 * BLOCK_OBJECTS ||
	    !array_reserve(slab->blocks, slab->block_capacity, count + 1))
		return false;
	slab->blocks[count] = malloc(BLOCK_OBJECTS * slab->stride);
	if (!slab->blocks[count])
		return false;
	for (uint32_t i = BLOCK_OBJECTS; i-- > 0;) {
		struct slot *slot = slot_at(slab, slab->capacity + i);

		slot->index = slab->capacity + i;
		slot->generation = slab->salt;
		slot->next_free = slab->first_free;
		slab->first_free = slot->index + 1;
	}
	slab->capacity += BLOCK_OBJECTS;
	return true;
}

void *kvi_slab_take(struct slab *slab)
{
	if (!slab->first_free && !grow(slab))
		return NULL;

	struct slot *slot = slot_at(slab, slab->first_free - 1);

	slab->first_free = slot->next_free;
	slab->used++;
	slot->generation++;
	return slot->object;
}

void kvi_slab_give(struct slab *slab, void *object)
{
	struct slot *slot = container_of(object, struct slot, object);

	slot->generation++;
	slot->next_free = slab->first_free;
	slab->first_free = slot->index + 1;
	slab->used--;
}

uint64_t kvi_slab_handle(const void *object)
{
	const struct slot *slot = container_of(object, struct slot, object);

	return (uint64_t)slot->generation << 32 | slot->index;
}

void *kvi_slab_at(const struct slab *slab, uint32_t index)
{
	struct slot *slot = slot_at(slab, index);

	return slot->generation & 1 ? slot->object : NULL;
}

void *kvi_slab_find(const struct slab *slab, uint64_t handle)
{
	void *object = (uint32_t)handle < slab->capacity ? kvi_slab_at(slab, handle) : NULL;

	return object && kvi_slab_handle(object) == handle ? object : NULL;
}
