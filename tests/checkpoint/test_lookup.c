/* Looking rows up in exported files, which are made by hand here so that they can be damaged. */
#include <fcntl.h>
#include <fenv.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/digest.h"
#include "scratch.h"

#define NOTES "\"kvlane-export\":\"1\",\"t:step\":\"5\",\"t:seed\":\"0\",\"t:init_range\":\"0.0\""

/* An i64 table "t" of width 1. Its ids are multiples of `stride`, and a row is `offset` + its id.
 */
struct sample {
	uint64_t rows, stride, offset;
	uint64_t since, step;  /* both 0 in a full export */
	uint64_t deleted;      /* one id, in an export of changes */
	uint64_t digest;       /* likewise */
	const char *old, *new; /* an edit of the header */
};
#define SAMPLE(...) (&(const struct sample){__VA_ARGS__})

static FILE *start_file(const char *path, const char *header)
{
	FILE *file = fopen(path, "we");

	assert_non_null(file);
	fwrite(&(uint64_t){strlen(header)}, sizeof(uint64_t), 1, file);
	fputs(header, file);
	return file;
}

static void write_sample(const char *path, const struct sample *sample)
{
	const uint64_t rows = sample->rows, end = 2 * rows * sizeof(uint64_t);
	char notes[128] = "", deleted[128] = "", plain[KiB], header[KiB];

	if (sample->step) {
		snprintf(notes, sizeof(notes),
			 ",\"t:since\":\"%" PRIu64 "\",\"t:table_step\":\"%" PRIu64
			 "\",\"t:digest\":\"%" PRIu64 "\"",
			 sample->since, sample->step, sample->digest);
		snprintf(
			deleted, sizeof(deleted),
			",\"t:deleted\":{\"dtype\":\"U64\",\"shape\":[1],\"data_offsets\":[%" PRIu64
			",%" PRIu64 "]}",
			end, end + sizeof(uint64_t));
	}
	snprintf(plain, sizeof(plain),
		 "{\"__metadata__\":{" NOTES "%s},"
		 "\"t:ids\":{\"dtype\":\"U64\",\"shape\":[%" PRIu64 "],\"data_offsets\":[0,%" PRIu64
		 "]},"
		 "\"t\":{\"dtype\":\"I64\",\"shape\":[%" PRIu64 ",1],\"data_offsets\":[%" PRIu64
		 ",%" PRIu64 "]}%s}",
		 notes, rows, end / 2, rows, end / 2, end, deleted);

	const char *old = sample->old ? sample->old : "", *at = strstr(plain, old);

	assert_non_null(at);
	snprintf(header, sizeof(header), "%.*s%s%s", (int)(at - plain), plain,
		 sample->old ? sample->new : "", at + strlen(old));

	FILE *file = start_file(path, header);

	for (uint64_t i = 0; i < 2 * rows; i++)
		fwrite(&(uint64_t){i % rows * sample->stride + i / rows * sample->offset},
		       sizeof(uint64_t), 1, file);
	if (sample->step)
		fwrite(&sample->deleted, sizeof(uint64_t), 1, file);
	assert_int_equal(fclose(file), 0);
}

static kvl_export *open_sample(const struct sample *sample)
{
	kvl_export *table;

	write_sample("full", sample);
	assert_ok(kvl_export_open("full", NULL, &table));
	return table;
}

/* Of a table whose ids are below `count`. A row of 0 is none. */
static uint64_t digest_of(const uint64_t *rows, size_t count)
{
	uint64_t digest = 0;

	for (uint64_t id = 0; id < count; id++)
		digest += rows[id] ? row_digest(id, &rows[id], sizeof(*rows)) : 0;
	return digest;
}

static uint64_t row_of(kvl_export *table, uint64_t id)
{
	uint64_t row;

	assert_ok(kvl_export_pull(table, &id, 1, &row, sizeof(row), NULL));
	return row;
}

static void every_row_is_found_and_no_other(void **state)
{
	enum { IDS = 3 * 33000 };
	static const uint64_t sizes[] = {0, 1, 127, 128, 129, 32769};
	static uint64_t ids[IDS], rows[IDS];
	static uint8_t stored[IDS];

	(void)state;
	for (size_t size = 0; size < ARRAY_SIZE(sizes); size++) {
		kvl_export *table =
			open_sample(SAMPLE(.rows = sizes[size], .stride = 3, .offset = 7));
		size_t count = 3 * sizes[size] + 9;

		for (size_t i = 0; i < count; i++)
			ids[i] = i % 50 ? i - 2 : (i * 7919) % count;
		assert_ok(kvl_export_pull(table, ids, count, rows, count * sizeof(*rows), stored));
		for (size_t i = 0; i < count; i++) {
			assert_int_equal(stored[i], ids[i] % 3 == 0 && ids[i] / 3 < sizes[size]);
			assert_int_equal(rows[i], stored[i] ? ids[i] + 7 : 0);
		}
		kvl_export_close(table);
	}
}

