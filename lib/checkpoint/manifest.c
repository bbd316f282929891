#include "checkpoint/manifest.h"

#include "base/array.h"

#define FORMAT_NAME "kvlane-checkpoint"
enum { FORMAT_VERSION = 2 };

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

struct saved_file kvi_server_file(unsigned server)
{
	struct saved_file file = {0};

	snprintf(file.name, sizeof(file.name), "server-%u.safetensors", server);
	return file;
}

bool kvi_server_file_parse(const char *name, unsigned *server)
{
	*server = (unsigned)strtoul(name + strcspn(name, "0123456789"), NULL, 10);
	return !strcmp(name, kvi_server_file(*server).name);
}

/* ---- Writing --------------------------------------------------------------------------------- */

static void add_item(struct document *document, size_t index, json_t *item)
{
	kvi_document_print(document, "%s\n", index ? "," : "");
	kvi_document_add(document, item);
}

/* Leaves the list of keys open. */
static void begin_lists(struct document *document, const struct saved_file *files, size_t count)
{
	kvi_document_print(document, ",\n\"files\":[");
	for (size_t i = 0; i < count; i++)
		add_item(document, i,
			 json_pack("{s:s, s:I, s:s}", "name", files[i].name, "bytes",
				   (json_int_t)files[i].bytes, "blake2b", files[i].checksum.hex));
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
		     const struct saved_file *file)
{
	kvi_document_open(report);
	kvi_document_print(report, "{\"draft\":\"%s\"", draft->nonce);
	begin_lists(report, file, 1);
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
	unsigned version;
};

static int append_file(void *context, json_t *record)
{
	struct lists *lists = context;
	struct checkpoint *checkpoint = lists->checkpoint;
	const char *name, *hex;
	json_int_t bytes;
	unsigned server;
	int status = kvi_json_unpack(record, "{s:s, s:I, s:s}", "name", &name, "bytes", &bytes,
				     "blake2b", &hex);

	if (status)
		return status;
	if (strcmp(name, BLOB_NAME) != 0 && !kvi_server_file_parse(name, &server))
		return kvi_malformed("\"%.64s\" is not a file of a checkpoint", name);
	if (bytes < 0 || strspn(hex, "0123456789abcdef") != CHECKSUM_DIGITS || hex[CHECKSUM_DIGITS])
		return kvi_malformed("it has a bad size or checksum for %s", name);
	if (!array_reserve(checkpoint->files, lists->file_capacity, checkpoint->file_count + 1))
		return kvi_fail_memory("its files");

	struct saved_file *file = &checkpoint->files[checkpoint->file_count++];

	kvi_text_copy(file->name, sizeof(file->name), name);
	kvi_text_copy(file->checksum.hex, sizeof(file->checksum.hex), hex);
	file->bytes = (uint64_t)bytes;
	return 0;
}

static int append_key(void *context, json_t *record)
{
	struct lists *lists = context;
	struct checkpoint *checkpoint = lists->checkpoint;

	if (!array_reserve(checkpoint->keys, lists->key_capacity, checkpoint->key_count + 1))
		return kvi_fail_memory("its keys");
	return kvi_saved_key_from_json(record, lists->version,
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
	lists->version = (unsigned)version;
	return version < 1 ? kvi_malformed("its version is not a positive integer") : 0;
}

int kvi_manifest_check(const struct checkpoint *checkpoint)
{
	size_t servers = checkpoint_servers(checkpoint);
	int status = 0;

	if (checkpoint->file_count < 2 || strcmp(checkpoint->files[servers].name, BLOB_NAME) != 0)
		return kvi_malformed("its files must be the servers' and then " BLOB_NAME);
	for (unsigned i = 0; i < servers; i++)
		if (strcmp(checkpoint->files[i].name, kvi_server_file(i).name) != 0)
			return kvi_malformed("it has %s in place of %s", checkpoint->files[i].name,
					     kvi_server_file(i).name);
	for (size_t i = 0; i < checkpoint->key_count && !status; i++) {
		const struct saved_key *key = &checkpoint->keys[i];

		if (i && strcmp(key[-1].spec.name, key->spec.name) >= 0)
			return kvi_malformed("key \"%s\" is repeated or out of order",
					     key->spec.name);
		status = kvi_saved_key_check_whole(key, servers);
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
		checkpoint->blob_bytes = checkpoint->files[checkpoint_servers(checkpoint)].bytes;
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

int kvi_reports_read(const struct draft *draft, const struct kvl_part *reports, size_t count,
		     struct checkpoint *checkpoint)
{
	struct lists lists = {.checkpoint = checkpoint, .version = FORMAT_VERSION};
	int status = 0;

	for (size_t i = 0; i < count && !status; i++) {
		status = read_report(draft, reports[i], &lists);
		if (!status && checkpoint->file_count != i + 1)
			status = kvi_malformed("a report must have one file");
	}
	return status;
}
