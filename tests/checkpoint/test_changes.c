/* Saves of changes by a job of one process: what they write, and what the folder keeps. */
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "checkpoint/io.h"
#include "model.h"

enum { ROWS = 1000, MANY_ROWS = 150000, WIDTH = 16 };

#define FULL "blob.bin manifest.json server-0.safetensors"
#define CHANGES "base-0.safetensors " FULL

static kvl_node *node;
static kvl_key *table;
static _Atomic int link_error;

/* In place of the C library's, so that a test can have a file system with no hard links. */
int linkat(int fromfd, const char *from, int tofd, const char *to, int flags)
{
	if (!link_error)
		return (int)syscall(SYS_linkat, fromfd, from, tofd, to, flags);
	errno = link_error;
	return -1;
}

static void open_job(uint32_t expire_after, uint32_t admit_after)
{
	if (node)
		assert_ok(kvl_close(node));
	assert_ok(kvl_open(&node, (const char *[]){"lanes=1", "spin_us=0", NULL}));
	assert_ok(kvl_declare(node,
			      KVL_KEY(.name = "t", .flags = KVL_KEY_TABLE, .count = WIDTH,
				      .update = KVL_UPDATE_ADD, .expire_after = expire_after,
				      .admit_after = admit_after),
			      &table));
}

static int close_job(void **state)
{
	int status = node ? kvl_close(node) : 0;

	node = NULL;
	link_error = 0;
	return status | scratch_leave(state);
}

#define job_test(test) cmocka_unit_test_setup_teardown(test, scratch_enter, close_job)

/* Adds 1 to the rows of consecutive ids, or sets them to it. */
static void write_ones(uint32_t kind, uint64_t first, size_t count)
{
	float *ones = zalloc(count * WIDTH * sizeof(*ones));

	for (size_t i = 0; i < count * WIDTH; i++)
		ones[i] = 1;
	assert_ok(kvl_submit(node,
			     &KVL_OP(.kind = kind, .key = table, .offset = first, .src = ones,
				     .bytes = count * WIDTH * sizeof(*ones)),
			     1, NULL));
	free(ones);
}

static void push_to(uint64_t id)
{
	write_ones(KVL_OP_PUSH, id, 1);
}

static int value_of(uint64_t id)
{
	float row[WIDTH];

	assert_ok(kvl_pull_row_range(table, id, 1, row, sizeof(row), NULL));
	return (int)row[WIDTH - 1];
}

static uint64_t row_count(void)
{
	uint64_t rows;

	assert_ok(kvl_count_rows(table, &rows));
	return rows;
}

static void start(size_t rows)
{
	open_job(0, 0);
	write_ones(KVL_OP_PUSH, 0, rows);
	assert_ok(kvl_save(node, "run", NULL, 0));
}

/* Pushes to id 0, saves the changes, and checks the new generation's files. */
static void step_and_save(const char *files)
{
	struct checkpoint *newest;

	push_to(0);
	assert_ok(kvl_save_changes(node, "run", "blob", 4));
	assert_ok(kvi_checkpoint_open("run", &newest));
	assert_listing(newest->path, files);
	kvi_checkpoint_close(newest);
}

static void assert_restores(const char *folder, int first_value, uint64_t rows)
{
	assert_ok(kvl_restore(node, folder, NULL, NULL));
	assert_int_equal(value_of(0), first_value);
	assert_int_equal(row_count(), rows);
}

static void only_the_changes_are_written(void **state)
{
	char blob[4];

	(void)state;
	for (uint32_t kind = KVL_OP_PUSH; kind <= KVL_OP_SET; kind += KVL_OP_SET - KVL_OP_PUSH) {
		const char *folder = kind == KVL_OP_SET ? "set" : "pushed";

		open_job(0, 0);
		write_ones(kind, 0, ROWS);
		assert_ok(kvl_save(node, folder, NULL, 0));
		write_ones(kind, ROWS - 1, 2);
		push_to(0);
		assert_ok(kvl_delete_rows(table, (uint64_t[]){5, 6}, 2, NULL));
		assert_ok(kvl_save_changes(node, folder, "blob", 4));
		assert_true(
			file_size(kvi_path_join(folder, "checkpoint-000002/server-0.safetensors")
					  .text) < 2 * KiB);
		assert_ok(kvl_read_blob(node, folder, blob, &(size_t){sizeof(blob)}));
		assert_memory_equal(blob, "blob", 4);
		assert_restores(folder, 2, ROWS - 1);
	}
}

