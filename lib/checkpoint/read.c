/* An open checkpoint never changes, so any threads can share it. */
#include "checkpoint/read.h"

#include <unistd.h>

#include "checkpoint/generation.h"
#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"

/* How often a reader starts again because saves removed the generation that it chose. */
enum { OPEN_ATTEMPTS = 100, RETRY_MICROSECONDS = 10000 };

#define GATHER_BYTES (256 * KiB)
/* Reading this much more costs about as much as another read. */
#define GAP_BYTES (4 * KiB)
#define AHEAD_BYTES (16 * KiB)

static int fail_removed(const struct checkpoint *checkpoint)
{
	return kvi_fail(-ESTALE, "%s was removed while it was being read; try again",
			checkpoint->path);
}

static int with_advice(int status, const struct reader *reader)
{
	const struct checkpoint *checkpoint = reader->checkpoint;

	if (status == -EBADMSG && kvi_generation_is_gone(checkpoint->path))
		return fail_removed(checkpoint);
	if (status == -EBADMSG)
		kvi_generation_advise(checkpoint->path,
				      reader->file < checkpoint->file_count
					      ? checkpoint->files[reader->file].name
					      : MANIFEST_NAME);
	return status;
}

void kvi_reader_open(struct reader *reader, const struct checkpoint *checkpoint)
{
	reader->checkpoint = checkpoint;
	reader->file = SIZE_MAX;
	reader->input.fd = -1;
	reader->block = reader->ahead = NULL;
	reader->ahead_span.bytes = 0;
}

void kvi_reader_close(struct reader *reader)
{
	kvi_input_close(&reader->input);
	free(reader->block);
	free(reader->ahead);
}

static int select_file(struct reader *reader, size_t index)
{
	const struct saved_file *file = &reader->checkpoint->files[index];
	struct input *input = &reader->input;

	if (input->fd >= 0 && reader->file == index)
		return 0;
	kvi_input_close(input);
	reader->file = index;
	reader->ahead_span.bytes = 0;

	int status = kvi_input_open(input, reader->checkpoint->path, file->name);

	if (status || input->bytes == file->bytes)
		return status;
	kvi_input_close(input);
	return kvi_blame(kvi_malformed("it has %" PRIu64 " bytes, and was saved with %" PRIu64,
				       input->bytes, file->bytes),
			 input->path.text);
}

/* Adds the key's arrays to each file's total. A total that overflows then fits no file. */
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

static int locate(struct checkpoint *checkpoint, struct reader *reader)
{
	uint64_t *data_bytes = calloc(checkpoint->file_count, sizeof(*data_bytes));
	int status = 0;

	if (!data_bytes)
		return kvi_fail_memory(checkpoint->path);
	for (size_t i = 0; i < checkpoint->key_count; i++)
		add_data_bytes(&checkpoint->keys[i], data_bytes);
	for (unsigned i = 0; i < checkpoint->file_count && !status; i++) {
		status = select_file(reader, i);
		if (!status && checkpoint->files[i].kind < FILE_OBJECTS)
			status = kvi_header_read(&reader->input, checkpoint, i, data_bytes[i]);
	}
	free(data_bytes);
	return status;
}

int kvi_checkpoint_locate(struct checkpoint *checkpoint)
{
	struct reader reader;

	kvi_reader_open(&reader, checkpoint);

	int status = locate(checkpoint, &reader);

	kvi_reader_close(&reader);
	return status;
}

