/*
 * An input is a byte of flags, and then texts with a zero after each: a manifest less its first
 * line, and the header of each server's file. Checksums and lengths are made to fit, so that the
 * parsers behind them are reached. The files are written into the working folder. Their arrays are
 * small numbers, so that ids meet and steps fit. A file of objects is its text, with each digit
 * turned into that byte and each capital into 8 bytes: A is 0, B is 1, and so on.
 */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/entries.h"
#include "checkpoint/manifest.h"
#include "checkpoint/objects.h"
#include "fuzz.h"

#define FOLDER "saved"
#define GENERATION FOLDER "/checkpoint-000002"
#define COPY "copy"

enum { MOST_FILES = 4, MOST_FILE_BYTES = 16 * KiB };
enum { RAW_MANIFEST = 1, RAW_FILES = 2, REPORTS = 4 }; /* '@' has none, and 'D' the last */

/* The linker puts this in place of fsync, which would take nearly all of the time. */
int __wrap_fsync(int fd);

int __wrap_fsync(int fd)
{
	(void)fd;
	return 0;
}

static void write_file(const char *folder, const char *name, struct bytes head, struct bytes rest)
{
	int fd = open(kvi_path_join(folder, name).text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

	require(write(fd, head.data, head.size) == (ssize_t)head.size);
	require(write(fd, rest.data, rest.size) == (ssize_t)rest.size);
	require(!ftruncate(fd, (off_t)(head.size + rest.size)) && !close(fd));
}

static const struct bytes nothing = {"", 0};

static void write_manifest(struct bytes body, bool raw)
{
	char seal[CHECKSUM_DIGITS + 32];
	int length = snprintf(seal, sizeof(seal), MANIFEST_OPENING "%s\",\n",
			      kvi_checksum_of(body.data, body.size).hex);

	write_file(GENERATION, MANIFEST_NAME, (struct bytes){seal, raw ? 0 : (size_t)length}, body);
}

static struct checkpoint *empty_checkpoint(const char *path)
{
	struct checkpoint *checkpoint = allocate(sizeof(*checkpoint));

	kvi_text_copy(checkpoint->path, sizeof(checkpoint->path), path);
	return checkpoint;
}

static uint64_t plane_bytes(const struct saved_key *key, const struct saved_shard *shard,
			    enum plane plane)
{
	return has_plane(shard->planes, plane) ? shard->units * plane_unit_bytes(&key->spec, plane)
					       : 0;
}

static uint64_t data_bytes(const struct checkpoint *checkpoint, unsigned file)
{
	uint64_t total = 0;

	for (size_t k = 0; k < checkpoint->key_count; k++) {
		const struct saved_key *key = &checkpoint->keys[k];

		for (size_t i = 0; i < key->shard_count * PLANE_COUNT; i++)
			if (key->shards[i / PLANE_COUNT].file == file)
				total += plane_bytes(key, &key->shards[i / PLANE_COUNT],
						     i % PLANE_COUNT);
	}
	return total;
}

static void expand_records(struct bytes text, char *content, size_t size)
{
	const char *from = text.data;

	memset(content, 0, size);
	for (size_t i = 0, at = 0; i < text.size && at < size; i++) {
		bool is_word = from[i] >= 'A' && from[i] <= 'Z';
		bool is_digit = from[i] >= '0' && from[i] <= '9';

		content[at] = (char)(from[i] - (is_word ? 'A' : is_digit ? '0' : 0));
		at += is_word ? sizeof(uint64_t) : 1;
	}
}

/* At the size that the manifest gives it, with spaces after the text. Returns its checksum. */
static struct checksum write_listed_file(const struct checkpoint *manifest, unsigned index,
					 struct bytes text, bool raw)
{
	static char content[MOST_FILE_BYTES];
	const struct saved_file *file = &manifest->files[index];
	uint64_t length =
		file->bytes - sizeof(length) -
		(file->kind == FILE_BASE ? file->data_bytes : data_bytes(manifest, index));
	size_t size = min_u64(file->bytes, sizeof(content)), start = raw ? 0 : sizeof(length);

	memset(content, ' ', size);
	for (size_t at = 0; length < size && start + length + at < size; at++)
		content[start + length + at] = (char)(at % 8 ? 0 : 1 + (at / 8 + index) % 3);
	memcpy(content, &length, start);
	memcpy(content + start, text.data, min_u64(text.size, sizeof(content) - start));
	if (file->kind == FILE_OBJECTS && !raw)
		expand_records(text, content, size);
	write_file(GENERATION, file->name, (struct bytes){content, size}, nothing);
	return kvi_checksum_of(content, size);
}

static void check_same_key(const struct saved_key *a, const struct saved_key *b)
{
	json_t *first = kvi_saved_key_to_json(a), *second = kvi_saved_key_to_json(b);

	require(json_equal(first, second));
	require(a->step == b->step && a->spec.seed == b->spec.seed &&
		a->spec.count == b->spec.count && !strcmp(a->spec.shape, b->spec.shape));
	json_decref(first);
	json_decref(second);
}

static void check_round_trip(struct checkpoint *manifest)
{
	struct checkpoint *again = empty_checkpoint(COPY);
	int folder = kvi_folder_open(COPY);

	unlink(COPY "/" MANIFEST_NAME);
	write_file(COPY, MANIFEST_NAME, nothing, nothing);
	require(!fails(kvi_manifest_write(manifest, folder, MANIFEST_NAME)));
	require(!fails(kvi_manifest_read(again)));
	require(again->file_count == manifest->file_count &&
		again->key_count == manifest->key_count);
	for (size_t i = 0; i < again->key_count; i++)
		check_same_key(&manifest->keys[i], &again->keys[i]);
	kvi_checkpoint_close(again);
	close(folder);
}

/* Every array can be read whole, and no byte of a file belongs to two. */
static void check_arrays(struct reader *reader, const struct saved_key *key,
			 char taken[MOST_FILES][MOST_FILE_BYTES])
{
	const struct checkpoint *checkpoint = reader->checkpoint;
	uint64_t covered = 0;

	for (size_t i = 0; i < key->shard_count * PLANE_COUNT; i++) {
		const struct saved_shard *shard = &key->shards[i / PLANE_COUNT];
		enum plane plane = i % PLANE_COUNT;
		uint64_t bytes = plane_bytes(key, shard, plane), offset = shard->offsets[plane];

		if (!bytes)
			continue;
		require(offset && range_fits(offset, bytes, checkpoint->files[shard->file].bytes));
		require(!memchr(taken[shard->file] + offset, 1, bytes));
		memset(taken[shard->file] + offset, 1, bytes);

		void *array = allocate(bytes);

		require(!fails(kvi_reader_read(reader, key, shard, plane, 0, shard->units, array)));
		free(array);
		covered += plane == PLANE_VALUE ? shard->units : 0;
	}
	require(spec_is_table(&key->spec) || covered == key->spec.count);
}

static void *same_place(void *context, uint64_t tag)
{
	(void)tag;
	return context;
}

struct visit {
	struct reader *reader;
	const struct saved_key *key;
};

static int check_entries(void *context, const struct entries *entries)
{
	const struct visit *visit = context;
	uint64_t id;

	for (size_t i = 0; i < entries->count; i++) {
		require(entries->picks[i].place < entries->shard->units);
		require(!i || entries->picks[i].place > entries->picks[i - 1].place);
		require(entries->steps[i] && entries->steps[i] <= visit->key->history.step + 1);
	}
	require(!fails(kvi_reader_gather(visit->reader, visit->key, PLANE_IDS,
					 &(struct picks){entries->shard, entries->picks,
							 entries->count, 0, same_place, &id})));
	require(id == entries->ids[entries->count - 1]);
	return 0;
}

static void walk_table(struct reader *reader, const struct saved_key *key)
{
	for (enum holding holds = 0; holds < HOLDING_COUNT; holds++) {
		const struct walk walk = {holds, true, NULL, check_entries,
					  &(struct visit){reader, key}};
		int status = kvi_entries_walk(reader, key, &walk);

		require(!status || (status == -EBADMSG && strstr(kvl_error(), GENERATION)));
	}
}

struct object_visit {
	struct reader *reader;
	char (*taken)[MOST_FILE_BYTES];
};

/* Likewise, and a range is a part of the whole. */
static int check_object(void *context, const struct saved_object *object)
{
	const struct object_visit *visit = context;
	uint64_t covered = 0;

	require(kvi_text_is_name(object->name, KVL_OBJECT_NAME_MAX + 1) && object->version);
	for (size_t i = 0; i < object->extent_count; i++) {
		const struct object_extent *extent = &object->extents[i];
		const struct saved_file *file = &visit->reader->checkpoint->files[extent->file];

		require(extent->offset == covered && file->kind == FILE_OBJECTS);
		require(range_fits(extent->position, extent->bytes, file->bytes));
		require(!memchr(visit->taken[extent->file] + extent->position, 1, extent->bytes));
		memset(visit->taken[extent->file] + extent->position, 1, extent->bytes);
		covered += extent->bytes;
	}
	require(covered == object->bytes);

	const struct span middle = {covered / 3, covered / 2};
	char *whole = allocate(covered), *part = allocate(middle.bytes);

	require(!fails(
		kvi_saved_object_read(visit->reader, object, (struct span){0, covered}, whole)));
	require(!fails(kvi_saved_object_read(visit->reader, object, middle, part)));
	require(!memcmp(whole + middle.offset, part, middle.bytes));
	free(whole);
	free(part);
	return 0;
}

static void check_opened(struct checkpoint *checkpoint, const struct checksum *checksums)
{
	static char taken[MOST_FILES][MOST_FILE_BYTES];
	char *blob = allocate(checkpoint->blob_bytes);
	struct reader reader;

	kvi_reader_open(&reader, checkpoint);
	memset(taken, 0, sizeof(taken));
	for (size_t i = 0; i < checkpoint->key_count; i++) {
		const struct saved_key *key = &checkpoint->keys[i];

		require(kvi_text_is_name(key->spec.name, sizeof(key->spec.name)));
		require(kvi_shape_holds(key->spec.shape, key->spec.count));
		require(kvi_saved_key_find(checkpoint, key->spec.name) == key);
		check_arrays(&reader, key, taken);
		if (spec_is_table(&key->spec))
			walk_table(&reader, key);
	}

	int status = kvi_saved_objects_walk(&reader, check_object,
					    &(struct object_visit){&reader, taken});

	require(!status || (status == -EBADMSG && strstr(kvl_error(), GENERATION)));
	kvi_reader_close(&reader);
	require(!fails(kvi_checkpoint_read_blob(checkpoint, blob)));
	free(blob);
	for (size_t i = 1; i < checkpoint->file_count; i++)
		checkpoint->files[i].checksum = checksums[i];
	require(fails(kvi_checkpoint_verify(checkpoint, 0, 1, NULL)) ==
		(strcmp(checkpoint->files[0].checksum.hex, checksums[0].hex) != 0));
	checkpoint->files[0].checksum = checksums[0];
	require(!fails(kvi_checkpoint_verify(checkpoint, 0, 1, NULL)));
}

static void fuzz_reports(struct bytes input)
{
	const struct draft draft = {.nonce = "n"};
	struct checkpoint *checkpoint = empty_checkpoint("");
	struct kvl_part reports[MOST_FILES];
	size_t count = 0;

	while (count < MOST_FILES && input.size) {
		struct bytes text = take_until(&input, '\0');

		reports[count++] = (struct kvl_part){text.data, text.size};
	}
	if (!fails(kvi_reports_read(&draft, reports, count, checkpoint)))
		require(checkpoint->file_count >= count && checkpoint->file_count <= 3 * count);
	kvi_checkpoint_close(checkpoint);
}

/* Damage is called that, and the message says where. */
static bool is_refused(int status)
{
	if (!status)
		return false;
	require((status == -EBADMSG || status == -ENOTSUP) && strstr(kvl_error(), GENERATION));
	return true;
}

void fuzz_one(struct bytes input)
{
	uint8_t flags = take_byte(&input);

	if (flags & REPORTS) {
		fuzz_reports(input);
		return;
	}

	struct checkpoint *manifest = empty_checkpoint(GENERATION), *opened = NULL;
	struct checksum checksums[MOST_FILES];

	if (mkdir(FOLDER, 0700) == 0)
		require(!mkdir(GENERATION, 0700) && !mkdir(COPY, 0700));
	write_manifest(take_until(&input, '\0'), flags & RAW_MANIFEST);
	if (!is_refused(kvi_manifest_read(manifest)) && manifest->file_count <= MOST_FILES) {
		/* Only the present version can be written. */
		if (manifest->version == 3)
			check_round_trip(manifest);
		for (unsigned i = 0; i < manifest->file_count; i++)
			checksums[i] = write_listed_file(manifest, i, take_until(&input, '\0'),
							 flags & RAW_FILES);
		if (!is_refused(kvi_checkpoint_open(FOLDER, &opened)))
			check_opened(opened, checksums);
	}
	kvi_checkpoint_close(opened);
	kvi_checkpoint_close(manifest);
}

/* Seeds are written with ' for ", and | for a zero. */
#define ZEROS "00000000000000000000000000000000"
#define FILE_OF(name, bytes)                                                                       \
	"{'name':'" name "','bytes':" #bytes ",'blake2b':'" ZEROS ZEROS ZEROS ZEROS "'}"
#define SERVER(rank) FILE_OF("server-" #rank ".safetensors", 600)
#define TWO_SERVERS SERVER(0) "," SERVER(1)
#define SHAPE(sizes) "'shape':" sizes ","
#define OPENING(version, servers)                                                                  \
	"@'format':'kvlane-checkpoint','version':" #version ",'files':[" servers                   \
	"," FILE_OF("blob.bin", 4) "],"
#define TENSOR(shape)                                                                              \
	"{'name':'a:b','dtype':'f32','count':4," shape                                             \
	"'table':false,'seed':'0','init_range':0.0,"                                               \
	"'updater':{'kind':'custom','name':'c','pytorch':false,'settings':{'rescale':1.0}},"       \
	"'step':3,'written':true,'shards':[{'server':0,'first':'0','units':3,'planes':['value']}," \
	"{'server':1,'first':'3','units':1,'planes':['value']}]}"
#define TABLE(shape)                                                                               \
	"{'name':'t','dtype':'f16','count':2," shape "'table':true,'seed':'7','init_range':0.5,"   \
	"'updater':{'kind':'sgd','pytorch':true,'settings':{'learning_rate':0.1,'rescale':1}},"    \
	"'step':0,'written':false,'shards':[{'server':0,'first':'0','units':1,"                    \
	"'planes':['value','master','ids']}]}"
#define HEADER(arrays) "|{'__metadata__':{}" arrays "}"
#define ARRAY(name, dtype, shape, offsets)                                                         \
	",'" name "':{'dtype':'" dtype "','shape':[" shape "],'data_offsets':[" offsets "]}"
#define TENSOR_HEADERS                                                                             \
	HEADER(ARRAY("a:b:value:0", "F32", "3", "0,12"))                                           \
	HEADER(ARRAY("a:b:value:3", "F32", "1", "0,4"))
#define TABLE_ARRAYS                                                                               \
	ARRAY("t:ids:0", "U64", "1", "0,8")                                                        \
	ARRAY("t:master:0", "F32", "1,2", "8,16") ARRAY("t:value:0", "F16", "1,2", "16,20")

#define BASE                                                                                       \
	"{'name':'base-0.safetensors','bytes':600,'blake2b':'" ZEROS ZEROS ZEROS ZEROS             \
	"','data_bytes':44}"
#define SHARD(first, units, planes, holds, base)                                                   \
	"{'server':0,'first':'" #first "','units':" #units ",'planes':['ids','steps'" planes       \
	"],'holds':'" holds "','hashes':[0,4294967296],'base':" #base "}"
#define SHARDS_OF_CHANGES                                                                          \
	SHARD(0, 2, ",'value'", "rows", true)                                                      \
	"," SHARD(5, 1, ",'counts'", "candidates", false) "," SHARD(6, 1, "", "deletions", false)
#define CHANGES                                                                                    \
	"{'name':'t','dtype':'f32','count':1,'shape':null,'table':true,'seed':'0','init_range':0," \
	"'updater':{'kind':'add','pytorch':false,'settings':{}},'step':1,'written':true,"          \
	"'shards':[" SHARDS_OF_CHANGES "],'history':{'step':3,'horizon':0,'expire_after':2}}"
#define INDEX(first, units, ids, steps)                                                            \
	ARRAY("t:ids:" #first, "U64", #units, ids) ARRAY("t:steps:" #first, "U64", #units, steps)
#define CHANGES_HEADERS                                                                            \
	HEADER(INDEX(5, 1, "0,8", "8,16") INDEX(6, 1, "16,24", "24,32")                            \
		       ARRAY("t:counts:5", "U32", "1", "32,36"))                                   \
	HEADER(INDEX(0, 2, "0,16", "16,32") ARRAY("t:value:0", "F32", "2,1", "32,40")              \
		       ARRAY("w:value:0", "F32", "1", "40,44"))

#define OBJECT_FILES SERVER(0) "," FILE_OF("objects-0.bin", 176)
/* "x" is whole, and "y" has three pieces, out of order. */
#define RECORDS "|AABFC0fgBDAAD1xabcBHBAC1yabAABCD0cde"

void fuzz_write_seeds(void)
{
	char seeds[][3 * KiB] = {
		OPENING(3, SERVER(0) "," BASE) "'keys':[" CHANGES "]}" CHANGES_HEADERS,
		OPENING(3, OBJECT_FILES) "'keys':[]}" HEADER("") RECORDS,
		OPENING(3, TWO_SERVERS) "'keys':[" TENSOR(SHAPE("[4]")) "]}" TENSOR_HEADERS,
		OPENING(1, TWO_SERVERS) "'keys':[" TENSOR("") "]}" TENSOR_HEADERS,
		OPENING(2, TWO_SERVERS) "'keys':[" TENSOR(SHAPE("[2,1,2]")) "]}" TENSOR_HEADERS,
		OPENING(2, SERVER(0)) "'keys':[" TABLE(SHAPE("null")) "]}" HEADER(TABLE_ARRAYS),
		OPENING(1, TWO_SERVERS) "'keys':[" TENSOR("") "," TABLE("") "]}",
		"D{'draft':'n','files':[" SERVER(0) "," BASE "],'keys':[" CHANGES "]}",
	};

	for (size_t i = 0; i < ARRAY_SIZE(seeds); i++) {
		size_t size = strlen(seeds[i]);

		for (char *at = seeds[i]; (at = strpbrk(at, "'|")); at++)
			*at = *at == '|' ? '\0' : '"';
		add_seed(seeds[i], size);
	}
}
