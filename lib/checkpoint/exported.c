#include "checkpoint/exported.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "checkpoint/safetensors.h"

#define MAX_HEADER_BYTES GiB
#define SEED_SUFFIX ":seed"

struct array {
	const char *dtype;
	const json_t *shape;
	uint64_t start, end; /* from the header's end */
};

struct contents {
	json_t *arrays;
	const json_t *metadata;
	uint64_t data_start, data_bytes;
};

static int open_file(struct exported_table *table, const char *path)
{
	struct input *input = &table->input;
	struct stat file;

	kvi_text_copy(input->path.text, sizeof(input->path.text), path);
	/* Opening a FIFO would otherwise wait for a writer. */
	input->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	if (input->fd < 0 || fstat(input->fd, &file))
		return kvi_fail_errno("can't open %s", path);
	if (!S_ISREG(file.st_mode))
		return kvi_fail(-EINVAL,
				"%s is not a regular file: name one that kvlane export wrote",
				path);
	input->bytes = (uint64_t)file.st_size;
	table->modified = file.st_mtim;
	return 0;
}

static int check_unchanged(const struct exported_table *table)
{
	const char *path = table->input.path.text;
	struct stat file;

	if (fstat(table->input.fd, &file))
		return kvi_fail_errno("can't read %s", path);
	if ((uint64_t)file.st_size == table->input.bytes &&
	    file.st_mtim.tv_sec == table->modified.tv_sec &&
	    file.st_mtim.tv_nsec == table->modified.tv_nsec)
		return 0;
	return kvi_fail(
		-ESTALE,
		"%s has changed since it was opened: open it again, and replace such a file "
		"by a rename",
		path);
}

static int load_header(const struct input *input, struct contents *contents)
{
	const size_t length_bytes = sizeof(uint64_t);
	char opening[sizeof(uint64_t) + 1], *text;
	uint64_t length;
	int status = kvi_input_read(input, 0, sizeof(opening), opening);

	if (status)
		return status;
	memcpy(&length, opening, length_bytes);
	if (opening[length_bytes] != '{' || length > MAX_HEADER_BYTES)
		return kvi_fail(-EBADMSG, "%s is not a safetensors file", input->path.text);
	if (!range_fits(length_bytes, length, input->bytes))
		return kvi_blame(kvi_malformed("it ends early"), input->path.text);
	contents->data_start = length_bytes + length;
	contents->data_bytes = input->bytes - contents->data_start;
	status = kvi_input_load(input, length_bytes, length, &text);
	if (!status) {
		struct cursor cursor = {text, text + length};

		status = kvi_cursor_value(&cursor, &contents->arrays);
		if (!status) {
			cursor.at--; /* back to the object's '}' */
			status = kvi_cursor_finish(&cursor);
		}
		status = kvi_blame(status, input->path.text);
	}
	free(text);
	return status;
}

static int check_version(struct contents *contents)
{
	contents->metadata = json_object_get(contents->arrays, METADATA_NAME);

	const char *text = json_string_value(json_object_get(contents->metadata, "kvlane-export"));
	uint64_t version;

	if (!text)
		return kvi_fail(-EINVAL, "kvlane export didn't write this file");
	if (!kvi_decimal_parse(text, &version) || !version)
		return kvi_malformed("its version is no number");
	if (version > 1)
		return kvi_fail(-ENOTSUP, "a later kvlane wrote it, in format %s: upgrade", text);
	return 0;
}

/* 0 for a name that no key's type has. */
static uint32_t dtype_named(const char *name)
{
	for (uint32_t dtype = KVL_F32; dtype_valid(dtype); dtype++)
		if (!strcmp(name,
			    kvi_plane_type(&(struct spec){.dtype = dtype}, PLANE_VALUE, 0).dtype))
			return dtype;
	return 0;
}

/* The bytes that its type and shape call for, or UINT64_MAX if they make no sense. */
static uint64_t bytes_of(const struct array *array)
{
	uint32_t dtype = strcmp(array->dtype, "U64") ? dtype_named(array->dtype) : KVL_I64;

	if (!dtype || !json_is_array(array->shape))
		return UINT64_MAX;

	uint64_t bytes = dtype_size(dtype);

	for (size_t i = 0; i < json_array_size(array->shape); i++) {
		const json_t *size = json_array_get(array->shape, i);

		if (!json_is_integer(size) || json_integer_value(size) < 0 ||
		    __builtin_mul_overflow(bytes, json_integer_value(size), &bytes))
			return UINT64_MAX;
	}
	return bytes;
}

static int get_array(const struct contents *contents, const char *name, struct array *array)
{
	json_t *record = json_object_get(contents->arrays, name), *shape;
	json_int_t start, end;

	if (!record)
		return kvi_malformed("it lacks the array \"%.300s\"", name);

	int status = kvi_json_unpack(record, "{s:s, s:o, s:[II]}", "dtype", &array->dtype, "shape",
				     &shape, "data_offsets", &start, &end);

	if (status)
		return status;
	*array = (struct array){array->dtype, shape, (uint64_t)start, (uint64_t)end};
	if (start < 0 || end < start || array->end - array->start != bytes_of(array))
		return kvi_malformed("the type, shape and offsets of the array \"%.300s\" disagree",
				     name);
	return 0;
}

