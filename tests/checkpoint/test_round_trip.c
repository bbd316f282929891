/* What is saved comes back, and what doesn't make a whole checkpoint isn't saved. */
#include <sys/resource.h>

#include "model.h"

static const struct spec tensor = {.name = "w", .dtype = KVL_U8, .count = 8};
static const struct updater assign = {.kind = KVL_UPDATE_ASSIGN}, add = {.kind = KVL_UPDATE_ADD};

static struct shard run_of(uint64_t first, uint64_t units)
{
	return (struct shard){&tensor,
			      &assign,
			      .first = first,
			      .units = units,
			      .planes = 1U << PLANE_VALUE,
			      .data = {"abcdefgh"}};
}

static void every_type_and_plane_on_any_sharding(void **state)
{
	(void)state;
	for (unsigned servers = 1; servers <= 4; servers++) {
		assert_ok(model_save(varied_model(), "new/nested/", servers, 5 - servers));
		assert_holds("new/nested", varied_model());
	}
	assert_listing("new", "nested");
}

static void no_keys_and_no_blob(void **state)
{
	(void)state;
	assert_ok(model_save((struct model){0}, "run", 2, 1));
	assert_holds("run", (struct model){0});
	assert_listing("run/checkpoint-000001",
		       "blob.bin manifest.json server-0.safetensors server-1.safetensors");
}

static void reserved_and_longest_names(void **state)
{
	struct model_key keys[] = {
		{.spec = {.name = "__metadata__", .dtype = KVL_F32, .count = 2}},
		{.spec = {.flags = KVL_KEY_TABLE, .dtype = KVL_F32, .count = 2},
		 .rows = 2,
		 .extra_planes = STATES},
	};

	(void)state;
	memset(keys[1].spec.name, '"', KEY_NAME_MAX);
	assert_ok(model_save(MODEL(keys, NULL), "run", 2, 1));
	assert_holds("run", MODEL(keys, NULL));
}

static void a_hundred_thousand_keys(void **state)
{
	enum { COUNT = 100000 };
	struct model_key *keys = zalloc(COUNT * sizeof(*keys));
	struct model model = {keys, COUNT, NULL};

	(void)state;
	for (unsigned i = 0; i < COUNT; i++) {
		keys[i].spec = (struct spec){.dtype = KVL_F32, .count = 1};
		snprintf(keys[i].spec.name, sizeof(keys[i].spec.name), "layer.%u", i);
	}
	assert_ok(model_save(model, "run", 1, 1));
	assert_holds("run", model);
	free(keys);
}

static void more_servers_than_descriptors(void **state)
{
	struct rlimit before;

	(void)state;
	assert_int_equal(getrlimit(RLIMIT_NOFILE, &before), 0);
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){32, before.rlim_max}), 0);
	assert_ok(model_save(varied_model(), "run", 200, 1));
	assert_holds("run", varied_model());
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &before), 0);
}

static void shards_that_differ_are_joined(void **state)
{
	struct shard high = run_of(3, 5), low = run_of(0, 3);
	struct checkpoint *checkpoint;
	struct save save = {0};
	char bytes[8];

	(void)state;
	high.step = 9;
	high.written = true;
	low.updater = &add;
	assert_ok(kvi_checkpoint_begin("run", &save.draft));
	assert_ok(save_shards(&save, &high, 1));
	assert_ok(save_shards(&save, &low, 1));
	assert_ok(kvi_checkpoint_commit(&save.draft,
					(struct kvl_part[]){save.reports[1], save.reports[0]}, 2,
					(struct kvl_part){0}));
	save_free(&save);
	assert_ok(kvi_checkpoint_open("run", &checkpoint));

	const struct saved_key *key = checkpoint->keys;

	assert_int_equal(key->step, 9);
	assert_true(key->written);
	assert_int_equal(key->updater.kind, KVL_UPDATE_ADD);
	assert_int_equal(key->shards[0].file, 1);
	assert_fails(read_units(checkpoint, key, key->shards, PLANE_VALUE, 2, 2, bytes), -EINVAL,
		     "outside its shard");
	assert_fails(read_units(checkpoint, key, key->shards, PLANE_STATE0, 0, 1, bytes), -EINVAL,
		     "outside its shard");
	kvi_checkpoint_close(checkpoint);
}

static int commit_pair(struct shard first, struct shard second)
{
	struct save save = {0};

	assert_ok(kvi_checkpoint_begin("run", &save.draft));

	int status = save_shards(&save, (struct shard[]){first, second}, 2);

	if (!status)
		status = save_commit(&save, NULL);
	kvi_checkpoint_discard(&save.draft);
	save_free(&save);
	return status;
}

static void shards_that_make_no_key_are_refused(void **state)
{
	struct shard other = run_of(4, 4);

	(void)state;
	assert_fails(commit_pair(run_of(0, 3), run_of(4, 4)), -EBADMSG, "gap at element 3");
	assert_fails(commit_pair(run_of(0, 5), run_of(4, 4)), -EBADMSG, "overlap");
	assert_fails(commit_pair(run_of(0, 4), run_of(4, 3)), -EBADMSG, "gap at element 7");
	assert_fails(commit_pair(run_of(0, 8), run_of(0, 8)), -EBADMSG, "repeated");
	assert_fails(commit_pair(run_of(0, 4), run_of(4, 5)), -EINVAL, "can't have 5 units");
	other.spec = &(struct spec){.name = "w", .dtype = KVL_I8, .count = 8};
	assert_fails(commit_pair(run_of(0, 4), other), -EBADMSG, "disagree");
	assert_listing("run", "");
}

static void bad_reports_are_refused(void **state)
{
	struct save stale, save;

	(void)state;
	assert_ok(model_write(small_model(), "run", 2, 1, &stale));
	assert_ok(model_write(small_model(), "run", 2, 1, &save));

	struct kvl_part whole = save.reports[1];

	for (save.reports[1].bytes = 0; save.reports[1].bytes < whole.bytes - strlen("\n");
	     save.reports[1].bytes++)
		assert_fails(save_commit(&save, NULL), -EBADMSG, "reports");
	save.reports[1] = stale.reports[1];
	assert_fails(save_commit(&save, NULL), -EBADMSG, "its draft is not");
	save.reports[1] = save.reports[0];
	assert_fails(save_commit(&save, NULL), -EBADMSG, "in place of server-1");
	assert_fails(load_status("run"), -ENOENT, "no checkpoint in run");
	save.reports[1] = (struct kvl_part){whole.data, whole.bytes + 1};
	assert_ok(save_commit(&save, small_model().blob));
	assert_holds("run", small_model());
	save_free(&stale);
	save_free(&save);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		scratch_test(every_type_and_plane_on_any_sharding),
		scratch_test(no_keys_and_no_blob),
		scratch_test(reserved_and_longest_names),
		scratch_test(a_hundred_thousand_keys),
		scratch_test(more_servers_than_descriptors),
		scratch_test(shards_that_differ_are_joined),
		scratch_test(shards_that_make_no_key_are_refused),
		scratch_test(bad_reports_are_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
