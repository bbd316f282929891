#include "checkpoint/safetensors.h"

enum { LENGTH_BYTES = sizeof(uint64_t), DATA_ALIGNMENT = 64 };

struct array_type kvi_plane_type(const struct spec *spec, enum plane plane, uint64_t units)
{
	static const char *const names[DTYPE_COUNT] = {"F32", "F64", "F16", "BF16",
						       "I32", "I64", "I8",  "U8"};
	uint32_t dtype = plane == PLANE_VALUE || spec->dtype == KVL_F64 ? spec->dtype : KVL_F32;

	if (plane >= PLANE_IDS)
		return (struct array_type){plane == PLANE_COUNTS ? "U32" : "U64",
					   plane_unit_bytes(spec, plane), units, 0, NULL};
	return (struct array_type){
		names[dtype - KVL_F32], dtype_size(dtype), units,
		spec->flags & KVL_KEY_TABLE && plane != PLANE_ROW_STATE ? spec->count : 0, NULL};
}

struct array_type kvi_whole_plane_type(const struct spec *spec, enum plane plane, uint64_t units)
{
	struct array_type type = kvi_plane_type(spec, plane, units);

	if (plane < PLANE_IDS && plane != PLANE_ROW_STATE && spec->shape[0])
		type.shape = spec->shape;
	return type;
}

struct array_name kvi_shard_array_name(const struct spec *spec, enum plane plane, uint64_t first)
{
	struct array_name name;

	snprintf(name.text, sizeof(name.text), "%s:%s:%" PRIu64, spec->name, kvi_plane_name(plane),
		 first);
	return name;
}

void kvi_header_open(struct header *header, json_t *metadata)
{
	header->data_bytes = 0;
	kvi_document_open(&header->json);
	kvi_document_print(&header->json, "{\"" METADATA_NAME "\":");
	kvi_document_add(&header->json, metadata);
}

static void print_shape(struct document *json, struct array_type type)
{
	if (type.shape && !type.width)
		kvi_document_print(json, "%s", type.shape);
	else if (type.shape)
		kvi_document_print(json, "[%" PRIu64 "%s%s", type.rows,
				   strcmp(type.shape, "[]") != 0 ? "," : "",
				   type.shape + strlen("["));
	else if (type.width)
		kvi_document_print(json, "[%" PRIu64 ",%" PRIu64 "]", type.rows, type.width);
	else
		kvi_document_print(json, "[%" PRIu64 "]", type.rows);
}

uint64_t kvi_header_add(struct header *header, const char *name, struct array_type type)
{
	struct document *json = &header->json;
	uint64_t offset = header->data_bytes;

	header->data_bytes += array_bytes(type);
	kvi_document_print(json, ",");
	kvi_document_add(json, json_string(name));
	kvi_document_print(json, ":{\"dtype\":\"%s\",\"shape\":", type.dtype);
	print_shape(json, type);
	kvi_document_print(json, ",\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", offset,
			   header->data_bytes);
	return offset;
}

uint64_t kvi_header_write(struct header *header, struct output *output)
{
	struct document *json = &header->json;
	char spaces[DATA_ALIGNMENT];

	kvi_document_print(json, "}");

	int status = kvi_document_close(json, output->path.text);

	if (status) {
		kvi_failure_set(&output->failure, status, "%s", kvl_error());
		return 0;
	}

	uint64_t length = round_up(LENGTH_BYTES + json->bytes, DATA_ALIGNMENT) - LENGTH_BYTES;

	memset(spaces, ' ', sizeof(spaces));
	kvi_output_write(output, &length, LENGTH_BYTES);
	kvi_output_write(output, json->text, json->bytes);
	kvi_output_write(output, spaces, length - json->bytes);
	free(json->text);
	return LENGTH_BYTES + length;
}

struct header_walk {
	struct checkpoint *checkpoint;
	unsigned file;
	uint64_t data_start, data_end; /* in the file */
	uint64_t data_bytes;           /* of the arrays so far */
	uint64_t listed_bytes;         /* of those of them that are in the manifest */
};

static int compare_first_to_shard(const void *first, const void *shard)
{
	uint64_t a = *(const uint64_t *)first, b = ((const struct saved_shard *)shard)->first;

	return (a > b) - (a < b);
}

/* Cuts off what follows the last colon, and gives it. A key's own name may have colons too. */
static const char *cut_suffix(char *name)
{
	char *colon = strrchr(name, ':');

	if (!colon)
		return "";
	*colon = '\0';
	return colon + 1;
}

/* Gives where the manifest's shard keeps the array's offset, or NULL if it has no such array. */
static uint64_t *find_array(const struct header_walk *walk, const char *name,
			    struct array_type *type)
{
	struct array_name parts;
	uint64_t first;

