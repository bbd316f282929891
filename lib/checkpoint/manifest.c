#include "checkpoint/manifest.h"

#include "base/array.h"

#define FORMAT_NAME "kvlane-checkpoint"
enum { FORMAT_VERSION = 3 };

/* The first line holds the checksum of all the others. */
struct seal {
	char line[sizeof(MANIFEST_OPENING "\",\n") + CHECKSUM_DIGITS];
};

enum { SEAL_BYTES = sizeof(struct seal) - 1 };

static struct seal seal_of(const char *body, size_t bytes)
{
	struct seal seal;

	snprintf(seal.line, sizeof(seal.line), MANIFEST_OPENING "%s\",\n",
		 kvi_checksum_of(body, bytes).hex);
	return seal;
}

struct saved_file kvi_server_file(unsigned server, enum file_kind kind)
{
	struct saved_file file = {.server = server, .kind = kind};

	if (kind == FILE_OBJECTS)
		snprintf(file.name, sizeof(file.name), "objects-%u.bin", server);
	else
		snprintf(file.name, sizeof(file.name), "%s-%u.safetensors",
			 kind == FILE_BASE ? "base" : "server", server);
	return file;
}

bool kvi_server_file_parse(const char *name, struct saved_file *file)
{
	unsigned server = (unsigned)strtoul(name + strcspn(name, "0123456789"), NULL, 10);

	for (enum file_kind kind = FILE_KEYS; kind < FILE_BLOB; kind++) {
		*file = kvi_server_file(server, kind);
		if (!strcmp(name, file->name))
			return true;
	}
	return false;
}

int kvi_server_files_compare(const void *left, const void *right)
{
	const struct saved_file *a = left, *b = right;

	if (a->kind != b->kind)
		return a->kind > b->kind ? 1 : -1;
	return (a->server > b->server) - (a->server < b->server);
}

/* ---- Writing --------------------------------------------------------------------------------- */

static void add_item(struct document *document, size_t index, json_t *item)
{
	kvi_document_print(document, "%s\n", index ? "," : "");
	kvi_document_add(document, item);
}

static json_t *file_to_json(const struct saved_file *file)
{
	json_t *record = json_pack("{s:s, s:I, s:s}", "name", file->name, "bytes",
				   (json_int_t)file->bytes, "blake2b", file->checksum.hex);

	if (file->kind != FILE_BASE)
		return record;
	return kvi_json_extend(record,
			       json_pack("{s:I}", "data_bytes", (json_int_t)file->data_bytes));
}

/* Leaves the list of keys open. */
static void begin_lists(struct document *document, const struct saved_file *files, size_t count)
{
	kvi_document_print(document, ",\n\"files\":[");
	for (size_t i = 0; i < count; i++)
		add_item(document, i, file_to_json(&files[i]));
	kvi_document_print(document, "\n],\n\"keys\":[");
}

static int end_lists(struct document *document)
{
	kvi_document_print(document, "\n]}\n");
	return kvi_document_close(document, "a checkpoint's list of keys");
}

int kvi_manifest_write(const struct checkpoint *checkpoint, int folder_fd, const char *name)
{
	struct document body;
	struct output output;

	kvi_document_open(&body);
	kvi_document_print(&body, "\"format\":\"" FORMAT_NAME "\",\n\"version\":%d",
			   FORMAT_VERSION);
	begin_lists(&body, checkpoint->files, checkpoint->file_count);
	for (size_t i = 0; i < checkpoint->key_count; i++)
		add_item(&body, i, kvi_saved_key_to_json(&checkpoint->keys[i]));

	int status = end_lists(&body);

	if (status)
		return status;
	kvi_output_open(&output, folder_fd, checkpoint->path, name, OUTPUT_EXISTING);
	kvi_output_write(&output, seal_of(body.text, body.bytes).line, SEAL_BYTES);
	kvi_output_write(&output, body.text, body.bytes);
	free(body.text);
	return kvi_output_close(&output, NULL);
}

void kvi_report_open(struct document *report, const struct draft *draft,
		     const struct saved_file *files, size_t count)
{
	kvi_document_open(report);
	kvi_document_print(report, "{\"draft\":\"%s\"", draft->nonce);
	begin_lists(report, files, count);
}

void kvi_report_add(struct document *report, size_t index, const struct saved_key *key)
{
	add_item(report, index, kvi_saved_key_to_json(key));
}

