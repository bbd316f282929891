/* Saving and restoring in whole jobs. */
#include "store.h"

#include <unistd.h>

enum { KEYS = 7, STEPS = 10, TABLE_ROWS = 60 };

static void open_keys(kvl_node *node, struct mirror *keys)
{
	const struct kvl_key_spec specs[KEYS] = {
		*KVL_KEY(.name = "momentum",
			 .count = (test_is_on(ON_RDMA) ? 1 : 2) * STRIPED_FLOATS + 3,
			 .flags = KVL_KEY_NEEDS_INIT),
		*KVL_KEY(.name = "adam", .count = 1001, .dtype = KVL_F64, .mode = KVL_MODE_ASYNC),
		*KVL_KEY(.name = "master", .count = 333, .dtype = KVL_BF16,
			 .flags = KVL_KEY_MASTER_COPY),
		*KVL_KEY(.name = "custom", .count = 50),
		*KVL_KEY(.name = "table", .count = 6, .flags = KVL_KEY_TABLE, .init_range = 1),
		*KVL_KEY(.name = "async table", .count = 3, .flags = KVL_KEY_TABLE,
			 .mode = KVL_MODE_ASYNC),
		*KVL_KEY(.name = "master table", .count = 5, .dtype = KVL_F16,
			 .flags = KVL_KEY_TABLE | KVL_KEY_MASTER_COPY),
	};

	for (size_t i = 0; i < KEYS; i++)
		keys[i] = mirror_open(node, &specs[i],
				      specs[i].flags & KVL_KEY_TABLE ? TABLE_ROWS : 0);
}

static void train(struct mirror *key, size_t index, int from, int to)
{
	static const unsigned forms[KEYS] = {4, 6, 8, FORM_COUNT, 7, FORM_COUNT, 9};
	struct kvl_updater updater = updater_form(forms[index], index);
	size_t units = key->spec.flags & KVL_KEY_TABLE ? 6 : 0;

	if (from == 0) {
		mirror_set(key, CHANGE(.seed = 100, .units = units));
		mirror_set_updater(key, &updater);
	}
	for (int step = from; step < to; step++)
		mirror_push(key, CHANGE(.seed = step, .units = units, .memory = ALLOCATED));
}

static uint64_t hash_of_value(const struct mirror *key)
{
	size_t bytes = key->units * key->width * dtype_size(key->spec.dtype);
	unsigned char *value = malloc(bytes);
	uint64_t ids[TABLE_ROWS], hash = 0;

	CHECK(value);
	for (size_t i = 0; i < TABLE_ROWS; i++)
		ids[i] = row_id(i);
	if (key->spec.flags & KVL_KEY_TABLE)
		CHECK_OK(kvl_pull_rows(key->key, ids, TABLE_ROWS, value, bytes, NULL));
	else
		CHECK_OK(kvl_pull(key->key, value, bytes, NULL));
	for (size_t i = 0; i < bytes; i++)
		hash = (hash ^ value[i]) * UINT64_C(0x100000001b3);
	free(value);
	return hash;
}

/* Saves half way and goes on, or starts from that save. Leaves the values' hashes. */
static void train_or_resume(struct process *self)
{
	bool resumes = *(const bool *)self->argument;
	struct mirror keys[KEYS];
	char blob[32] = "";
	size_t bytes = sizeof(blob);

	open_keys(self->node, keys);
	for (size_t i = 0; i < KEYS; i++) {
		keys[i].offline = resumes;
		train(&keys[i], i, 0, STEPS / 2);
		keys[i].offline = false;
	}
	if (resumes) {
		CHECK_OK(kvl_restore(self->node, in_scratch("run"), blob, &bytes));
		CHECK_EQ(bytes, 6);
		CHECK_CONTAINS(blob, "rank 0");
	} else {
		CHECK_OK(kvl_save(self->node, in_scratch("run"), formatted("rank %d", self->rank),
				  6));
	}
	for (size_t i = 0; i < KEYS; i++) {
		train(&keys[i], i, STEPS / 2, STEPS);
		mirror_check(&keys[i]);
		if (self->rank == 0)
			((uint64_t *)self->job->shared)[i] = hash_of_value(&keys[i]);
		mirror_close(&keys[i]);
	}
}

TEST(a_resumed_job_ends_with_the_same_bits_on_any_server_count)
{
	make_scratch();

	struct job *straight =
		run_with_drift(JOB(.workers = 2, .servers = 2, .body = train_or_resume,
				   .argument = &(bool){false}));

	for (int servers = test_is_on(ON_RDMA) ? 3 : 1; servers <= 3; servers += 2) {
		struct job *resumed = run_with_drift(
			JOB(.workers = 2, .servers = servers, .body = train_or_resume,
			    .options = servers == 1 ? "lanes=3" : "", .argument = &(bool){true}));

		check_bytes(__FILE__, __LINE__, "hashes", resumed->shared, straight->shared,
			    sizeof(uint64_t[KEYS]));
	}
}

