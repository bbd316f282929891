#include "export.h"

#include <sys/stat.h>

#include "checkpoint/safetensors.h"
#include "draft.h"
#include "support/json.h"

#define BLOB_ARRAY "__blob__"
#define OBJECT_PREFIX "__objects__/"
#define DELETED_SUFFIX "deleted"

static struct array_name name_with(const struct saved_key *key, const char *suffix)
{
	struct array_name name;

	snprintf(name.text, sizeof(name.text), "%s%s%s", key->spec.name, *suffix ? ":" : "",
		 suffix);
	return name;
}

static struct array_name name_of(const struct saved_key *key, enum plane plane)
{
	return name_with(key, plane == PLANE_VALUE ? "" : kvi_plane_name(plane));
}

static int survey_key(struct merger *merger, struct merged_key *key)
{
	const struct saved_key *saved = key->saved;
	bool is_table = spec_is_table(&saved->spec);
	int status = is_table ? export_survey_table(merger, key) : 0;

	for (size_t i = 0; !is_table && i < saved->shard_count; i++) {
		key->units += saved->shards[i].units;
		key->planes |= saved->shards[i].planes;
	}
	key->planes &= merger->options->values_only ? 0 : (1U << PLANE_IDS) - 1;
	key->planes |= 1U << PLANE_VALUE | (is_table ? 1U << PLANE_IDS : 0);
	return status;
}

static int check_name_free(const struct merger *merger, const char *name, const char *use)
{
	const struct checkpoint *checkpoint = merger->reader.checkpoint;
	const char *only = merger->options->key;

	if (only ? strcmp(only, name) != 0 : !kvi_saved_key_find(checkpoint, name))
		return 0;
	return kvi_fail(-EEXIST,
			"can't export %s: the name of the key \"%s\" is needed for %s; declare the "
			"key under another name",
			checkpoint->path, name, use);
}

/* Suffixes differ, so a name that we make can clash only with a key's own. */
static int check_names(const struct merger *merger)
{
	int status = check_name_free(merger, METADATA_NAME, "the file's metadata");

	if (!status && merger->blob_bytes)
		status = check_name_free(merger, BLOB_ARRAY, "the blob");
	for (const struct merged_key *key = merger->keys; key < merger->keys + merger->key_count;
	     key++) {
		const char *name = key->saved->spec.name;

		if (merger->objects.count && !strncmp(name, OBJECT_PREFIX, strlen(OBJECT_PREFIX)))
			return check_name_free(merger, name, "the objects");
		for (enum plane plane = PLANE_VALUE + 1; plane < PLANE_COUNT && !status; plane++)
			if (has_plane(key->planes, plane))
				status = check_name_free(merger, name_of(key->saved, plane).text,
							 "an array of another key");
	}
	return status;
}

/* Safetensors takes only strings as metadata. Releases the value; nonzero if memory ran out. */
static int note(json_t *metadata, const struct saved_key *key, const char *suffix, json_t *value)
{
	if (!json_is_string(value)) {
		char *text = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);

		json_decref(value);
		value = json_string(text);
		free(text);
	}
	return json_object_set_new(metadata, name_with(key, suffix).text, value);
}

static json_t *make_metadata(const struct merger *merger)
{
	json_t *metadata = json_pack("{s:s}", "kvlane-export", "1");
	int failed = 0;

	for (size_t i = 0; i < merger->key_count && !failed; i++) {
		const struct saved_key *key = merger->keys[i].saved;

		failed |= note(metadata, key, "step", json_integer((json_int_t)key->step));
		failed |= note(metadata, key, "updater", kvi_saved_updater_to_json(&key->updater));
		if (key->spec.flags & KVL_KEY_TABLE) {
			failed |= note(metadata, key, "seed",
				       json_sprintf("%" PRIu64, key->spec.seed));
			failed |=
				note(metadata, key, "init_range", json_real(key->spec.init_range));
		}
		/* The older formats export to the bytes that they always did. */
		if (spec_is_table(&key->spec) && merger->reader.checkpoint->version >= 3)
			failed |=
				note(metadata, key, "table_step",
				     json_integer((json_int_t)history_common_step(&key->history)));
		if (merger->options->has_since) {
			failed |= note(metadata, key, "since",
				       json_integer((json_int_t)merger->options->since));
			failed |= note(metadata, key, "digest",
				       json_sprintf("%" PRIu64, merger->keys[i].digest));
		}
	}
	if (!failed)
		return metadata;
	json_decref(metadata);
	return NULL;
}

