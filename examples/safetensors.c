/* The file is a header's length in 8 little-endian bytes, that much JSON, and the arrays. */
#include "safetensors.h"

#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "common.h"

enum { MAX_HEADER_BYTES = 100000000 }; /* the format's own limit */

static json_t *read_header(FILE *file, const char *path)
{
	uint64_t bytes;
	json_error_t error;

	if (fread(&bytes, sizeof(bytes), 1, file) != 1 || !bytes || bytes > MAX_HEADER_BYTES)
		errx(1, "%s: not a safetensors file, such as `kvlane export` writes", path);

	char *text = allocate(bytes, 1);

	if (fread(text, 1, bytes, file) != bytes)
		errx(1, "%s: truncated in its header", path);

	json_t *header = json_loadb(text, bytes, 0, &error);

	free(text);
	if (!header)
		errx(1, "%s: its header isn't JSON: %s", path, error.text);
	return header;
}

void safetensors_read(const char *path, const char *name, float *values, size_t count)
{
	FILE *file = fopen(path, "rb");

	if (!file)
		err(1, "%s", path);

	json_t *header = read_header(file, path);
	json_int_t begin, end;
	const char *dtype;

	if (json_unpack(header, "{s{ss s[II]}}", name, "dtype", &dtype, "data_offsets", &begin,
			&end) ||
	    begin < 0 || end < begin)
		errx(1, "%s: no array named %s", path, name);
	if (strcmp(dtype, "F32") != 0 || (size_t)(end - begin) != count * sizeof(float))
		errx(1, "%s: %s is %lld bytes of %s, but these images need %zu bytes of F32", path,
		     name, end - begin, dtype, count * sizeof(float));
	if (fseeko(file, begin, SEEK_CUR) || fread(values, sizeof(float), count, file) != count)
		errx(1, "%s: truncated in %s", path, name);
	json_decref(header);
	fclose(file);
}