static void a_save_is_in_full_when_changes_would_be_wrong(void **state)
{
	(void)state;
	start(ROWS);
	step_and_save(CHANGES);
	assert_restores("run", 2, ROWS);
	step_and_save(FULL);

	assert_ok(kvl_set_updater(table, KVL_UPDATER(.learning_rate = 1), NULL));
	step_and_save(FULL);
	assert_ok(kvl_set_updater(table, KVL_UPDATER(.learning_rate = 2), NULL));
	step_and_save(CHANGES);
	assert_ok(kvl_set_updater(table, KVL_UPDATER(.learning_rate = 2, .momentum = 0.5), NULL));
	step_and_save(FULL);

	assert_ok(kvl_save(node, "elsewhere", NULL, 0));
	push_to(1);
	assert_ok(kvl_save(node, "elsewhere", NULL, 0));
	step_and_save(FULL);

	assert_ok(kvl_clear_rows(table));
	step_and_save(FULL);
	start(ROWS);
	write_ones(KVL_OP_PUSH, 0, ROWS * 2 / 3);
	step_and_save(FULL);
	step_and_save(CHANGES);

	/* Another job saves a file of the same size in the place of this one's base. */
	assert_int_equal(rename("run", "old"), 0);
	start(ROWS);
	assert_int_equal(rename("run", "ours") || rename("old", "run"), 0);
	step_and_save(FULL);
	assert_restores("run", 2, ROWS);
}

static void a_save_is_in_full_once_deletions_are_forgotten(void **state)
{
	enum { DELETED = MANY_ROWS / 2 };
	uint64_t *ids = zalloc(DELETED * sizeof(*ids));

	(void)state;
	for (size_t i = 0; i < DELETED; i++)
		ids[i] = 1 + i;
	start(MANY_ROWS);
	assert_ok(kvl_delete_rows(table, ids, DELETED / 2, NULL));
	step_and_save(CHANGES);
	assert_ok(kvl_delete_rows(table, ids, DELETED, NULL));
	step_and_save(FULL);
	free(ids);
	open_job(0, 0);
	assert_restores("run/checkpoint-000002", 2, MANY_ROWS - DELETED / 2);
	assert_restores("run", 3, MANY_ROWS - DELETED);
}

static void a_save_is_in_full_where_hard_links_are_refused(void **state)
{
	(void)state;
	start(ROWS);
	step_and_save(CHANGES);
	for (const int *error = (const int[]){EPERM, EOPNOTSUPP, EMLINK, 0}; *error; error++) {
		link_error = *error;
		assert_ok(kvl_delete_rows(table, (uint64_t[]){row_count() - 1}, 1, NULL));
		step_and_save(FULL);
	}
	assert_listing("run", "checkpoint-000004 checkpoint-000005");
	link_error = 0;
	step_and_save(CHANGES);
	assert_restores("run", 6, ROWS - 3);
	assert_restores("run/checkpoint-000005", 5, ROWS - 3);
}

static void a_generation_needs_no_other(void **state)
{
	(void)state;
	start(ROWS);
	step_and_save(CHANGES);
	assert_int_equal(rename("run/checkpoint-000002", "best"), 0);
	step_and_save(CHANGES);
	assert_int_equal(rename("run/checkpoint-000001", "first"), 0);
	for (int i = 0; i < 3; i++)
		step_and_save(CHANGES);
	assert_listing("run", "checkpoint-000004 checkpoint-000005");
	assert_restores("best", 2, ROWS);
	assert_restores("first", 1, ROWS);
	assert_restores("run", 6, ROWS);
}