static void save_between_pushes(struct process *self)
{
	enum { PUSHES = 4 };
	kvl_key *key = declare(self->node, INT_KEY("total", STRIPED_BYTES, .mode = KVL_MODE_ASYNC,
						   .update = KVL_UPDATE_ADD));
	int32_t *array = alloc_ints(self->node, STRIPED_BYTES, 1);
	kvl_request requests[PUSHES];

	for (int i = 0; i < PUSHES; i++)
		CHECK_OK(kvl_push(key, array, STRIPED_BYTES, &requests[i]));
	CHECK_OK(kvl_save(self->node, in_scratch("run"), NULL, 0));
	for (int i = 0; i < PUSHES; i++) {
		CHECK_OK(kvl_wait(self->node, requests[i], 0));
		CHECK_OK(kvl_push(key, array, STRIPED_BYTES, &requests[i]));
	}
	CHECK_OK(kvl_restore(self->node, in_scratch("run"), NULL, NULL));
	for (int i = 0; i < PUSHES; i++)
		CHECK_OK(kvl_wait(self->node, requests[i], 0));
	CHECK_OK(kvl_pull(key, array, STRIPED_BYTES, NULL));
	CHECK_INTS(array, STRIPED_BYTES, 2 * PUSHES);
}

TEST(a_save_and_a_restore_come_after_every_pending_push)
{
	make_scratch();
	run_job(JOB(.workers = 2, .servers = 2, .body = save_between_pushes));
}

TEST_ON(ON_HOST, a_joint_job_saves_and_restores)
{
	make_scratch();
	run_job(JOB(.workers = 2, .options = "lanes=2", .body = save_between_pushes));
}

static void save_blobs(struct process *self)
{
	const size_t large = (test_is_on(ON_RDMA) ? 1 : 5) * MiB + 4;
	int32_t *blob = alloc_ints(self->node, large, 10 + self->rank);
	const char *folder = in_scratch("run");
	size_t bytes = large;

	CHECK_FAILS(kvl_restore(self->node, folder, blob, &bytes), -ENOENT, folder);
	CHECK_OK(kvl_save(self->node, folder, NULL, 0));
	bytes = large;
	CHECK_OK(kvl_restore(self->node, folder, blob, &bytes));
	CHECK_EQ(bytes, 0);
	if (self->rank == 0)
		return;
	CHECK_OK(kvl_save(self->node, folder, blob, large));
	fill_ints(blob, large, 0);
	bytes = self->rank == 1 ? large - 1 : large;
	CHECK_EQ(kvl_restore(self->node, folder, blob, &bytes), -ERANGE);
	CHECK_EQ(bytes, large);
	CHECK_OK(kvl_restore(self->node, folder, blob, &bytes));
	CHECK_INTS(blob, large, 11);
}

TEST(the_blob_is_that_of_the_lowest_rank_that_has_not_closed)
{
	make_scratch();
	run_job(JOB(.workers = 3, .servers = 1, .body = save_blobs));
}

static int32_t value_of(kvl_key *key)
{
	int32_t value;

	CHECK_OK(kvl_pull(key, &value, sizeof(value), NULL));
	return value;
}

static kvl_key *declare_with_value(kvl_node *node, const char *name, int32_t value)
{
	kvl_key *key = declare(node, INT_KEY(name, 4));

	CHECK_OK(kvl_set(key, &value, sizeof(value), NULL));
	return key;
}

static void save_three_keys(struct process *self)
{
	declare_with_value(self->node, "first", 1);
	declare_with_value(self->node, "second", 2);
	declare(self->node, INT_KEY("unwritten", 4));
	CHECK_OK(kvl_save(self->node, in_scratch("run"), "blob", 4));
}

static void restore_onto_other_keys(struct process *self)
{
	const struct kvl_key_spec *const misfits[] = {
		INT_KEY("second", 8),
		KVL_KEY(.name = "second", .count = 1),
		INT_KEY("second", 4, .flags = KVL_KEY_TABLE),
	};
	kvl_node *node = self->node;
	kvl_key *first = declare_with_value(node, "first", 10);
	kvl_key *extra = declare_with_value(node, "extra", 30);
	kvl_key *unwritten = declare(node, INT_KEY("unwritten", 4)), *second;
	const char *folder = in_scratch("run");
	const int32_t seven = 7;

	CHECK_FAILS(kvl_restore(node, folder, NULL, NULL), -EINVAL, "\"second\"");
	for (size_t i = 0; i < ARRAY_SIZE(misfits); i++) {
		second = declare(node, misfits[i]);
		CHECK_FAILS(kvl_restore(node, folder, NULL, NULL), -EINVAL, "\"second\"");
		CHECK_OK(kvl_undeclare(second));
	}
	second = declare(node, INT_KEY("second", 4));
	CHECK_EQ(kvl_restore(node, folder, (char[3]){0}, &(size_t){3}), -ERANGE);
	CHECK_EQ(value_of(first), 10);

	CHECK_OK(kvl_restore(node, folder, NULL, NULL));
	CHECK_OK(kvl_set_once(second, &seven, sizeof(seven), NULL));
	CHECK_EQ(value_of(first), 1);
	CHECK_EQ(value_of(second), 2);
	CHECK_EQ(value_of(unwritten), 0);
	CHECK_EQ(value_of(extra), 30);
}