static int compare_places(const void *left, const void *right)
{
	const struct array *a = left, *b = right;

	return a->start != b->start ? (a->start > b->start) - (a->start < b->start)
				    : (a->end > b->end) - (a->end < b->end);
}

/* The arrays must fill the rest of the file, with no gap and no overlap. */
static int check_layout(const struct contents *contents)
{
	struct array *arrays = calloc(json_object_size(contents->arrays), sizeof(*arrays));
	uint64_t end = 0;
	size_t count = 0;
	int status = 0;

	if (!arrays)
		return kvi_fail_memory("its header");
	for (void *at = json_object_iter(contents->arrays); at && !status;
	     at = json_object_iter_next(contents->arrays, at))
		if (json_object_iter_value(at) != contents->metadata)
			status = get_array(contents, json_object_iter_key(at), &arrays[count++]);
	qsort(arrays, count, sizeof(*arrays), compare_places);
	for (size_t i = 0; i < count && !status; end = arrays[i++].end)
		if (arrays[i].start != end)
			status = kvi_malformed("its arrays overlap, or have a gap");
	free(arrays);
	if (!status && end != contents->data_bytes)
		return kvi_malformed(end > contents->data_bytes ? "it ends early"
								: "something follows its arrays");
	return status;
}

/* Only tables have seeds. Lists them if the name is missing, or if it is needed to choose one. */
static int choose_table(const struct contents *contents, const char *wanted, struct spec *spec)
{
	json_t *metadata = (json_t *)contents->metadata;
	struct phrase names = {""};
	size_t tables = 0;

	for (void *at = json_object_iter(metadata); at; at = json_object_iter_next(metadata, at)) {
		const char *key = json_object_iter_key(at), *suffix = strrchr(key, ':');

		if (!suffix || strcmp(suffix, SEED_SUFFIX) != 0)
			continue;
		snprintf(spec->name, sizeof(spec->name), "%.*s", (int)(suffix - key), key);
		if (suffix - key > KEY_NAME_MAX ||
		    !kvi_text_is_name(spec->name, sizeof(spec->name)))
			return kvi_malformed("a table has a name that no key can have");
		if (wanted && !strcmp(wanted, spec->name))
			return 0;
		kvi_text_append(names.text, sizeof(names.text), "%s\"%s\"", tables++ ? ", " : "",
				spec->name);
	}
	if (!tables)
		return kvi_fail(-ENOENT, "it has no table");
	if (wanted)
		return kvi_fail(-ENOENT, "it has no table \"%.300s\", only %s", wanted, names.text);
	return tables == 1 ? 0 : kvi_fail(-EINVAL, "name one of its tables: %s", names.text);
}

static struct array_name name_with(const struct spec *spec, const char *suffix)
{
	struct array_name name;

	snprintf(name.text, sizeof(name.text), "%s%s", spec->name, suffix);
	return name;
}

static const json_t *note_of(const struct contents *contents, const struct spec *spec,
			     const char *suffix)
{
	return json_object_get(contents->metadata, name_with(spec, suffix).text);
}

static bool parse_number(const json_t *note, uint64_t *number)
{
	return json_is_string(note) && kvi_decimal_parse(json_string_value(note), number);
}

/* By way of JSON, since strtod depends on the locale. */
static int parse_range(const json_t *note, double *range)
{
	const char *text = json_is_string(note) ? json_string_value(note) : "";
	struct cursor cursor = {text, text + strlen(text)};
	json_t *number;
	int status = kvi_cursor_value(&cursor, &number);

	*range = json_is_number(number) && cursor.at == cursor.end ? json_number_value(number) : -1;
	json_decref(number);
	return status == -ENOMEM ? status : 0;
}

static int read_notes(const struct contents *contents, struct exported_table *table)
{
	struct spec *spec = &table->spec;
	int status = parse_range(note_of(contents, spec, ":init_range"), &spec->init_range);

	if (status)
		return status;
	if (!parse_number(note_of(contents, spec, SEED_SUFFIX), &spec->seed) ||
	    spec->init_range < 0 || (spec->init_range != 0 && !dtype_is_float(spec->dtype)))
		return kvi_malformed("table \"%s\" has a bad seed or init_range", spec->name);

	const json_t *step = note_of(contents, spec, ":table_step");
	const json_t *since = note_of(contents, spec, ":since");

	table->holds_changes = since;
	/* In older checkpoints, the updater's step count is the table's too. */
	if (!parse_number(step ? step : note_of(contents, spec, ":step"), &table->step) ||
	    (since && (!parse_number(since, &table->since) || table->since > table->step)))
		return kvi_malformed("table \"%s\" has a bad step", spec->name);
	if (since && !parse_number(note_of(contents, spec, ":digest"), &table->digest))
		return kvi_malformed("table \"%s\" has a bad digest", spec->name);
	return 0;
}