static void add_arrays(struct header *header, struct merged_key *key, size_t element_bytes)
{
	for (enum plane plane = 0; plane < PLANE_COUNT; plane++) {
		struct array_type type = kvi_whole_plane_type(&key->saved->spec, plane, key->units);

		if (has_plane(key->planes, plane) && type.element_bytes == element_bytes)
			key->offsets[plane] =
				kvi_header_add(header, name_of(key->saved, plane).text, type);
	}
	if (key->deleted && element_bytes == sizeof(*key->deleted))
		key->deleted_offset = kvi_header_add(
			header, name_with(key->saved, DELETED_SUFFIX).text,
			kvi_plane_type(&key->saved->spec, PLANE_IDS, key->deleted_count));
}

static void add_object(struct header *header, const struct saved_object *object)
{
	char name[sizeof(OBJECT_PREFIX) + KVL_OBJECT_NAME_MAX];

	snprintf(name, sizeof(name), OBJECT_PREFIX "%s", object->name);
	kvi_header_add(header, name, (struct array_type){"U8", 1, object->bytes, 0, NULL});
}

/* Places every array, and returns the offset of the blob, which the objects follow. */
static uint64_t write_header(struct merger *merger)
{
	struct header header;

	kvi_header_open(&header, make_metadata(merger));
	for (size_t element_bytes = WIDEST_ELEMENT; element_bytes; element_bytes /= 2)
		for (size_t i = 0; i < merger->key_count; i++)
			add_arrays(&header, &merger->keys[i], element_bytes);

	uint64_t blob_offset = header.data_bytes;

	if (merger->blob_bytes)
		kvi_header_add(&header, BLOB_ARRAY,
			       (struct array_type){"U8", 1, merger->blob_bytes, 0, NULL});
	for (size_t i = 0; i < merger->objects.count; i++)
		add_object(&header, &merger->objects.items[i]);
	merger->data_start = kvi_header_write(&header, &merger->output);
	return blob_offset;
}

/* A plane that the shard lacks is zeros. */
static int read_units(struct merger *merger, const struct saved_key *key,
		      const struct saved_shard *shard, enum plane plane, uint64_t first,
		      uint64_t units, void *to)
{
	/* Nothing more is worth reading once a write has failed. */
	if (merger->output.failure.status)
		return kvi_failure_raise(&merger->output.failure);

	size_t bytes = units * plane_unit_bytes(&key->spec, plane);
	int status = 0;

	if (has_plane(shard->planes, plane))
		status = kvi_reader_read(&merger->reader, key, shard, plane, first, units, to);
	else
		memset(to, 0, bytes);
	if (!status)
		kvi_updater_reveal_initial(&key->updater, plane - PLANE_STATE0, key->spec.dtype, to,
					   bytes);
	return status;
}

static int copy_shard(struct merger *merger, const struct saved_key *key,
		      const struct saved_shard *shard, enum plane plane)
{
	size_t unit_bytes = plane_unit_bytes(&key->spec, plane);

	for (uint64_t done = 0, units; done < shard->units; done += units) {
		units = min_u64(shard->units - done, EXPORT_BLOCK_BYTES / unit_bytes);

		int status = read_units(merger, key, shard, plane, done, units, merger->block);

		if (status)
			return status;
		kvi_output_write(&merger->output, merger->block, units * unit_bytes);
	}
	return 0;
}

static int export_tensor(struct merger *merger, const struct merged_key *key)
{
	int status = 0;

	for (enum plane plane = 0; plane < PLANE_COUNT; plane++) {
		if (!has_plane(key->planes, plane))
			continue;
		kvi_output_seek(&merger->output, merger->data_start + key->offsets[plane]);
		for (size_t i = 0; i < key->saved->shard_count && !status; i++)
			status = copy_shard(merger, key->saved, &key->saved->shards[i], plane);
	}
	return status;
}

static int export_blob(struct merger *merger, uint64_t offset)
{
	uint64_t total = merger->blob_bytes;

	kvi_output_seek(&merger->output, merger->data_start + offset);
	for (uint64_t done = 0; done < total; done += EXPORT_BLOCK_BYTES) {
		size_t bytes = min_u64(total - done, EXPORT_BLOCK_BYTES);
		int status = kvi_reader_read_blob(&merger->reader, done, bytes, merger->block);

		if (status)
			return status;
		kvi_output_write(&merger->output, merger->block, bytes);
	}
	return 0;
}

static int export_objects(struct merger *merger)
{
	int status = 0;

	for (size_t i = 0; i < merger->objects.count && !status; i++) {
		const struct saved_object *object = &merger->objects.items[i];

		for (uint64_t done = 0; done < object->bytes && !status;
		     done += EXPORT_BLOCK_BYTES) {
			struct span range = {done,
					     min_u64(object->bytes - done, EXPORT_BLOCK_BYTES)};

			status = kvi_saved_object_read(&merger->reader, object, range,
						       merger->block);
			if (!status)
				kvi_output_write(&merger->output, merger->block, range.bytes);
			if (!status)
				status = kvi_failure_raise(&merger->output.failure);
		}
	}
	return status;
}

