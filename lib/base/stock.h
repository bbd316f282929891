/* Keeps freed buffers by power of two, so that steady work doesn't allocate. It doesn't lock. */
#pragma once

#include "base/util.h"

enum { STOCK_CLASSES = 15 };
#define STOCK_MIN_BYTES 256
/* A larger buffer is allocated each time, which costs little beside filling it. */
#define STOCK_MAX_BYTES ((size_t)STOCK_MIN_BYTES << (STOCK_CLASSES - 1))
#define STOCK_MAX_KEPT (16 * MiB)

/* Starts as zeros. */
struct stock {
	void *free[STOCK_CLASSES];
	size_t kept_bytes;
};

/* Aligned to a cache line. NULL when memory runs out. */
void *kvi_stock_take(struct stock *stock, size_t bytes);
/* With the size that it was taken for. Harmless on NULL. */
void kvi_stock_give(struct stock *stock, void *buffer, size_t bytes);
void kvi_stock_destroy(struct stock *stock);
