/* Arrays that grow. */
#pragma once

#include "base/util.h"

/* Makes room for `count` elements, clearing the new ones. False when memory runs out. */
#define array_reserve(array, capacity, count)                                                      \
	array_grow(&(array), &(capacity), count, sizeof(__typeof__(*(array))))

static inline bool array_grow(void *array_address, size_t *capacity, size_t count, size_t size)
{
	if (count <= *capacity)
		return true;

	size_t wanted = max_u64(count, max_u64(*capacity * 2, 8));
	char *array;

	memcpy(&array, array_address, sizeof(array));
	array = reallocarray(array, wanted, size);
	if (!array)
		return false;
	memset(array + *capacity * size, 0, (wanted - *capacity) * size);
	memcpy(array_address, &array, sizeof(array));
	*capacity = wanted;
	return true;
}