TEST_ON(ON_HOST, a_restore_needs_the_saved_keys_declared_alike_and_leaves_others_alone)
{
	make_scratch();
	run_job(JOB(.workers = 1, .servers = 2, .body = save_three_keys));
	run_job(JOB(.workers = 1, .servers = 3, .body = restore_onto_other_keys));
}

static void save_or_restore_drift(struct process *self)
{
	struct mirror mirror = mirror_open(self->node, KVL_KEY(.name = "w", .count = 9), 0);
	struct kvl_updater drift = updater_form(FORM_COUNT, 0);

	if (self->argument) {
		mirror_set_updater(&mirror, &drift);
		mirror_push(&mirror, CHANGE(.seed = 1));
		CHECK_OK(kvl_save(self->node, in_scratch("run"), NULL, 0));
	} else {
		CHECK(kvl_restore(self->node, in_scratch("run"), NULL, NULL) < 0);
		CHECK_CONTAINS(kvl_error(), DRIFT);
	}
	mirror_check(&mirror);
	mirror_close(&mirror);
}

TEST_ON(ON_HOST, a_restore_needs_the_custom_updater_that_was_saved)
{
	make_scratch();
	run_with_drift(
		JOB(.workers = 1, .servers = 1, .body = save_or_restore_drift, .argument = "save"));
	run_job(JOB(.workers = 1, .servers = 1, .body = save_or_restore_drift));
}

static void disagree_on_the_call(struct process *self)
{
	kvl_node *node = self->node;
	kvl_key *key = declare_with_value(node, "k", 1);
	const char *mine = self->rank ? "theirs" : "ours";

	CHECK_EQ(kvl_save(node, NULL, NULL, 0), -EINVAL);
	CHECK_EQ(kvl_save(node, "", NULL, 0), -EINVAL);
	CHECK_EQ(kvl_save(node, in_scratch("ours"), NULL, 1), -EINVAL);
	CHECK_EQ(kvl_save(node, in_scratch("ours"), "", GiB + 1), -EINVAL);
	CHECK_FAILS(kvl_save(node, in_scratch(mine), NULL, 0), -EINVAL, "another folder");
	CHECK(access(in_scratch(mine), F_OK) < 0);

	CHECK_OK(kvl_save(node, in_scratch("ours"), NULL, 0));
	CHECK_OK(kvl_set(key, &(int32_t){2}, sizeof(int32_t), NULL));
	CHECK_FAILS(kvl_restore(node, in_scratch(mine), NULL, NULL), -EINVAL, "another folder");
	CHECK_EQ(self->rank ? kvl_save(node, in_scratch("ours"), NULL, 0)
			    : kvl_restore(node, in_scratch("ours"), NULL, NULL),
		 -EINVAL);
	CHECK_EQ(value_of(key), 2);
	CHECK_OK(kvl_restore(node, in_scratch("ours"), NULL, NULL));
	CHECK_EQ(value_of(key), 1);
}

TEST_ON(ON_HOST, workers_that_disagree_on_the_folder_or_the_call_all_fail)
{
	make_scratch();
	run_job(JOB(.workers = 2, .servers = 1, .body = disagree_on_the_call));
}

static kvl_node *answering;

static void reply_after_a_pull(void *key, struct kvl_message *request)
{
	CHECK_EQ(value_of(key), 4);
	CHECK_OK(kvl_reply(answering, request, NULL, 0));
}

static void pull_on_reply(void *key, const struct kvl_message *reply)
{
	(void)reply;
	CHECK_EQ(value_of(key), 4);
}

/* Worker 1 saves only once worker 0 has answered, and some requests are always under way. */
static void save_among_messages(struct process *self)
{
	enum { SENDS = 40 };
	kvl_key *key = declare_with_value(answering = self->node, "k", 4);
	const struct kvl_envelope *envelope =
		KVL_ENVELOPE(.roles = KVL_WORKERS, .rank = !self->rank, .on_reply = pull_on_reply,
			     .context = key);
	kvl_request requests[SENDS];

	CHECK_OK(kvl_on_message(self->node, reply_after_a_pull, key));
	for (int turn = 0; turn < 4; turn++) {
		for (int i = 0; i < SENDS && self->rank == 1; i++)
			CHECK_OK(kvl_send(self->node, envelope, NULL));
		for (int i = 0; i < SENDS; i++)
			CHECK_OK(kvl_send(self->node, envelope, &requests[i]));
		CHECK_OK(turn % 2 ? kvl_restore(self->node, in_scratch("run"), NULL, NULL)
				  : kvl_save(self->node, in_scratch("run"), NULL, 0));
		for (int i = 0; i < SENDS; i++)
			CHECK_OK(kvl_wait(self->node, requests[i], -1));
	}
	CHECK_OK(kvl_barrier(self->node));
}

TEST_ON(ON_HOST, handlers_that_wait_for_ops_do_not_block_a_checkpoint)
{
	make_scratch();
	for (int servers = 0; servers <= 1; servers++)
		run_job(JOB(.workers = 2, .servers = servers, .body = save_among_messages));
}
