#include "wire/shape.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool kvi_shape_format(const uint64_t *sizes, size_t dimensions, char text[SHAPE_TEXT])
{
	size_t length = 1;

	memset(text, 0, SHAPE_TEXT);
	if (dimensions > MAX_DIMENSIONS)
		return false;
	text[0] = '[';
	for (size_t i = 0; i < dimensions && length < SHAPE_TEXT; i++)
		length += (size_t)snprintf(text + length, SHAPE_TEXT - length, "%s%" PRIu64,
					   i ? "," : "", sizes[i]);
	if (length + 1 >= SHAPE_TEXT)
		return false;
	text[length] = ']';
	return true;
}

bool kvi_shape_holds(const char text[SHAPE_TEXT], uint64_t count)
{
	uint64_t sizes[MAX_DIMENSIONS], product = 1;
	char canonical[SHAPE_TEXT];
	size_t dimensions = 0;

	if (!text[0] || !memchr(text, '\0', SHAPE_TEXT))
		return !text[0];
	for (char *at = (char *)text;
	     dimensions < MAX_DIMENSIONS && *at && at[1] >= '0' && at[1] <= '9'; dimensions++) {
		sizes[dimensions] = strtoull(at + 1, &at, 10);
		if (__builtin_mul_overflow(product, sizes[dimensions], &product))
			return false;
	}
	return product == count && kvi_shape_format(sizes, dimensions, canonical) &&
	       strcmp(text, canonical) == 0;
}

bool kvi_shapes_agree(const char *a, const char *b)
{
	return !*a || !*b || strcmp(a, b) == 0;
}