int kvi_report_close(struct document *report)
{
	return end_lists(report);
}

/* ---- Reading --------------------------------------------------------------------------------- */

struct lists {
	struct checkpoint *checkpoint;
	size_t file_capacity, key_capacity;
};

static int append_file(void *context, json_t *record)
{
	struct lists *lists = context;
	struct checkpoint *checkpoint = lists->checkpoint;
	const char *name, *hex;
	json_int_t bytes, data_bytes = -1;
	struct saved_file file;
	int status = kvi_json_unpack(record, "{s:s, s:I, s:s, s?I}", "name", &name, "bytes", &bytes,
				     "blake2b", &hex, "data_bytes", &data_bytes);

	if (status)
		return status;
	if (!strcmp(name, BLOB_NAME))
		file = (struct saved_file){.name = BLOB_NAME, .kind = FILE_BLOB};
	else if (!kvi_server_file_parse(name, &file) ||
		 (file.kind != FILE_KEYS && checkpoint->version < 3))
		return kvi_malformed("\"%.64s\" is not a file of a checkpoint", name);
	if (bytes < 0 || (file.kind == FILE_BASE ? data_bytes < 0 : data_bytes != -1) ||
	    strspn(hex, "0123456789abcdef") != CHECKSUM_DIGITS || hex[CHECKSUM_DIGITS])
		return kvi_malformed("it has a bad size or checksum for %s", name);
	if (!array_reserve(checkpoint->files, lists->file_capacity, checkpoint->file_count + 1))
		return kvi_fail_memory("its files");
	kvi_text_copy(file.checksum.hex, sizeof(file.checksum.hex), hex);
	file.bytes = (uint64_t)bytes;
	file.data_bytes = file.kind == FILE_BASE ? (uint64_t)data_bytes : 0;
	checkpoint->files[checkpoint->file_count++] = file;
	return 0;
}

static int append_key(void *context, json_t *record)
{
	struct lists *lists = context;
	struct checkpoint *checkpoint = lists->checkpoint;

	if (!array_reserve(checkpoint->keys, lists->key_capacity, checkpoint->key_count + 1))
		return kvi_fail_memory("its keys");
	return kvi_saved_key_from_json(record, checkpoint->version,
				       &checkpoint->keys[checkpoint->key_count++]);
}

static int read_lists(struct cursor *cursor, struct lists *lists)
{
	int status = kvi_cursor_enter(cursor, ',', "files");

	if (!status)
		status = kvi_cursor_list(cursor, append_file, lists);
	if (!status)
		status = kvi_cursor_enter(cursor, ',', "keys");
	if (!status)
		status = kvi_cursor_list(cursor, append_key, lists);
	return status ? status : kvi_cursor_finish(cursor);
}

static int expect_text(struct cursor *cursor, char before, const char *name, const char *text)
{
	json_t *value;
	int status = kvi_cursor_member(cursor, before, name, &value);

	if (!status && !kvi_json_is_text(value, text))
		status = kvi_malformed("its %s is not \"%s\"", name, text);
	json_decref(value);
	return status;
}

static int read_version(struct cursor *cursor, struct lists *lists)
{
	json_t *value;
	int status = kvi_cursor_member(cursor, ',', "version", &value);
	json_int_t version = json_integer_value(value);

	json_decref(value);
	if (status)
		return status;
	if (version > FORMAT_VERSION)
		return kvi_fail(-ENOTSUP,
				"it has format version %lld, and this kvlane reads up to version "
				"%d; use a newer kvlane",
				(long long)version, FORMAT_VERSION);
	lists->checkpoint->version = (unsigned)version;
	return version < 1 ? kvi_malformed("its version is not a positive integer") : 0;
}

static int check_files(struct checkpoint *checkpoint)
{
	const struct saved_file *files = checkpoint->files;
	size_t blob = blob_file(checkpoint), at = 0;

	if (checkpoint->file_count < 2 || strcmp(files[blob].name, BLOB_NAME) != 0)
		return kvi_malformed("its files must be the servers' and then " BLOB_NAME);
	for (; at < blob && (!at || files[at].kind == FILE_KEYS); at++)
		if (strcmp(files[at].name, kvi_server_file(at, FILE_KEYS).name) != 0)
			return kvi_malformed("it has %s in place of %s", files[at].name,
					     kvi_server_file(at, FILE_KEYS).name);
	for (checkpoint->server_count = at; at < blob; at++)
		if (files[at].kind == FILE_BLOB || files[at].server >= checkpoint->server_count ||
		    kvi_server_files_compare(&files[at - 1], &files[at]) >= 0)
			return kvi_malformed("%s is out of place among its files", files[at].name);
	return 0;
}