static void a_file_of_release_0_1_opens(void **state)
{
	struct kvl_export_info info = {.size = sizeof(info)};
	kvl_export *table;

	(void)state;
	assert_fails(kvl_export_open(FIXTURES "/v1.safetensors", NULL, &table), -EINVAL,
		     "\"empty table\", \"master table\", \"table\"");
	assert_fails(kvl_export_open(FIXTURES "/v1.safetensors", "sgd", &table), -ENOENT,
		     "no table \"sgd\"");
	assert_ok(kvl_export_open(FIXTURES "/v1.safetensors", "table", &table));
	assert_ok(kvl_export_describe(table, &info));
	assert_true(info.dtype == KVL_F32 && info.count == 3 && info.step == 3);
	assert_true(info.dimensions == 1 && info.shape[0] == 3);
	kvl_export_close(table);
}

static void initial_rows_are_a_live_tables_in_any_rounding_mode(void **state)
{
	static const char header[] =
		"{\"__metadata__\":{\"kvlane-export\":\"1\",\"t:step\":\"0\",\"t:seed\":\"0\","
		"\"t:init_range\":\"0.1\"},"
		"\"t:ids\":{\"dtype\":\"U64\",\"shape\":[0],\"data_offsets\":[0,0]},"
		"\"t\":{\"dtype\":\"F32\",\"shape\":[0,3],\"data_offsets\":[0,0]}}";
	const uint64_t ids[] = {77, UINT64_MAX - 9, UINT64_C(1) << 50};
	float live[3][3], rows[3][3];
	kvl_export *table;
	kvl_node *node;
	kvl_key *key;

	(void)state;
	assert_int_equal(fclose(start_file("empty", header)), 0);
	assert_ok(kvl_export_open("empty", NULL, &table));
	assert_ok(kvl_open(&node, NULL));
	assert_ok(kvl_declare(
		node, KVL_KEY(.name = "t", .flags = KVL_KEY_TABLE, .count = 3, .init_range = 0.1),
		&key));
	assert_ok(kvl_pull_rows(key, ids, 3, live, sizeof(live), NULL));
	assert_ok(kvl_close(node));
	fesetround(FE_UPWARD);
	assert_ok(kvl_export_pull(table, ids, 3, rows, sizeof(rows), NULL));
	assert_int_equal(fegetround(), FE_UPWARD);
	fesetround(FE_TONEAREST);
	assert_memory_equal(rows, live, sizeof(live));
	kvl_export_close(table);
}

static void changes_lie_over_a_full_export_unless_they_leave_a_gap(void **state)
{
	kvl_export *table = open_sample(SAMPLE(.rows = 10, .stride = 1, .offset = 100)), *alone;
	const uint64_t at_8[] = {200, 0, 102, 103, 104, 105, 206, 107, 108, 109, 0, 0, 212};
	const uint64_t at_9[] = {300, 301, 102, 103, 104, 105, 0, 107, 108, 109, 0, 0, 212};

	(void)state;
	write_sample("5-8", SAMPLE(.rows = 3, .stride = 6, .offset = 200, .since = 5, .step = 8,
				   .deleted = 1, .digest = digest_of(at_8, ARRAY_SIZE(at_8))));
	write_sample("7-9", SAMPLE(.rows = 2, .stride = 1, .offset = 300, .since = 7, .step = 9,
				   .deleted = 6, .digest = digest_of(at_9, ARRAY_SIZE(at_9))));
	write_sample("astray", SAMPLE(.rows = 3, .stride = 6, .offset = 200, .since = 5, .step = 8,
				      .deleted = 2, .digest = digest_of(at_8, ARRAY_SIZE(at_8))));
	write_sample("other", SAMPLE(.rows = 1, .stride = 1, .since = 5, .step = 8,
				     .old = "seed\":\"0", .new = "seed\":\"1"));
	assert_fails(kvl_export_open("5-8", "t", &alone), -EINVAL, "only the changes since step 5");
	assert_fails(kvl_export_apply(table, "7-9"), -ERANGE, "the table is at step 5");
	assert_fails(kvl_export_apply(table, "full"), -EINVAL, "not changes");
	assert_fails(kvl_export_apply(table, "other"), -EINVAL, "seed");
	assert_fails(kvl_export_apply(table, "astray"), -ESTALE, "export the table whole");
	assert_fails(kvl_export_apply(table, "missing"), -ENOENT, "missing");
	assert_int_equal(row_of(table, 1), 101);
	assert_ok(kvl_export_apply(table, "5-8"));
	assert_int_equal(row_of(table, 1), 0);
	assert_int_equal(row_of(table, 6), 206);
	assert_ok(kvl_export_apply(table, "7-9"));
	assert_fails(kvl_export_apply(table, "5-8"), -ERANGE, "the table is at step 9");
	assert_int_equal(row_of(table, 1), 301);
	assert_int_equal(row_of(table, 2), 102);
	assert_int_equal(row_of(table, 6), 0);
	assert_int_equal(row_of(table, 12), 212);
	kvl_export_close(table);
}