static void a_folder_keeps_a_generation_that_shares_no_base(void **state)
{
	struct checkpoint *read;

	(void)state;
	start(ROWS);
	push_to(0);
	assert_ok(kvl_save(node, "run", NULL, 0));
	step_and_save(CHANGES);
	assert_ok(kvi_checkpoint_open("run", &read));
	for (int i = 0; i < 3; i++)
		step_and_save(CHANGES);
	assert_listing("run",
		       "checkpoint-000001 checkpoint-000003 checkpoint-000005 checkpoint-000006");
	assert_ok(kvi_checkpoint_verify(read, 0, 1, NULL));
	kvi_checkpoint_close(read);
	step_and_save(CHANGES);
	assert_listing("run", "checkpoint-000001 checkpoint-000006 checkpoint-000007");
	assert_ok(kvl_save(node, "run", NULL, 0));
	assert_listing("run", "checkpoint-000007 checkpoint-000008");
}

/* A write in the tick of the last one would leave the file's time as it was. */
static void damage(const char *path)
{
	flip_byte(path, file_size(path) - 1, 1);
	assert_int_equal(utimensat(AT_FDCWD, path, (struct timespec[]){{1, 0}, {1, 0}}, 0), 0);
}

static void a_damaged_base_is_named_and_not_built_on(void **state)
{
	(void)state;
	start(ROWS);
	push_to(0);
	assert_ok(kvl_save(node, "run", NULL, 0));
	step_and_save(CHANGES);
	step_and_save(CHANGES);
	damage("run/checkpoint-000004/base-0.safetensors");
	assert_fails(kvl_restore(node, "run", NULL, NULL), -EBADMSG,
		     "base-0.safetensors is damaged");
	assert_non_null(strstr(kvl_error(), "run/checkpoint-000001"));
	step_and_save(FULL);
	assert_listing("run", "checkpoint-000001 checkpoint-000005");

	damage("run/checkpoint-000005/server-0.safetensors");
	step_and_save(FULL);
	step_and_save(CHANGES);
	damage("run/checkpoint-000007/server-0.safetensors");
	assert_fails(kvl_restore(node, "run", NULL, NULL), -EBADMSG, "run/checkpoint-000006");
	assert_restores("run/checkpoint-000006", 6, ROWS);
}

static void what_a_killed_save_of_changes_left_is_cleared(void **state)
{
	struct draft draft;

	(void)state;
	start(ROWS);
	assert_ok(kvi_checkpoint_begin("run", &draft));
	assert_int_equal(mkdir("run/checkpoint-000003", 0777), 0);
	for (const char *const *path =
		     (const char *[]){"run/checkpoint-000002/base-0.safetensors",
				      "run/checkpoint-000003/base-0.safetensors", NULL};
	     *path; path++)
		assert_int_equal(link("run/checkpoint-000001/server-0.safetensors", *path), 0);
	step_and_save(CHANGES);
	assert_listing("run", "checkpoint-000001 checkpoint-000004");
	assert_restores("run", 2, ROWS);
}

static void a_table_may_have_other_limits_than_were_saved(void **state)
{
	uint64_t cursor = 0, ids[4];
	size_t count = ARRAY_SIZE(ids);

	(void)state;
	open_job(0, 2);
	for (const uint64_t *id = (const uint64_t[]){1, 1, 2, 2, 3, 0}; *id; id++)
		push_to(*id);
	assert_ok(kvl_save(node, "run", NULL, 0));

	open_job(3, 3);
	assert_restores("run", 0, 1);
	assert_ok(kvl_scan_deletions(table, 5, &cursor, ids, &count));
	assert_true(count == 1 && ids[0] == 1);
	push_to(2);
	push_to(3);
	push_to(3);
	assert_true(value_of(2) == 2 && value_of(3) == 1);

	open_job(0, 0);
	assert_restores("run", 0, 2);
	push_to(3);
	assert_int_equal(value_of(3), 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		job_test(only_the_changes_are_written),
		job_test(a_save_is_in_full_when_changes_would_be_wrong),
		job_test(a_save_is_in_full_once_deletions_are_forgotten),
		job_test(a_save_is_in_full_where_hard_links_are_refused),
		job_test(a_generation_needs_no_other),
		job_test(a_folder_keeps_a_generation_that_shares_no_base),
		job_test(a_damaged_base_is_named_and_not_built_on),
		job_test(what_a_killed_save_of_changes_left_is_cleared),
		job_test(a_table_may_have_other_limits_than_were_saved),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