static int write_file(struct merger *merger, int folder_fd, const char *folder, const char *name)
{
	int status = 0;

	draft_open(&merger->output, folder_fd, folder, name);

	uint64_t blob_offset = merger->options->object ? 0 : write_header(merger);

	for (size_t i = 0; i < merger->key_count && !status; i++)
		status = spec_is_table(&merger->keys[i].saved->spec)
				 ? export_table(merger, &merger->keys[i])
				 : export_tensor(merger, &merger->keys[i]);
	if (!status)
		status = export_blob(merger, blob_offset);
	keep_failure(&merger->output.failure, status ? status : export_objects(merger));
	status = draft_close(&merger->output, folder, name);
	return status ? status : kvi_folder_sync(folder);
}

/* A rename would replace a device, a link such as /dev/stdout, or a file of the checkpoint. */
static int check_destination(const struct checkpoint *checkpoint, const char *path,
			     const char *folder)
{
	struct stat file, source;

	if (!*path || strlen(path) >= PATH_BYTES)
		return kvi_fail(-EINVAL, "the file's path must have 1 to %d bytes", PATH_BYTES - 1);
	if (!lstat(path, &file) && !S_ISREG(file.st_mode))
		return kvi_fail(-EINVAL,
				"%s is not a regular file: name one such as model.safetensors",
				path);
	if (!stat(folder, &file) && !stat(checkpoint->path, &source) &&
	    file.st_dev == source.st_dev && file.st_ino == source.st_ino)
		return kvi_fail(-EINVAL, "%s is inside the checkpoint: write it elsewhere", path);
	return 0;
}

static int check_since(const struct checkpoint *checkpoint, const struct saved_key *key,
		       uint64_t since)
{
	const char *name = key->spec.name;
	uint64_t step = history_common_step(&key->history);

	if (!spec_is_table(&key->spec))
		return kvi_fail(-EINVAL, "key \"%s\" is no table: export it without --since", name);
	if (since > step)
		return kvi_fail(-ESTALE,
				"table \"%s\" is at step %" PRIu64
				" in %s, and has not had step %" PRIu64
				"; wait for a later save, or if the job went back, export it "
				"without --since",
				name, step, checkpoint->path, since);
	if (since < key->history.horizon)
		return kvi_fail(-ESTALE,
				"%s knows the deletions from table \"%s\" only after step %" PRIu64
				", and not after step %" PRIu64
				"; export it without --since, and replace your copy with that",
				checkpoint->path, name, key->history.horizon, since);
	return 0;
}

static int choose_keys(struct merger *merger)
{
	const struct checkpoint *checkpoint = merger->reader.checkpoint;
	const struct export_options *options = merger->options;
	const struct saved_key *only = NULL;

	if (options->object)
		return 0;
	if (options->key && !(only = kvi_saved_key_find(checkpoint, options->key)))
		return kvi_fail(-EINVAL, "%s has no key \"%s\"; its manifest.json lists the keys",
				checkpoint->path, options->key);

	size_t count = only ? 1 : checkpoint->key_count;

	merger->keys = calloc(count + 1, sizeof(*merger->keys));
	if (!merger->keys)
		return kvi_fail_memory("the keys");
	merger->key_count = count;
	merger->blob_bytes = only ? 0 : checkpoint->blob_bytes;
	for (size_t i = 0; i < count; i++)
		merger->keys[i] = (struct merged_key){.saved = only ? only : &checkpoint->keys[i],
						      .since = options->since};
	return only && options->has_since ? check_since(checkpoint, only, options->since) : 0;
}

int export_checkpoint(const struct checkpoint *checkpoint, const char *path,
		      const struct export_options *options, size_t *object_count)
{
	struct path folder;
	const char *name = kvi_path_split(path, &folder);
	int status = check_destination(checkpoint, path, folder.text);
	int folder_fd = status ? status : kvi_folder_open(folder.text);

	if (folder_fd < 0)
		return folder_fd;

	struct merger merger = {.options = options, .block = malloc(EXPORT_BLOCK_BYTES)};

	kvi_reader_open(&merger.reader, checkpoint);
	status = merger.block ? choose_keys(&merger) : kvi_fail_memory("copying");
	if (!status)
		status = kvi_checkpoint_verify(checkpoint, 0, 1, NULL);
	for (size_t i = 0; i < merger.key_count && !status; i++)
		status = survey_key(&merger, &merger.keys[i]);
	if (!status && !options->key)
		status = object_list_read(&merger.reader, options->object, &merger.objects);
	if (!status && !options->object)
		status = check_names(&merger);
	if (!status)
		status = write_file(&merger, folder_fd, folder.text, name);
	for (size_t i = 0; i < merger.key_count; i++)
		free(merger.keys[i].deleted);
	*object_count = merger.objects.count;
	object_list_free(&merger.objects);
	kvi_reader_close(&merger.reader);
	free(merger.keys);
	free(merger.block);
	close(folder_fd);
	return status;
}