static void a_damaged_header_is_refused_with_its_fault(void **state)
{
	static const struct {
		const char *old, *new;
		int status;
		const char *complaint;
	} edits[] = {
		{"{", "[", -EBADMSG, "not a safetensors file"},
		{"]}}", "]}}x", -EBADMSG, "something follows its JSON"},
		{"kvlane-export", "other", -EINVAL, "kvlane export didn't write"},
		{"export\":\"1", "export\":\"2", -ENOTSUP, "upgrade"},
		{"t:seed", "t:weed", -ENOENT, "no table"},
		{"seed\":\"0", "seed\":\"-1", -EBADMSG, "seed"},
		{"\"0.0\"", "\"nan\"", -EBADMSG, "init_range"},
		{"\"0.0\"", "\"0.5\"", -EBADMSG, "init_range"},
		{"\"5\"", "5", -EBADMSG, "step"},
		{"\"5\"", "\"5\",\"t:since\":\"6\"", -EBADMSG, "step"},
		{"\"5\"", "\"5\",\"t:since\":\"4\"", -EBADMSG, "digest"},
		{"\"5\"", "\"5\",\"t:since\":\"4\",\"t:digest\":\"0\"", -EBADMSG,
		 "lacks the array \"t:deleted\""},
		{"U64", "F64", -EBADMSG, "no list of U64"},
		{"I64", "U64", -EBADMSG, "row for each id"},
		{"[4,1]", "[2,2]", -EBADMSG, "row for each id"},
		{"[4,1]", "[4,2]", -EBADMSG, "disagree"},
		{"[4,1]", "[4,2305843009213693953]", -EBADMSG, "disagree"},
		{"[32,64]", "[0,32]", -EBADMSG, "overlap"},
	};
	kvl_export *table;

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(edits); i++) {
		write_sample("bad", SAMPLE(.rows = 4, .stride = 1, .old = edits[i].old,
					   .new = edits[i].new));
		assert_fails(kvl_export_open("bad", NULL, &table), edits[i].status,
			     edits[i].complaint);
		assert_null(table);
	}
	write_sample("bad", SAMPLE(.rows = 4, .stride = 0));
	assert_fails(kvl_export_open("bad", NULL, &table), -EBADMSG, "repeated or out of order");
	write_sample("bad", SAMPLE(.rows = 4, .stride = 1));
	for (size_t size = file_size("bad"); size-- > 0;) {
		assert_int_equal(truncate("bad", (off_t)size), 0);
		assert_fails(kvl_export_open("bad", NULL, &table), -EBADMSG, "ends early");
	}
	assert_int_equal(mkfifo("pipe", 0600), 0);
	assert_fails(kvl_export_open("pipe", NULL, &table), -EINVAL, "regular file");
	assert_fails(kvl_export_open(".", NULL, &table), -EINVAL, "regular file");
}