static int open_once(const char *folder, struct checkpoint **checkpoint)
{
	struct checkpoint *opened = calloc(1, sizeof(*opened));
	struct reader reader;

	*checkpoint = NULL;
	if (!opened)
		return kvi_fail_memory("a checkpoint");
	kvi_reader_open(&reader, opened);

	int status = kvi_generation_choose(folder, opened->path);

	if (!status && !kvi_generation_hold(opened->path, &opened->lock))
		status = fail_removed(opened);
	if (!status)
		status = kvi_manifest_read(opened);
	if (!status)
		status = locate(opened, &reader);
	status = with_advice(status, &reader);
	kvi_reader_close(&reader);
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

static int verify_file(struct reader *reader, size_t index, const struct file_version *trusted)
{
	struct checksum found;
	int status = select_file(reader, index);

	if (status || (trusted && kvi_file_versions_match(trusted, &reader->input.version)))
		return status;
	status = kvi_input_checksum(&reader->input, &found);
	if (status || !strcmp(found.hex, reader->checkpoint->files[index].checksum.hex))
		return status;
	return kvi_blame(kvi_malformed("it doesn't match its checksum"), reader->input.path.text);
}

int kvi_checkpoint_verify(const struct checkpoint *checkpoint, unsigned part, unsigned parts,
			  const struct file_version *trusted)
{
	struct reader reader;
	int status = 0;

	if (part >= parts)
		return kvi_fail(-EINVAL, "%s has no part %u of %u", checkpoint->path, part, parts);
	kvi_reader_open(&reader, checkpoint);
	for (size_t i = 0; i < checkpoint->file_count && !status; i++) {
		const struct saved_file *file = &checkpoint->files[i];

		/* A file goes to the server that wrote it, which may have verified its base. */
		if ((file->kind == FILE_BLOB ? i : file->server) % parts == part)
			status = verify_file(&reader, i, trusted);
	}
	status = with_advice(status, &reader);
	kvi_reader_close(&reader);
	return status;
}

static int read_bytes(struct reader *reader, size_t file, uint64_t offset, uint64_t bytes, void *to)
{
	if (!bytes)
		return 0;

	int status = select_file(reader, file);

	if (!status)
		status = kvi_input_read(&reader->input, offset, bytes, to);
	return with_advice(status, reader);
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

/* How many units, from this one on, are worth one read. */
static size_t run_length(const struct pick *run, size_t count, size_t unit_bytes)
{
	uint64_t limit = run->place + GATHER_BYTES / unit_bytes;
	size_t length = 1;

	while (length < count && run[length].place < limit &&
	       (run[length].place - run[length - 1].place - 1) * unit_bytes <= GAP_BYTES)
		length++;
	return length;
}

int kvi_reader_gather(struct reader *reader, const struct saved_key *key, enum plane plane,
		      const struct picks *picks)
{
	size_t bytes = plane_unit_bytes(&key->spec, plane);

	if (!has_plane(picks->shard->planes, plane)) {
		for (size_t i = 0; i < picks->count; i++)
			memset(picks->destination(picks->context, picks->list[i].tag), 0, bytes);
		return 0;
	}
	if (!reader->block && !(reader->block = malloc(GATHER_BYTES)))
		return kvi_fail_memory("reading a table");
	for (size_t done = 0, length; done < picks->count; done += length) {
		const struct pick *run = picks->list + done;

		length = run_length(run, picks->count - done, bytes);

		/* A unit that is alone may be larger than the block. */
		char *to =
			length > 1 ? reader->block : picks->destination(picks->context, run->tag);
		int status = kvi_reader_read(reader, key, picks->shard, plane,
					     run->place - picks->origin,
					     run[length - 1].place - run->place + 1, to);

		if (status)
			return status;
		for (size_t i = 0; i < length && length > 1; i++)
			memcpy(picks->destination(picks->context, run[i].tag),
			       to + (run[i].place - run->place) * bytes, bytes);
	}
	return 0;
}

int kvi_reader_read_ahead(struct reader *reader, size_t file, uint64_t offset, uint64_t bytes,
			  void *to)
{
	struct span *ahead = &reader->ahead_span;

	if (!bytes || bytes > AHEAD_BYTES / 2)
		return read_bytes(reader, file, offset, bytes, to);
	if (!reader->ahead && !(reader->ahead = malloc(AHEAD_BYTES)))
		return kvi_fail_memory("reading objects");
	if (file != reader->file || !ahead->bytes || offset < ahead->offset ||
	    !range_fits(offset - ahead->offset, bytes, ahead->bytes)) {
		uint64_t length =
			min_u64(reader->checkpoint->files[file].bytes - offset, AHEAD_BYTES);
		int status = read_bytes(reader, file, offset, length, reader->ahead);

		*ahead = (struct span){offset, status ? 0 : length};
		if (status)
			return status;
	}
	memcpy(to, reader->ahead + (offset - ahead->offset), bytes);
	return 0;
}

int kvi_reader_blame(struct reader *reader, size_t file)
{
	const struct checkpoint *checkpoint = reader->checkpoint;

	kvi_input_close(&reader->input);
	reader->file = file;
	reader->ahead_span.bytes = 0;
	kvi_blame(-EBADMSG, kvi_path_join(checkpoint->path, checkpoint->files[file].name).text);
	return with_advice(-EBADMSG, reader);
}

int kvi_reader_read_blob(struct reader *reader, uint64_t offset, uint64_t bytes, void *to)
{
	return read_bytes(reader, blob_file(reader->checkpoint), offset, bytes, to);
}

int kvi_checkpoint_read_blob(const struct checkpoint *checkpoint, void *to)
{
	struct reader reader;

	kvi_reader_open(&reader, checkpoint);

	int status = kvi_reader_read_blob(&reader, 0, checkpoint->blob_bytes, to);

	kvi_reader_close(&reader);
	return status;
}
