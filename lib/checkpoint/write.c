/* One server's share of a save. */
#include <unistd.h>

#include "checkpoint/base.h"
#include "checkpoint/generation.h"
#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"

#define GATHER_BYTES (256 * KiB)

/* A key that has only this shard, which `place` holds. */
static struct saved_key describe(const struct shard *shard, unsigned server,
				 struct saved_shard *place)
{
	*place = (struct saved_shard){.first = shard->first,
				      .units = shard->units,
				      .planes = shard->planes,
				      .scope = shard->scope,
				      .server = server};
	return (struct saved_key){.spec = *shard->spec,
				  .updater = *shard->updater,
				  .step = shard->step,
				  .written = shard->written,
				  .history = shard->history,
				  .shards = place,
				  .shard_count = 1};
}

static void put_plane(const struct shard *shard, enum plane plane, struct output *output)
{
	size_t unit_bytes = plane_unit_bytes(shard->spec, plane);

	if (!shard->read) {
		kvi_output_write(output, shard->data[plane], shard->units * unit_bytes);
		return;
	}

	uint64_t most = min_u64(div_up(GATHER_BYTES, unit_bytes), shard->units);
	char *block = malloc(most * unit_bytes + 1);
	void *cursor = calloc(1, shard->cursor_bytes);

	if (!block || !cursor)
		kvi_failure_set(&output->failure, -ENOMEM, "out of memory for writing %s",
				output->path.text);
	for (uint64_t done = 0; done < shard->units && !output->failure.status; done += most) {
		size_t units = min_u64(most, shard->units - done);

		shard->read(shard, plane, units, cursor, block);
		kvi_output_write(output, block, units * unit_bytes);
	}
	free(cursor);
	free(block);
}

/* Walks the arrays in the file's order: into the header, or with none, into the output. */
static void put_arrays(const struct shard *shards, size_t count, struct header *header,
		       struct output *output)
{
	for (size_t element_bytes = WIDEST_ELEMENT; element_bytes; element_bytes /= 2) {
		for (size_t i = 0; i < count * PLANE_COUNT; i++) {
			const struct shard *shard = &shards[i / PLANE_COUNT];
			enum plane plane = i % PLANE_COUNT;
			struct array_type type = kvi_plane_type(shard->spec, plane, shard->units);

			if (shard->scope.in_base || !has_plane(shard->planes, plane) ||
			    type.element_bytes != element_bytes)
				continue;
			if (header)
				kvi_header_add(
					header,
					kvi_shard_array_name(shard->spec, plane, shard->first).text,
					type);
			else
				put_plane(shard, plane, output);
		}
	}
}

static int write_file(const struct draft *draft, const struct shard *shards, size_t count,
		      struct saved_file *file)
{
	struct marker marker;
	struct header header;
	struct output output;
	int fd = kvi_draft_open(draft, &marker);

	if (fd < 0)
		return fd;
	kvi_output_open(&output, fd, draft->path, file->name, OUTPUT_HASHED);
	close(fd);
	kvi_header_open(&header, json_pack("{s:s}", "writer", "kvlane"));
	put_arrays(shards, count, &header, NULL);
	file->data_bytes = header.data_bytes;
	file->bytes = kvi_header_write(&header, &output) + header.data_bytes;
	put_arrays(shards, count, NULL, &output);
	return kvi_output_close(&output, &file->checksum);
}

int kvi_checkpoint_write(const struct draft *draft, unsigned server, const struct shard *shards,
			 size_t count, struct base *base, const struct saved_file *objects,
			 char **report)
{
	struct saved_file files[FILE_BLOB] = {kvi_server_file(server, FILE_KEYS)};
	size_t file_count = 1;
	bool has_base = false;
	struct saved_shard place;
	struct document document;

	*report = NULL;
	for (size_t i = 0; i < count; i++) {
		struct saved_key key = describe(&shards[i], server, &place);

		if (kvi_saved_key_check(&key))
			return kvi_fail(-EINVAL, "can't write %s: %s", files->name, kvl_error());
		has_base |= shards[i].scope.in_base;
	}

	int status = write_file(draft, shards, count, files);

	if (status)
		return status;
	if (has_base)
		files[file_count++] = base->file;
	if (objects && objects->bytes)
		files[file_count++] = *objects;
	kvi_report_open(&document, draft, files, file_count);
	for (size_t i = 0; i < count; i++) {
		struct saved_key key = describe(&shards[i], server, &place);

		kvi_report_add(&document, i, &key);
	}
	status = kvi_report_close(&document);
	*report = document.text;
	if (!status && !has_base)
		*base = kvi_base_of(files);
	return status;
}