static void a_file_may_be_replaced_but_not_written_to(void **state)
{
	kvl_export *table = open_sample(SAMPLE(.rows = 5000, .stride = 1, .offset = 100));
	uint64_t id = 4999, row;

	(void)state;
	write_sample("next", SAMPLE(.rows = 5000, .stride = 1, .offset = 200));
	assert_int_equal(link("full", "first"), 0);
	assert_int_equal(rename("next", "full"), 0);
	assert_int_equal(row_of(table, id), id + 100);
	assert_int_equal(truncate("first", 4096), 0);
	assert_fails(kvl_export_pull(table, &id, 1, &row, sizeof(row), NULL), -ESTALE, "changed");
	kvl_export_close(table);

	/* An old file, since two writes may fall within one tick of the clock. */
	assert_int_equal(utimensat(AT_FDCWD, "full", (struct timespec[2]){{1, 0}, {1, 0}}, 0), 0);
	assert_ok(kvl_export_open("full", "t", &table));
	flip_byte("full", file_size("full") - 1, 1);
	assert_fails(kvl_export_pull(table, &id, 1, &row, sizeof(row), NULL), -ESTALE, "changed");
	kvl_export_close(table);
}

static void bad_arguments_are_refused(void **state)
{
	kvl_export *table = open_sample(SAMPLE(.rows = 4, .stride = 1));
	uint64_t ids[2] = {0}, rows[2];

	(void)state;
	assert_ok(kvl_export_pull(table, NULL, 0, NULL, 0, NULL));
	assert_fails(kvl_export_pull(table, ids, 2, rows, 8, NULL), -EINVAL, "2 rows of 8");
	assert_fails(kvl_export_pull(table, ids, SIZE_MAX / 8 + 2, rows, 8, NULL), -EINVAL, "rows");
	assert_fails(kvl_export_pull(table, NULL, 2, rows, 16, NULL), -EINVAL, "ids");
	assert_fails(kvl_export_describe(table, &(struct kvl_export_info){0}), -EINVAL, "size");
	assert_fails(kvl_export_apply(table, NULL), -EINVAL, "path");
	kvl_export_close(table);
	assert_fails(kvl_export_open(NULL, NULL, &table), -EINVAL, "path");
	kvl_export_close(table);
}

enum { VERSIONS = 20, SHARED_ROWS = 1500 };

struct reader {
	pthread_t thread;
	kvl_export *table;
	bool failed;
};

/* Version N adds N to every id. */
static void *read_until_the_last_version(void *context)
{
	struct reader *reader = context;
	uint64_t ids[SHARED_ROWS], rows[SHARED_ROWS] = {0};

	for (size_t i = 0; i < SHARED_ROWS; i++)
		ids[i] = i;
	while (rows[0] != VERSIONS && !reader->failed) {
		reader->failed =
			kvl_export_pull(reader->table, ids, SHARED_ROWS, rows, sizeof(rows), NULL);
		for (size_t i = 0; i < SHARED_ROWS; i++)
			reader->failed |= rows[i] != rows[0] + i;
	}
	return NULL;
}

static void threads_see_all_of_a_files_changes_or_none(void **state)
{
	kvl_export *table = open_sample(SAMPLE(.rows = SHARED_ROWS, .stride = 1));
	struct reader readers[2] = {{.table = table}, {.table = table}};

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(readers); i++)
		assert_int_equal(pthread_create(&readers[i].thread, NULL,
						read_until_the_last_version, &readers[i]),
				 0);
	for (uint64_t version = 1; version <= VERSIONS; version++) {
		uint64_t rows[SHARED_ROWS];

		for (size_t id = 0; id < SHARED_ROWS; id++)
			rows[id] = id + version;
		write_sample("changes",
			     SAMPLE(.rows = SHARED_ROWS, .stride = 1, .offset = version,
				    .since = 4 + version, .step = 5 + version,
				    .deleted = UINT64_MAX, .digest = digest_of(rows, SHARED_ROWS)));
		assert_ok(kvl_export_apply(table, "changes"));
		assert_int_equal(unlink("changes"), 0);
	}
	for (size_t i = 0; i < ARRAY_SIZE(readers); i++) {
		assert_int_equal(pthread_join(readers[i].thread, NULL), 0);
		assert_false(readers[i].failed);
	}
	kvl_export_close(table);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		scratch_test(every_row_is_found_and_no_other),
		scratch_test(a_file_of_release_0_1_opens),
		scratch_test(initial_rows_are_a_live_tables_in_any_rounding_mode),
		scratch_test(changes_lie_over_a_full_export_unless_they_leave_a_gap),
		scratch_test(a_damaged_header_is_refused_with_its_fault),
		scratch_test(a_file_may_be_replaced_but_not_written_to),
		scratch_test(bad_arguments_are_refused),
		scratch_test(threads_see_all_of_a_files_changes_or_none),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
