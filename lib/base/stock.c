#include "base/stock.h"

static unsigned class_of(size_t bytes)
{
	return bytes <= STOCK_MIN_BYTES ? 0 : 64 - __builtin_clzll((bytes - 1) / STOCK_MIN_BYTES);
}

static size_t class_bytes(unsigned size_class)
{
	return (size_t)STOCK_MIN_BYTES << size_class;
}

static void *pop(struct stock *stock, unsigned size_class)
{
	void **buffer = stock->free[size_class];

	stock->free[size_class] = *buffer;
	stock->kept_bytes -= class_bytes(size_class);
	return buffer;
}

void *kvi_stock_take(struct stock *stock, size_t bytes)
{
	if (bytes > STOCK_MAX_BYTES)
		return aligned_alloc(CACHE_LINE, round_up(bytes, CACHE_LINE));

	unsigned size_class = class_of(bytes);

	return stock->free[size_class] ? pop(stock, size_class)
				       : aligned_alloc(CACHE_LINE, class_bytes(size_class));
}

/* Larger sizes go first, since they make the most room and are the least likely to be needed. */
static void make_room(struct stock *stock, size_t bytes)
{
	for (unsigned size_class = STOCK_CLASSES; stock->kept_bytes + bytes > STOCK_MAX_KEPT;) {
		if (stock->free[size_class - 1])
			free(pop(stock, size_class - 1));
		else
			size_class--;
	}
}

void kvi_stock_give(struct stock *stock, void *buffer, size_t bytes)
{
	if (!buffer || bytes > STOCK_MAX_BYTES) {
		free(buffer);
		return;
	}

	unsigned size_class = class_of(bytes);

	make_room(stock, class_bytes(size_class));
	*(void **)buffer = stock->free[size_class];
	stock->free[size_class] = buffer;
	stock->kept_bytes += class_bytes(size_class);
}

void kvi_stock_destroy(struct stock *stock)
{
	make_room(stock, STOCK_MAX_KEPT);
}
