/*
 * fixtures/v1 is a checkpoint that two servers of kvlane 0.1.0 wrote, after the steps of `retrace`.
 * fixtures/v2 is the same in format 2, with shapes. The others are described below. Every later
 * version must load them, so they are never written again: if a test fails, the reader is wrong, or
 * the numbers that mirror.c draws have changed.
 */
#include "store.h"

enum { SAVED_STEPS = 3, TABLE_ROWS = 12 };

#define SHAPE(rows, columns) .shape = (const uint64_t[]){rows, columns}, .dimensions = 2

static const struct saved_key {
	const struct kvl_key_spec *spec;
	const struct kvl_updater *updater;
} saved_keys[] = {
	{KVL_KEY(.name = "sgd", .count = 5, .flags = KVL_KEY_NEEDS_INIT),
	 KVL_UPDATER(.learning_rate = 0.125, .momentum = 0.5, .weight_decay = 0.25, .rescale = 2,
		     .clip = 1.5)},
	{KVL_KEY(.name = "layer:0/\"adam\" é", .count = 7, .dtype = KVL_F64),
	 KVL_UPDATER(.kind = KVL_UPDATE_ADAM, .learning_rate = 0.1, .beta1 = 0.8, .epsilon = 0.01)},
	{KVL_KEY(.name = "adamw", .count = 6, SHAPE(2, 3), .dtype = KVL_BF16,
		 .flags = KVL_KEY_MASTER_COPY),
	 KVL_UPDATER(.kind = KVL_UPDATE_ADAMW, .learning_rate = 0.25, .weight_decay = 0.1)},
	{KVL_KEY(.name = "adagrad", .count = 3, .dtype = KVL_F16, .mode = KVL_MODE_ASYNC),
	 KVL_UPDATER(.kind = KVL_UPDATE_ADAGRAD, .flags = KVL_UPDATER_PYTORCH,
		     .learning_rate = 0.5)},
	{KVL_KEY(.name = "custom", .count = 4),
	 KVL_UPDATER(.kind = KVL_UPDATE_CUSTOM, .name = DRIFT, .learning_rate = 0.25)},
	{KVL_KEY(.name = "sums", .count = 2), KVL_UPDATER(.kind = KVL_UPDATE_ADD)},
	{KVL_KEY(.name = "table", .count = 3, SHAPE(1, 3), .flags = KVL_KEY_TABLE,
		 .init_range = 0.5, .seed = UINT64_MAX - 1),
	 KVL_UPDATER(.kind = KVL_UPDATE_ADAM, .flags = KVL_UPDATER_PYTORCH, .learning_rate = 0.1)},
	{KVL_KEY(.name = "master table", .count = 2, .dtype = KVL_F16,
		 .flags = KVL_KEY_TABLE | KVL_KEY_MASTER_COPY),
	 KVL_UPDATER(.flags = KVL_UPDATER_PYTORCH, .learning_rate = 0.1, .momentum = 0.9)},
};

static const char saved_blob[] = "epoch 3\0\xff";
static const unsigned char saved_integers[16] = {1, 2, 3, 4, 5, 6, 7, 0x88, 9, [15] = 0xff};

static struct mirror retrace(kvl_node *node, const struct saved_key *saved)
{
	bool is_table = saved->spec->flags & KVL_KEY_TABLE;
	struct mirror mirror = mirror_open(node, saved->spec, is_table ? TABLE_ROWS : 0);

	mirror.offline = true;
	mirror_set(&mirror, CHANGE(.seed = 100, .units = is_table));
	mirror_set_updater(&mirror, saved->updater);
	for (uint64_t step = 0; step < SAVED_STEPS; step++)
		mirror_push(&mirror, CHANGE(.seed = step, .units = is_table ? 4 : 0));
	mirror.offline = false;
	return mirror;
}

static kvl_key *declare_integers(kvl_node *node, uint32_t dtype)
{
	return declare(node, KVL_KEY(.name = dtype_name(dtype), .dtype = dtype,
				     .count = sizeof(saved_integers) / dtype_size(dtype)));
}

static void resume(struct process *self)
{
	kvl_node *node = self->node;
	struct mirror mirrors[ARRAY_SIZE(saved_keys)];
	kvl_key *empty = declare(node, INT_KEY("empty table", 8, .flags = KVL_KEY_TABLE));
	int32_t row[2] = {1, 1};
	char data[64];
	size_t bytes = sizeof(data);

	for (size_t i = 0; i < ARRAY_SIZE(saved_keys); i++)
		mirrors[i] = retrace(node, &saved_keys[i]);
	for (uint32_t dtype = KVL_I32; dtype <= KVL_U8; dtype++)
		declare_integers(node, dtype);

	CHECK_OK(kvl_restore(node, self->argument, data, &bytes));
	CHECK_EQ(bytes, sizeof(saved_blob));
	check_bytes(__FILE__, __LINE__, "the blob", data, saved_blob, bytes);
	for (uint32_t dtype = KVL_I32; dtype <= KVL_U8; dtype++) {
		CHECK_OK(kvl_pull(declare_integers(node, dtype), data, sizeof(saved_integers),
				  NULL));
		check_bytes(__FILE__, __LINE__, dtype_name(dtype), data, saved_integers,
			    sizeof(saved_integers));
	}
	CHECK_OK(kvl_pull_row_range(empty, 0, 1, row, sizeof(row), NULL));
	CHECK_INTS(row, sizeof(row), 0);
	for (size_t i = 0; i < ARRAY_SIZE(saved_keys); i++) {
		mirror_check(&mirrors[i]);
		for (uint64_t step = SAVED_STEPS; step < SAVED_STEPS + 2; step++)
			mirror_push(&mirrors[i], CHANGE(.seed = step));
		mirror_close(&mirrors[i]);
	}
}