	kvi_text_copy(parts.text, sizeof(parts.text), name);
	if (strlen(name) >= sizeof(parts.text) ||
	    !kvi_decimal_parse(cut_suffix(parts.text), &first))
		return NULL;

	enum plane plane = kvi_plane_named(cut_suffix(parts.text));
	struct saved_key *key = kvi_saved_key_find(walk->checkpoint, parts.text);

	if (!key || plane == PLANE_COUNT)
		return NULL;

	struct saved_shard *shard = bsearch(&first, key->shards, key->shard_count,
					    sizeof(*key->shards), compare_first_to_shard);

	if (!shard || shard->file != walk->file || !has_plane(shard->planes, plane))
		return NULL;
	*type = kvi_plane_type(&key->spec, plane, shard->units);
	return &shard->offsets[plane];
}

static bool has_shape(const json_t *shape, struct array_type type)
{
	const json_t *rows = json_array_get(shape, 0);

	return json_array_size(shape) == (type.width ? 2 : 1) && json_is_integer(rows) &&
	       (uint64_t)json_integer_value(rows) == type.rows &&
	       (uint64_t)json_integer_value(json_array_get(shape, 1)) == type.width;
}

static int place_array(struct header_walk *walk, const char *name, json_t *record)
{
	struct array_type type = {0};
	uint64_t *offset = find_array(walk, name, &type);
	json_int_t start, end;
	const char *dtype;
	json_t *shape;

	/* A base has all that its server had then, some of which has been saved anew. */
	if (offset ? *offset != 0 : walk->checkpoint->files[walk->file].kind != FILE_BASE)
		return kvi_malformed("the array \"%.300s\" is repeated or not in the manifest",
				     name);

	int status = kvi_json_unpack(record, "{s:s, s:o, s:[II]}", "dtype", &dtype, "shape", &shape,
				     "data_offsets", &start, &end);

	if (status)
		return status;
	if (offset && (strcmp(dtype, type.dtype) != 0 || !has_shape(shape, type)))
		return kvi_malformed("the array \"%s\" has another type or shape in the manifest",
				     name);

	uint64_t bytes = (uint64_t)end - (uint64_t)start;

	if ((uint64_t)start != walk->data_bytes || (offset && bytes != array_bytes(type)) ||
	    !range_fits(walk->data_start + walk->data_bytes, bytes, walk->data_end))
		return kvi_malformed("the array \"%.300s\" has the wrong offsets", name);
	if (offset) {
		*offset = walk->data_start + walk->data_bytes;
		walk->listed_bytes += bytes;
	}
	walk->data_bytes += bytes;
	return 0;
}

static int read_array(struct cursor *cursor, struct header_walk *walk)
{
	json_t *name, *record = NULL;
	int status = kvi_cursor_value(cursor, &name);

	if (!status && !json_is_string(name))
		status = kvi_malformed("an array has no name");
	if (!status)
		status = kvi_cursor_expect(cursor, ':');
	if (!status)
		status = kvi_cursor_value(cursor, &record);
	if (!status)
		status = place_array(walk, json_string_value(name), record);
	json_decref(name);
	json_decref(record);
	return status;
}

static int parse_header(struct cursor cursor, struct header_walk *walk, uint64_t listed_bytes)
{
	json_t *metadata;
	int status = kvi_cursor_member(&cursor, '{', METADATA_NAME, &metadata);

	json_decref(metadata);
	while (!status && kvi_cursor_accept(&cursor, ','))
		status = read_array(&cursor, walk);
	if (!status)
		status = kvi_cursor_finish(&cursor);
	/* None came twice, so this shows that all came but empty ones, which are never read. */
	if (!status && walk->listed_bytes != listed_bytes)
		status = kvi_malformed("it lacks an array that the manifest lists");
	return status;
}

int kvi_header_read(const struct input *input, struct checkpoint *checkpoint, unsigned file,
		    uint64_t listed_bytes)
{
	const struct saved_file *saved = &checkpoint->files[file];
	uint64_t length, data_bytes = saved->kind == FILE_BASE ? saved->data_bytes : listed_bytes;
	int status = kvi_input_read(input, 0, LENGTH_BYTES, &length);

	if (status)
		return status;
	if (!range_fits(LENGTH_BYTES, data_bytes, input->bytes) ||
	    length != input->bytes - LENGTH_BYTES - data_bytes)
		return kvi_blame(kvi_malformed("its header's length doesn't fit the manifest"),
				 input->path.text);

	struct header_walk walk = {checkpoint, file, LENGTH_BYTES + length, input->bytes, 0, 0};
	char *text;

	status = kvi_input_load(input, LENGTH_BYTES, length, &text);
	if (!status)
		status = kvi_blame(
			parse_header((struct cursor){text, text + length}, &walk, listed_bytes),
			input->path.text);
	free(text);
	return status;
}
