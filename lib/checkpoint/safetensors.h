/*
 * The safetensors format: the length of a JSON header in 8 bytes, the header, and then the arrays
 * with no gaps. So only their order can align them: those with the widest elements come first.
 */
#pragma once

#include "checkpoint/io.h"
#include "checkpoint/key.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "arrays are saved as they are in memory");

#define METADATA_NAME "__metadata__"
enum { WIDEST_ELEMENT = 8 };

struct array_type {
	const char *dtype; /* "BF16" */
	size_t element_bytes;
	uint64_t rows, width; /* width is 0 if there is one dimension */
	const char *shape;    /* of the array, or of a row if it has a width; NULL for a flat one */
};

struct array_type kvi_plane_type(const struct spec *spec, enum plane plane, uint64_t units);
/* Of all the shards together, and so in the declared shape. */
struct array_type kvi_whole_plane_type(const struct spec *spec, enum plane plane, uint64_t units);

static inline uint64_t array_bytes(struct array_type type)
{
	return type.rows * max_u64(type.width, 1) * type.element_bytes;
}

struct array_name {
	char text[KEY_NAME_MAX + 32];
};

/* In a server's file: "weights:state0:4096". */
struct array_name kvi_shard_array_name(const struct spec *spec, enum plane plane, uint64_t first);

struct header {
	struct document json;
	uint64_t data_bytes;
};

/* Releases the metadata, an object of strings. */
void kvi_header_open(struct header *header, json_t *metadata);
/* Returns where the array lies, counted from the header's end. */
uint64_t kvi_header_add(struct header *header, const char *name, struct array_type type);
/* Frees the header. Returns its size in the file; a failure becomes the output's. */
uint64_t kvi_header_write(struct header *header, struct output *output);

/*
 * Checks that a file has the arrays which the manifest gives it, `listed_bytes` in all, and fills
 * in their offsets. Only a base may have others.
 */
int kvi_header_read(const struct input *input, struct checkpoint *checkpoint, unsigned file,
		    uint64_t listed_bytes);