TEST_ON(ON_HOST, a_checkpoint_of_format_1_loads_and_training_goes_on)
{
	for (int servers = 1; servers <= 3; servers++)
		run_with_drift(JOB(.workers = 2, .servers = servers, .body = resume,
				   .argument = FIXTURES "/v1"));
}

static void restore_other_shapes(struct process *self)
{
	kvl_node *node = self->node;
	kvl_key *key =
		declare(node, KVL_KEY(.name = "adamw", .count = 6, SHAPE(3, 2), .dtype = KVL_BF16));

	CHECK_FAILS(kvl_restore(node, FIXTURES "/v2", NULL, NULL), -EINVAL,
		    "\"adamw\" is declared with shape [3,2], but was saved with [2,3]");
	CHECK_OK(kvl_undeclare(key));
	declare(node, KVL_KEY(.name = "table", .count = 3, SHAPE(3, 1), .flags = KVL_KEY_TABLE));
	CHECK_FAILS(kvl_restore(node, FIXTURES "/v2", NULL, NULL), -EINVAL,
		    "\"table\" is declared with rows of shape [3,1], but was saved with [1,3]");
}

TEST_ON(ON_HOST, a_checkpoint_of_format_2_loads_only_into_its_shapes)
{
	run_with_drift(JOB(.workers = 2, .servers = 3, .body = resume, .argument = FIXTURES "/v2"));
	run_job(JOB(.workers = 1, .servers = 2, .body = restore_other_shapes));
}

static void check_scan(kvl_key *table, bool of_deletions, uint64_t since, uint64_t sum_of_squares)
{
	uint64_t cursor = 0, ids[8];
	size_t count;

	do {
		count = ARRAY_SIZE(ids);
		CHECK_OK((of_deletions ? kvl_scan_deletions
				       : kvl_scan_changes)(table, since, &cursor, ids, &count));
		for (size_t i = 0; i < count; i++)
			sum_of_squares -= ids[i] * ids[i];
	} while (count);
	CHECK_EQ(sum_of_squares, 0);
}

/*
 * Two servers wrote fixtures/v3, a save of changes. The ids 1 to 40 were set to 100 more than
 * themselves, 1 was pushed to 101 and 102, and 1 was deleted. That is the base. Then 1 was pushed
 * to 2, 101 and 103, and 3 was deleted.
 */
static void resume_from_changes(struct process *self)
{
	kvl_key *table = declare(self->node,
				 INT_KEY("t", 4, .flags = KVL_KEY_TABLE, .update = KVL_UPDATE_ADD,
					 .expire_after = 4, .admit_after = 2));
	const uint64_t ids[] = {102, 103, 104, 101, 1, 2, 3, 40};
	const int32_t ones[] = {1, 1, 1}, wanted[] = {1, 1, 0, 1, 0, 103, 0, 140};
	int32_t rows[ARRAY_SIZE(ids)];
	uint64_t count;

	CHECK_OK(kvl_restore_key(self->node, FIXTURES "/v3", "t"));
	check_scan(table, false, 1, 2 * 2 + 101 * 101);
	check_scan(table, true, 1, 1 * 1 + 3 * 3);
	check_scan(table, true, 2, UINT64_C(3) * 3);
	CHECK_OK(kvl_push_rows(table, ids, 3, ones, sizeof(ones), NULL));
	CHECK_OK(kvl_pull_rows(table, ids, ARRAY_SIZE(ids), rows, sizeof(rows), NULL));
	check_bytes(__FILE__, __LINE__, "the rows", rows, wanted, sizeof(rows));
	for (uint64_t step = 4; step <= 5; step++) {
		CHECK_OK(kvl_push_rows(table, ids, 1, ones, sizeof(*ones), NULL));
		CHECK_OK(kvl_count_rows(table, &count));
		CHECK_EQ(count, step == 4 ? 41 : 4);
	}
}

TEST_ON(ON_HOST, a_checkpoint_of_format_3_goes_on_admitting_and_expiring)
{
	for (int servers = 1; servers <= 3; servers += 2)
		run_job(JOB(.workers = 1, .servers = servers, .body = resume_from_changes));
}

/*
 * fixtures/v3-objects has two servers' files and no keys. Each object is a beginning of the
 * alphabet. "split" lies in three records, and one version is from a clock that was far ahead.
 */
static void restore_objects(struct process *self)
{
	static const struct kvl_object_entry saved[] = {
		{{7, 0}, "empty"}, {{9000000000000000, 4}, "from 2255/é"}, {{7, 26}, "split"}};
	struct kvl_object_info info;
	char data[32];

	CHECK_OK(kvl_restore(self->node, FIXTURES "/v3-objects", NULL, NULL));
	for (size_t i = 0; i < ARRAY_SIZE(saved); i++) {
		CHECK_OK(kvl_get_parts(self->node, saved[i].name,
				       &(struct kvl_room){data, sizeof(data)}, 1, &info, NULL));
		CHECK_EQ(info.bytes, saved[i].info.bytes);
		CHECK(info.version > saved[i].info.version);
		check_bytes(__FILE__, __LINE__, saved[i].name, data, "abcdefghijklmnopqrstuvwxyz",
			    info.bytes);
	}
}

TEST_ON(ON_HOST, the_objects_of_format_3_load_as_later_versions)
{
	for (int servers = 1; servers <= 3; servers += 2)
		run_job(JOB(.workers = 1, .servers = servers, .body = restore_objects));
}
