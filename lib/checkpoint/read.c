/* An open checkpoint never changes, so any threads can share it. */
#include "checkpoint/read.h"

#include <unistd.h>

#include "checkpoint/generation.h"
#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"

/* How often a reader starts again because saves removed the generation that it chose. */
enum { OPEN_ATTEMPTS = 100, RETRY_MICROSECONDS = 10000 };

static int fail_removed(const struct checkpoint *checkpoint)
{
	return kvi_fail(-ESTALE, "%s was removed while it was being read; try again",
			checkpoint->path);
}

static int with_advice(int status, const struct checkpoint *checkpoint)
{
	if (status == -EBADMSG && kvi_generation_is_gone(checkpoint->path))
		return fail_removed(checkpoint);
	if (status == -EBADMSG)
		kvi_generation_advise(checkpoint->path);
	return status;
}

void kvi_reader_open(struct reader *reader, const struct checkpoint *checkpoint)
{
	reader->checkpoint = checkpoint;
	reader->input.fd = -1;
}

void kvi_reader_close(struct reader *reader)
{
	kvi_input_close(&reader->input);
}

static int select_file(struct reader *reader, size_t index)
{
	const struct saved_file *file = &reader->checkpoint->files[index];
	struct input *input = &reader->input;

	if (input->fd >= 0 && reader->file == index)
		return 0;
	kvi_input_close(input);
	reader->file = index;

	int status = kvi_input_open(input, reader->checkpoint->path, file->name);

	if (status || input->bytes == file->bytes)
		return status;
	kvi_input_close(input);
	return kvi_blame(kvi_malformed("it has %" PRIu64 " bytes, and was saved with %" PRIu64,
				       input->bytes, file->bytes),
			 input->path.text);
}

/* Adds the key's arrays to each server's total. A total that overflows then fits no file. */
static void add_data_bytes(const struct saved_key *key, uint64_t *totals)
{
	for (size_t i = 0; i < key->shard_count * PLANE_COUNT; i++) {
		const struct saved_shard *shard = &key->shards[i / PLANE_COUNT];
		enum plane plane = i % PLANE_COUNT;
		uint64_t *total = &totals[shard->file];

		if (has_plane(shard->planes, plane) &&
		    __builtin_add_overflow(
			    *total, shard->units * plane_unit_bytes(&key->spec, plane), total))
			*total = UINT64_MAX;
	}
}

int kvi_checkpoint_locate(struct checkpoint *checkpoint)
{
	uint64_t *data_bytes = calloc(checkpoint->file_count, sizeof(*data_bytes));
	struct reader reader;
	int status = 0;

	if (!data_bytes)
		return kvi_fail_memory(checkpoint->path);
	for (size_t i = 0; i < checkpoint->key_count; i++)
		add_data_bytes(&checkpoint->keys[i], data_bytes);
	kvi_reader_open(&reader, checkpoint);
	for (unsigned i = 0; i < checkpoint->file_count && !status; i++) {
		status = select_file(&reader, i);
		if (!status && i < checkpoint_servers(checkpoint))
			status = kvi_header_read(&reader.input, checkpoint, i, data_bytes[i]);
	}
	kvi_reader_close(&reader);
	free(data_bytes);
	return status;
}

static int open_once(const char *folder, struct checkpoint **checkpoint)
{
	struct checkpoint *opened = calloc(1, sizeof(*opened));

	*checkpoint = NULL;
	if (!opened)
		return kvi_fail_memory("a checkpoint");

	int status = kvi_generation_choose(folder, opened->path);

	if (!status && !kvi_generation_hold(opened->path, &opened->lock))
		status = fail_removed(opened);
	if (!status)
		status = kvi_manifest_read(opened);
	if (!status)
		status = kvi_checkpoint_locate(opened);
	status = with_advice(status, opened);
	if (status)
		kvi_checkpoint_close(opened);
	else
		*checkpoint = opened;
	return status;
}

int kvi_checkpoint_open(const char *folder, struct checkpoint **checkpoint)
{
	int status = open_once(folder, checkpoint);

	for (unsigned i = 1; status == -ESTALE && i < OPEN_ATTEMPTS; i++) {
		usleep(RETRY_MICROSECONDS);
		status = open_once(folder, checkpoint);
	}
	return status;
}

void kvi_checkpoint_close(struct checkpoint *checkpoint)
{
	if (!checkpoint)
		return;
	for (size_t i = 0; i < checkpoint->key_count; i++)
		free(checkpoint->keys[i].shards);
	kvi_lock_release(&checkpoint->lock);
	free(checkpoint->keys);
	free(checkpoint->files);
	free(checkpoint);
}

int kvi_checkpoint_verify(const struct checkpoint *checkpoint, unsigned part, unsigned parts)
{
	struct checksum found;
	struct reader reader;
	int status = 0;

	if (part >= parts)
		return kvi_fail(-EINVAL, "%s has no part %u of %u", checkpoint->path, part, parts);
	kvi_reader_open(&reader, checkpoint);
	for (size_t i = part; i < checkpoint->file_count && !status; i += parts) {
		status = select_file(&reader, i);
		if (!status)
			status = kvi_input_checksum(&reader.input, &found);
		if (!status && strcmp(found.hex, checkpoint->files[i].checksum.hex) != 0)
			status = kvi_blame(kvi_malformed("it doesn't match its checksum"),
					   reader.input.path.text);
	}
	kvi_reader_close(&reader);
	return with_advice(status, checkpoint);
}

static int read_bytes(struct reader *reader, size_t file, uint64_t offset, uint64_t bytes, void *to)
{
	if (!bytes)
		return 0;

	int status = select_file(reader, file);

	if (!status)
		status = kvi_input_read(&reader->input, offset, bytes, to);
	return with_advice(status, reader->checkpoint);
}

int kvi_reader_read(struct reader *reader, const struct saved_key *key,
		    const struct saved_shard *shard, enum plane plane, uint64_t first,
		    uint64_t units, void *to)
{
	if (plane >= PLANE_COUNT || (units && !has_plane(shard->planes, plane)) ||
	    !range_fits(first, units, shard->units))
		return kvi_fail(-EINVAL, "a read of key \"%s\" lies outside its shard in %s",
				key->spec.name, reader->checkpoint->path);

	size_t unit_bytes = plane_unit_bytes(&key->spec, plane);

	return read_bytes(reader, shard->file, shard->offsets[plane] + first * unit_bytes,
			  units * unit_bytes, to);
}

int kvi_reader_read_blob(struct reader *reader, uint64_t offset, uint64_t bytes, void *to)
{
	return read_bytes(reader, checkpoint_servers(reader->checkpoint), offset, bytes, to);
}

int kvi_checkpoint_read(const struct checkpoint *checkpoint, const struct saved_key *key,
			const struct saved_shard *shard, enum plane plane, uint64_t first,
			uint64_t units, void *to)
{
	struct reader reader;

	kvi_reader_open(&reader, checkpoint);

	int status = kvi_reader_read(&reader, key, shard, plane, first, units, to);

	kvi_reader_close(&reader);
	return status;
}

int kvi_checkpoint_read_blob(const struct checkpoint *checkpoint, void *to)
{
	struct reader reader;

	kvi_reader_open(&reader, checkpoint);

	int status = kvi_reader_read_blob(&reader, 0, checkpoint->blob_bytes, to);

	kvi_reader_close(&reader);
	return status;
}
