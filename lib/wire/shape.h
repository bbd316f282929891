/* The sizes of an array, as text: "[2,3]", "[]" for a scalar, or "" where none were given. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* As many dimensions as NumPy allows. The text has room for any of at most 2^46 elements. */
enum { MAX_DIMENSIONS = 64, SHAPE_TEXT = 152 };

/* False if there are too many sizes, or they are too large. */
bool kvi_shape_format(const uint64_t *sizes, size_t dimensions, char text[SHAPE_TEXT]);

/* Whether the text is "", or what kvi_shape_format makes of sizes whose product is `count`. */
bool kvi_shape_holds(const char text[SHAPE_TEXT], uint64_t count);

/* A shape that wasn't given agrees with every other. */
bool kvi_shapes_agree(const char *a, const char *b);
