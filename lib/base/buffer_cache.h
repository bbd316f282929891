/* Keeps freed buffers by power of two, so that steady work doesn't allocate. It doesn't lock. */
#pragma once

#include "base/util.h"

enum { BUFFER_CACHE_CLASSES = 15 };
#define BUFFER_CACHE_MIN_BYTES 256
/* A larger buffer is allocated each time, which costs little beside filling it. */
#define BUFFER_CACHE_MAX_BYTES ((size_t)BUFFER_CACHE_MIN_BYTES << (BUFFER_CACHE_CLASSES - 1))
#define BUFFER_CACHE_MAX_KEPT (16 * MiB)

/* Starts as zeros. */
struct buffer_cache {
	void *free[BUFFER_CACHE_CLASSES];
	size_t kept_bytes;
};

/* Aligned to a cache line. NULL when memory runs out. */
void *kvi_buffer_cache_take(struct buffer_cache *buffer_cache, size_t bytes);
/* With the size that it was taken for. Harmless on NULL. */
void kvi_buffer_cache_give(struct buffer_cache *buffer_cache, void *buffer, size_t bytes);
void kvi_buffer_cache_destroy(struct buffer_cache *buffer_cache);
