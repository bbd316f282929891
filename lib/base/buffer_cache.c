#include "base/buffer_cache.h"

static unsigned class_of(size_t bytes)
{
	return bytes <= BUFFER_CACHE_MIN_BYTES
		       ? 0
		       : 64 - __builtin_clzll((bytes - 1) / BUFFER_CACHE_MIN_BYTES);
}

static size_t class_bytes(unsigned size_class)
{
	return (size_t)BUFFER_CACHE_MIN_BYTES << size_class;
}

static void *pop(struct buffer_cache *buffer_cache, unsigned size_class)
{
	void **buffer = buffer_cache->free[size_class];

	buffer_cache->free[size_class] = *buffer;
	buffer_cache->kept_bytes -= class_bytes(size_class);
	return buffer;
}

void *kvi_buffer_cache_take(struct buffer_cache *buffer_cache, size_t bytes)
{
	if (bytes > BUFFER_CACHE_MAX_BYTES)
		return aligned_alloc(CACHE_LINE, round_up(bytes, CACHE_LINE));

	unsigned size_class = class_of(bytes);

	return buffer_cache->free[size_class] ? pop(buffer_cache, size_class)
					      : aligned_alloc(CACHE_LINE, class_bytes(size_class));
}

/* Larger sizes go first, since they make the most room and are the least likely to be needed. */
static void make_room(struct buffer_cache *buffer_cache, size_t bytes)
{
	for (unsigned size_class = BUFFER_CACHE_CLASSES;
	     buffer_cache->kept_bytes + bytes > BUFFER_CACHE_MAX_KEPT;) {
		if (buffer_cache->free[size_class - 1])
			free(pop(buffer_cache, size_class - 1));
		else
			size_class--;
	}
}

void kvi_buffer_cache_give(struct buffer_cache *buffer_cache, void *buffer, size_t bytes)
{
	if (!buffer || bytes > BUFFER_CACHE_MAX_BYTES) {
		free(buffer);
		return;
	}

	unsigned size_class = class_of(bytes);

	make_room(buffer_cache, class_bytes(size_class));
	*(void **)buffer = buffer_cache->free[size_class];
	buffer_cache->free[size_class] = buffer;
	buffer_cache->kept_bytes += class_bytes(size_class);
}

void kvi_buffer_cache_destroy(struct buffer_cache *buffer_cache)
{
	make_room(buffer_cache, BUFFER_CACHE_MAX_KEPT);
}
