/* Makes the servers' reports into a manifest, and commits it. */
#include <unistd.h>

#include "checkpoint/generation.h"
#include "checkpoint/manifest.h"
#include "checkpoint/read.h"

static int compare_parts(const void *left, const void *right)
{
	const struct saved_key *a = left, *b = right;
	uint64_t first_a = a->shards[0].first, first_b = b->shards[0].first;
	int by_name = strcmp(a->spec.name, b->spec.name);

	return by_name ? by_name : (first_a > first_b) - (first_a < first_b);
}

static void join_history(struct history *whole, const struct history *part)
{
	uint64_t common = min_u64(history_common_step(whole), history_common_step(part));

	whole->step = max_u64(whole->step, part->step);
	whole->lag = whole->step - common;
	whole->horizon = max_u64(whole->horizon, part->horizon);
}

/* Gives the first part the shards of all. */
static int join_parts(struct saved_key *parts, size_t count)
{
	struct saved_key *key = parts;
	size_t total = 0;

	for (size_t i = 0; i < count; i++) {
		const struct spec *spec = &parts[i].spec;

		if (spec->dtype != key->spec.dtype || spec->count != key->spec.count ||
		    spec->flags != key->spec.flags || spec->seed != key->spec.seed ||
		    spec->init_range != key->spec.init_range ||
		    !kvi_shapes_agree(spec->shape, key->spec.shape))
			return kvi_malformed("the shards of key \"%s\" disagree on its declaration",
					     spec->name);
		total += parts[i].shard_count;
	}

	struct saved_shard *shards = reallocarray(key->shards, total, sizeof(*shards));

	if (!shards)
		return kvi_fail_memory("its shards");
	key->shards = shards;
	for (struct saved_key *part = parts + 1; part < parts + count; part++) {
		memcpy(shards + key->shard_count, part->shards,
		       part->shard_count * sizeof(*shards));
		key->shard_count += part->shard_count;
		key->step = max_u64(key->step, part->step);
		join_history(&key->history, &part->history);
		key->written |= part->written;
		free(part->shards);
		part->shards = NULL;
	}
	return 0;
}

static int join_keys(struct checkpoint *checkpoint)
{
	struct saved_key *keys = checkpoint->keys;
	size_t count = checkpoint->key_count, joined = 0;

	if (count)
		qsort(keys, count, sizeof(*keys), compare_parts);
	for (size_t first = 0, end; first < count; first = end) {
		end = first + 1;
		while (end < count && !strcmp(keys[end].spec.name, keys[first].spec.name))
			end++;

		int status = join_parts(keys + first, end - first);

		if (status)
			return status;

		struct saved_key whole = keys[first];

		keys[first].shards = NULL;
		keys[joined++] = whole;
	}
	checkpoint->key_count = joined;
	return 0;
}

/* Leaves the blob's checksum to be filled in. */
static int assemble(const struct draft *draft, const struct kvl_part *reports, size_t count,
		    struct checkpoint *checkpoint)
{
	int status = kvi_reports_read(draft, reports, count, checkpoint);

	if (status)
		return status;

	size_t blob = checkpoint->file_count;
	struct saved_file *files = reallocarray(checkpoint->files, blob + 1, sizeof(*files));

	if (!files)
		return kvi_fail_memory("its files");
	qsort(files, blob, sizeof(*files), kvi_server_files_compare);
	files[blob] = (struct saved_file){.name = BLOB_NAME, .kind = FILE_BLOB};
	checkpoint->files = files;
	checkpoint->file_count = blob + 1;
	status = join_keys(checkpoint);
	return status ? status : kvi_manifest_check(checkpoint);
}

static int write_blob(struct checkpoint *checkpoint, int fd, struct kvl_part blob)
{
	struct saved_file *file = &checkpoint->files[blob_file(checkpoint)];
	struct output output;

	file->bytes = blob.bytes;
	kvi_output_open(&output, fd, checkpoint->path, file->name, OUTPUT_HASHED);
	kvi_output_write(&output, blob.data, blob.bytes);
	return kvi_output_close(&output, &file->checksum);
}

static int publish(const char *path, int fd, const struct marker *marker)
{
	struct path folder;
	int status = kvi_folder_sync(path); /* the files' names must not trail the manifest's */

	if (status)
		return status;
	if (renameat(fd, marker->name, fd, MANIFEST_NAME))
		return kvi_fail_errno("can't make %s/" MANIFEST_NAME, path);
	kvi_path_split(path, &folder);
	status = kvi_folder_sync(path);
	if (!status)
		status = kvi_folder_sync(folder.text);
	/* A save that is said to have failed must not be the one that loads. */
	if (status)
		renameat(fd, MANIFEST_NAME, fd, marker->name);
	return status;
}

static int commit_in(int fd, const struct marker *marker, const struct draft *draft,
		     const struct kvl_part *reports, size_t count, struct kvl_part blob)
{
	struct checkpoint *checkpoint = calloc(1, sizeof(*checkpoint));

	if (!checkpoint)
		return kvi_fail_memory(draft->path);
	kvi_text_copy(checkpoint->path, sizeof(checkpoint->path), draft->path);

	int status = assemble(draft, reports, count, checkpoint);

	if (status)
		kvi_error_set("can't commit %s from the servers' reports: %s", draft->path,
			      kvl_error());
	if (!status)
		status = write_blob(checkpoint, fd, blob);
	/* Nothing older is given up for a checkpoint that wouldn't open. */
	if (!status)
		status = kvi_checkpoint_locate(checkpoint);
	if (!status)
		status = kvi_manifest_write(checkpoint, fd, marker->name);
	kvi_checkpoint_close(checkpoint);
	return status ? status : publish(draft->path, fd, marker);
}

int kvi_checkpoint_commit(const struct draft *draft, const struct kvl_part *reports, size_t count,
			  struct kvl_part blob)
{
	struct marker marker;
	int fd = kvi_draft_open(draft, &marker);

	if (fd < 0)
		return fd;

	int status = commit_in(fd, &marker, draft, reports, count, blob);

	close(fd);
	return status;
}
