#include "idx.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>
#include <zlib.h>

#include "common.h"

/* The magic number is this plus the number of dimensions, whose sizes follow it. */
enum { MAGIC_OF_BYTES = 0x800 };

struct idx_file {
	char path[PATH_MAX];
	gzFile stream; /* zlib passes a file that isn't gzipped through as it is */
	size_t count, item_bytes;
	uint8_t *items;
};

static void open_file(struct idx_file *file, const char *folder, const char *set, const char *kind)
{
	snprintf(file->path, sizeof(file->path), "%s/%s-%s-ubyte", folder, set, kind);
	if (access(file->path, F_OK))
		snprintf(file->path, sizeof(file->path), "%s/%s-%s-ubyte.gz", folder, set, kind);
	file->stream = gzopen(file->path, "rb");
	if (!file->stream && errno == ENOENT)
		errx(1,
		     "%s/%s-%s-ubyte: no such file, with or without .gz\n"
		     "Give --data the folder of MNIST's four files, or for the default install "
		     "Debian's dataset-fashion-mnist.",
		     folder, set, kind);
	if (!file->stream)
		err(1, "%s", file->path);
}

/* Returns fewer bytes only at the file's proper end. */
static size_t read_up_to(struct idx_file *file, void *buffer, size_t bytes)
{
	size_t got = gzfread(buffer, 1, bytes, file->stream);
	int status;
	const char *path_and_cause = gzerror(file->stream, &status);

	if (status != Z_OK)
		errx(1, "%s", path_and_cause);
	return got;
}

static uint32_t read_big_endian(struct idx_file *file)
{
	uint8_t bytes[4];

	if (read_up_to(file, bytes, sizeof(bytes)) != sizeof(bytes))
		errx(1, "%s: truncated in its header", file->path);
	return (uint32_t)bytes[0] << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3];
}

static void read_and_close(struct idx_file *file, uint32_t dimensions)
{
	uint32_t magic = read_big_endian(file);
	size_t bytes = 1;
	uint8_t excess;

	if (magic != MAGIC_OF_BYTES + dimensions)
		errx(1, "%s: the magic number is 0x%08x, not 0x%08x", file->path, magic,
		     MAGIC_OF_BYTES + dimensions);
	for (uint32_t i = 0; i < dimensions; i++) {
		uint32_t size = read_big_endian(file);

		bytes *= size;
		if (bytes == 0 || bytes > INT_MAX)
			errx(1, "%s: its header describes %s", file->path,
			     bytes ? "2 GiB or more" : "no data");
		if (i == 0)
			file->count = size;
	}
	file->item_bytes = bytes / file->count;
	file->items = allocate(bytes, 1);

	size_t got = read_up_to(file, file->items, bytes);

	if (got != bytes)
		errx(1, "%s: truncated after %zu of %zu bytes of data", file->path, got, bytes);
	/* Reading on to the end also makes zlib compare its checksum. */
	if (read_up_to(file, &excess, 1))
		errx(1, "%s: longer than its header says", file->path);
	gzclose(file->stream);
}

struct dataset dataset_read(const char *folder, const char *set, size_t pixels)
{
	struct idx_file images, labels;

	open_file(&images, folder, set, "images-idx3");
	read_and_close(&images, 3);
	open_file(&labels, folder, set, "labels-idx1");
	read_and_close(&labels, 1);

	if (pixels && images.item_bytes != pixels)
		errx(1, "%s: its images have %zu pixels, not %zu", images.path, images.item_bytes,
		     pixels);
	if (labels.count != images.count)
		errx(1, "%s: %zu labels for the %zu images of %s", labels.path, labels.count,
		     images.count, images.path);
	for (size_t i = 0; i < labels.count; i++)
		if (labels.items[i] >= CLASSES)
			errx(1, "%s: label %zu is %d; it must be below %d", labels.path, i,
			     labels.items[i], CLASSES);
	return (struct dataset){images.count, images.item_bytes, images.items, labels.items};
}

void dataset_free(struct dataset *data)
{
	free(data->images);
	free(data->labels);
}
