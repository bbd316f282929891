/* One server's share of a save. */
#include <unistd.h>

#include "checkpoint/generation.h"
#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"

/* A key that has only this shard, which `place` holds. */
static struct saved_key describe(const struct shard *shard, unsigned server,
				 struct saved_shard *place)
{
	*place = (struct saved_shard){.first = shard->first,
				      .units = shard->units,
				      .planes = shard->planes,
				      .file = server};
	return (struct saved_key){.spec = *shard->spec,
				  .updater = *shard->updater,
				  .step = shard->step,
				  .written = shard->written,
				  .shards = place,
				  .shard_count = 1};
}

static void put_plane(const struct shard *shard, enum plane plane, struct output *output)
{
	size_t bytes = plane_unit_bytes(shard->spec, plane), page = MiB / bytes;
	char *units = shard->read ? malloc(MiB) : NULL;

	if (!shard->read)
		kvi_output_write(output, shard->data[plane], shard->units * bytes);
	else if (!units && !output->failure.status)
		kvi_failure_set(&output->failure, -ENOMEM, "out of memory for saving a table");
	for (uint64_t first = 0; units && first < shard->units; first += page) {
		size_t count = min_u64(page, shard->units - first);

		shard->read(shard, plane, first, count, units);
		kvi_output_write(output, units, count * bytes);
	}
	free(units);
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

			if (!has_plane(shard->planes, plane) || type.element_bytes != element_bytes)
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
	file->bytes = kvi_header_write(&header, &output) + header.data_bytes;
	put_arrays(shards, count, NULL, &output);
	return kvi_output_close(&output, &file->checksum);
}

int kvi_checkpoint_write(const struct draft *draft, unsigned server, const struct shard *shards,
			 size_t count, char **report)
{
	struct saved_file file = kvi_server_file(server);
	struct saved_shard place;
	struct document document;

	*report = NULL;
	for (size_t i = 0; i < count; i++) {
		struct saved_key key = describe(&shards[i], server, &place);

		if (kvi_saved_key_check(&key))
			return kvi_fail(-EINVAL, "can't write %s: %s", file.name, kvl_error());
	}

	int status = write_file(draft, shards, count, &file);

	if (status)
		return status;
	kvi_report_open(&document, draft, &file);
	for (size_t i = 0; i < count; i++) {
		struct saved_key key = describe(&shards[i], server, &place);

		kvi_report_add(&document, i, &key);
	}
	status = kvi_report_close(&document);
	*report = document.text;
	return status;
}