static uint64_t size_at(const struct array *array, size_t dimension)
{
	return (uint64_t)json_integer_value(json_array_get(array->shape, dimension));
}

static int place_ids(const struct contents *contents, const struct spec *spec, const char *suffix,
		     struct id_list *list)
{
	const struct array_name name = name_with(spec, suffix);
	struct array array;
	int status = get_array(contents, name.text, &array);

	if (status)
		return status;
	if (strcmp(array.dtype, "U64") != 0 || json_array_size(array.shape) != 1)
		return kvi_malformed("the array \"%s\" is no list of U64", name.text);
	*list = (struct id_list){contents->data_start + array.start, size_at(&array, 0), NULL};
	return 0;
}

static bool take_row_type(struct exported_table *table, const struct array *rows)
{
	struct spec *spec = &table->spec;

	spec->dtype = dtype_named(rows->dtype);
	spec->count = 1;
	table->dimensions = json_array_size(rows->shape) - 1;
	if (!spec->dtype || table->dimensions > EXPORTED_DIMENSIONS)
		return false;
	for (size_t i = 0; i < table->dimensions; i++) {
		table->shape[i] = size_at(rows, i + 1);
		if (!table->shape[i] || table->shape[i] > MAX_ROW_BYTES / spec_bytes(spec))
			return false;
		spec->count *= table->shape[i];
	}
	return true;
}

static int place_rows(const struct contents *contents, struct exported_table *table)
{
	struct array rows;
	int status = get_array(contents, table->spec.name, &rows);

	if (status)
		return status;
	if (!take_row_type(table, &rows) || size_at(&rows, 0) != table->ids.count)
		return kvi_malformed("the array \"%s\" hasn't a table's row for each id",
				     table->spec.name);
	table->rows_offset = contents->data_start + rows.start;
	return 0;
}

static int describe(struct contents *contents, struct exported_table *table, const char *name)
{
	int status = check_version(contents);

	if (!status)
		status = check_layout(contents);
	if (!status)
		status = choose_table(contents, name, &table->spec);
	if (!status)
		status = place_ids(contents, &table->spec, ":ids", &table->ids);
	if (!status)
		status = place_rows(contents, table);
	if (!status)
		status = read_notes(contents, table);
	if (!status && table->holds_changes)
		status = place_ids(contents, &table->spec, ":deleted", &table->deleted);
	return kvi_blame(status, table->input.path.text);
}

int kvi_exported_open(struct exported_table *table, const char *path, const char *name)
{
	struct contents contents = {0};

	*table = (struct exported_table){.spec.flags = KVL_KEY_TABLE};

	int status = open_file(table, path);

	if (!status)
		status = load_header(&table->input, &contents);
	if (!status)
		status = describe(&contents, table, name);
	json_decref(contents.arrays);
	if (!status)
		status = kvi_id_list_index(&table->ids, &table->input);
	if (!status)
		status = kvi_id_list_index(&table->deleted, &table->input);
	return status ? status : check_unchanged(table);
}

void kvi_exported_close(struct exported_table *table)
{
	kvi_input_close(&table->input);
	free(table->ids.firsts);
	free(table->deleted.firsts);
}

/* Rows that follow each other both in the file and in the caller's array, to be read at once. */
struct run {
	size_t first, count;
	uint64_t place;
};

static int read_run(const struct exported_table *table, struct run run, char *rows)
{
	size_t row_bytes = spec_bytes(&table->spec);

	return run.count ? kvi_input_read(&table->input, table->rows_offset + run.place * row_bytes,
					  run.count * row_bytes, rows + run.first * row_bytes)
			 : 0;
}

static int read_rows(const struct exported_table *table, const uint64_t *ids, size_t count,
		     char *rows, uint8_t *fates)
{
	const struct input *input = &table->input;
	struct id_block stored = {0}, deleted = {0};
	struct run run = {0};
	int status = 0;

	for (size_t i = 0; i < count && !status; i++) {
		uint64_t place;

		if (fates[i] != ROW_UNMENTIONED)
			continue;
		status = kvi_id_list_find(&table->ids, input, &stored, ids[i], &place);
		if (place != NOT_LISTED) {
			fates[i] = ROW_STORED;
			if (i != run.first + run.count || place != run.place + run.count) {
				status = read_run(table, run, rows);
				run = (struct run){.first = i, .place = place};
			}
			run.count++;
		} else if (!status) {
			status = kvi_id_list_find(&table->deleted, input, &deleted, ids[i], &place);
			fates[i] = place == NOT_LISTED ? ROW_UNMENTIONED : ROW_DELETED;
		}
	}
	return status ? status : read_run(table, run, rows);
}

int kvi_exported_read(const struct exported_table *table, const uint64_t *ids, size_t count,
		      char *rows, uint8_t *fates)
{
	int status = read_rows(table, ids, count, rows, fates);
	/* A write changes the file's time before its data, so this comes last. */
	int change = check_unchanged(table);

	return change ? change : status;
}