static int find_files(const struct checkpoint *checkpoint, struct saved_key *key)
{
	for (size_t i = 0; i < key->shard_count; i++) {
		struct saved_shard *shard = &key->shards[i];
		const struct saved_file wanted = {.server = shard->server,
						  .kind = shard->scope.in_base ? FILE_BASE
									       : FILE_KEYS};
		const struct saved_file *file =
			bsearch(&wanted, checkpoint->files, blob_file(checkpoint), sizeof(wanted),
				kvi_server_files_compare);

		if (!file)
			return kvi_malformed("key \"%s\": server %u has no %s", key->spec.name,
					     shard->server, shard->scope.in_base ? "base" : "file");
		shard->file = (unsigned)(file - checkpoint->files);
	}
	return 0;
}

int kvi_manifest_check(struct checkpoint *checkpoint)
{
	int status = check_files(checkpoint);

	for (size_t i = 0; i < checkpoint->key_count && !status; i++) {
		struct saved_key *key = &checkpoint->keys[i];

		if (i && strcmp(key[-1].spec.name, key->spec.name) >= 0)
			return kvi_malformed("key \"%s\" is repeated or out of order",
					     key->spec.name);
		status = find_files(checkpoint, key);
		if (!status)
			status = kvi_saved_key_check_whole(key);
	}
	return status;
}

static int parse_manifest(const char *text, size_t bytes, struct checkpoint *checkpoint)
{
	/* The seal comes first, so that a damaged version isn't taken for a later one. */
	if (bytes < SEAL_BYTES ||
	    memcmp(text, seal_of(text + SEAL_BYTES, bytes - SEAL_BYTES).line, SEAL_BYTES) != 0)
		return kvi_malformed("it doesn't match the checksum on its first line");

	struct cursor cursor = {text + SEAL_BYTES - strlen(",\n"), text + bytes};
	struct lists lists = {.checkpoint = checkpoint};
	int status = expect_text(&cursor, ',', "format", FORMAT_NAME);

	if (!status)
		status = read_version(&cursor, &lists);
	if (!status)
		status = read_lists(&cursor, &lists);
	if (!status)
		status = kvi_manifest_check(checkpoint);
	if (!status)
		checkpoint->blob_bytes = checkpoint->files[blob_file(checkpoint)].bytes;
	return status;
}

int kvi_manifest_read(struct checkpoint *checkpoint)
{
	struct input input;
	char *text = NULL;
	int status = kvi_input_open(&input, checkpoint->path, MANIFEST_NAME);

	if (!status)
		status = kvi_input_load(&input, 0, input.bytes, &text);
	if (!status)
		status = kvi_blame(parse_manifest(text, input.bytes, checkpoint), input.path.text);
	free(text);
	kvi_input_close(&input);
	return status;
}

static int read_report(const struct draft *draft, struct kvl_part report, struct lists *lists)
{
	const char *text = report.bytes ? report.data : "";
	struct cursor cursor = {text, text + strnlen(text, report.bytes)};
	int status = expect_text(&cursor, '{', "draft", draft->nonce);

	return status ? status : read_lists(&cursor, lists);
}

static bool are_one_servers(const struct checkpoint *checkpoint, size_t first)
{
	const struct saved_file *files = checkpoint->files;

	for (size_t i = first + 1; i < checkpoint->file_count; i++)
		if (files[i].kind <= files[i - 1].kind || files[i].kind == FILE_BLOB ||
		    files[i].server != files[first].server)
			return false;
	return first < checkpoint->file_count && files[first].kind == FILE_KEYS;
}

int kvi_reports_read(const struct draft *draft, const struct kvl_part *reports, size_t count,
		     struct checkpoint *checkpoint)
{
	struct lists lists = {.checkpoint = checkpoint};
	int status = 0;

	checkpoint->version = FORMAT_VERSION;
	for (size_t i = 0; i < count && !status; i++) {
		size_t own = checkpoint->file_count;

		status = read_report(draft, reports[i], &lists);
		if (!status && !are_one_servers(checkpoint, own))
			status = kvi_malformed("a report must have one server's files, in order");
	}
	return status;
}
