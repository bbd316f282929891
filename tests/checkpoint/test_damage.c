/* A checkpoint that isn't as it was written is refused, and the message names the file. */
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/entries.h"
#include "model.h"

#define NEWEST "run/checkpoint-000002/"
#define MANIFEST NEWEST "manifest.json"
#define SERVER_0 NEWEST "server-0.safetensors"

static const char *const files[] = {MANIFEST, SERVER_0, NEWEST "server-1.safetensors",
				    NEWEST "blob.bin"};

static void save_twice(void)
{
	assert_ok(model_save(small_model(), "run", 1, 1));
	assert_ok(model_save(small_model(), "run", 2, 1));
}

static void assert_refused(const char *file)
{
	assert_fails(load_status("run"), -EBADMSG, file);
	assert_non_null(strstr(kvl_error(), "load run/checkpoint-000001"));
}

static void any_flipped_byte(void **state)
{
	(void)state;
	save_twice();
	for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
		for (size_t offset = file_size(files[i]); offset--;) {
			flip_byte(files[i], offset, 1 << offset % 8);
			assert_refused(files[i]);
			flip_byte(files[i], offset, 1 << offset % 8);
		}
	}
	assert_holds("run", small_model());
}

static void any_other_length(void **state)
{
	(void)state;
	save_twice();
	for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
		struct bytes whole = read_file(files[i]);

		for (size_t size = whole.size + 2; size--;) {
			assert_int_equal(truncate(files[i], (off_t)size), 0);
			if (size != whole.size)
				assert_refused(files[i]);
		}
		write_file(files[i], whole.data, whole.size);
		free(whole.data);
	}
	assert_holds("run", small_model());
}

static void a_file_that_is_missing_or_a_fifo(void **state)
{
	(void)state;
	save_twice();
	for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
		assert_int_equal(rename(files[i], "aside"), 0);
		assert_refused(files[i]);
		assert_int_equal(mkfifo(files[i], 0600), 0);
		assert_refused(files[i]);
		assert_holds("run/checkpoint-000001/", small_model());
		assert_int_equal(rename("aside", files[i]), 0);
	}
}

static void verifiers_share_the_files(void **state)
{
	struct checkpoint *checkpoint;

	(void)state;
	save_twice();
	assert_ok(kvi_checkpoint_open("run", &checkpoint));
	for (size_t i = 1; i < ARRAY_SIZE(files); i++) {
		flip_byte(files[i], file_size(files[i]) - 1, 1);
		for (unsigned parts = 1; parts <= 4; parts++) {
			int sum = 0;

			for (unsigned part = 0; part < parts; part++)
				sum += kvi_checkpoint_verify(checkpoint, part, parts, NULL);
			assert_fails(sum, -EBADMSG, files[i]);
		}
		flip_byte(files[i], file_size(files[i]) - 1, 1);
	}
	kvi_checkpoint_close(checkpoint);
}

struct edit {
	const char *from, *to, *complaint;
};

/* Edits the manifest, and gives it the right checksum, as docs/checkpoints.md defines that. */
static void forge_manifest(const char *original, struct edit edit)
{
	const char *body = strchr(original, '\n') + 1;
	const char *at = strstr(body, edit.from);
	char forged[8192], sealed[8448];

	assert_non_null(at);
	snprintf(forged, sizeof(forged), "%.*s%s%s", (int)(at - body), body, edit.to,
		 at + strlen(edit.from));
	snprintf(sealed, sizeof(sealed), "{\"blake2b\":\"%s\",\n%s",
		 kvi_checksum_of(forged, strlen(forged)).hex, forged);
	write_file(MANIFEST, sealed, strlen(sealed));
}

static void assert_edits_refused(const struct edit *edits, size_t count, const char *file)
{
	save_twice();

	struct bytes original = read_file(MANIFEST);

	for (size_t i = 0; i < count; i++) {
		forge_manifest(original.data, edits[i]);
		assert_fails(load_status("run"), -EBADMSG, edits[i].complaint);
		assert_refused(file);
	}
	forge_manifest(original.data, (struct edit){"\"keys\":[", " \"keys\" : [ ", NULL});
	assert_holds("run", small_model());
	free(original.data);
}

static void a_bad_manifest_with_the_right_checksum(void **state)
{
	static const struct edit edits[] = {
		{"kvlane-checkpoint", "other", "its format"},
		{"\"version\":3", "\"version\":0", "its version"},
		{"\"version\":3", "\"version\":\"2\"", "its version"},
		{"\"files\"", "\"flies\"", "\"files\" is missing"},
		{"server-0.safetensors", "../checkpoint-000001/server-0.safetensors", "not a file"},
		{"server-1.safetensors", "server-0.safetensors", "in place of server-1"},
		{"blob.bin", "server-2.safetensors", "then blob.bin"},
		{"\"bytes\":4,", "\"bytes\":-4,", "bad size"},
		{"\"blake2b\":\"", "\"blake2b\":\"0", "bad size or checksum"},
		{"\"name\":\"t\"", "\"name\":\"w\"", "repeated or out of order"},
		{"\"name\":\"t\"", "\"name\":\"\"", "printable"},
		{"\"name\":\"t\"", "\"name\":\"\\u001b[2J\"", "key \"?[2J\""},
		{"\"name\":\"t\"", "\"name\":\"t\",\"name\":\"u\"", "duplicate"},
		{"\"name\":\"t\"", "\"name\":\"t\",\"colour\":1", "colour"},
		{"f16", "f8", "dtype"},
		{"\"count\":2", "\"count\":0", "count"},
		{"\"count\":2", "\"count\":4611686018427387906", "count"},
		{"\"count\":6,\"shape\":[2,3]", "\"count\":7,\"shape\":[7]", "gap at element 6"},
		{"[2,3]", "[2,4]", "shape doesn't fit"},
		{"[2,3]", "[-2,-3]", "list of sizes"},
		{"[2,3]", "[2,3.0]", "list of sizes"},
		{"[2,3]", "\"[2,3]\"", "list of sizes"},
		{"\"shape\":[2,3],", "", "lacks a shape"},
		{"\"version\":3", "\"version\":1", "has a shape"},
		{"\"seed\":\"9\"", "\"seed\":\"18446744073709551616\"", "seed"},
		{"\"seed\":\"9\"", "\"seed\":\"-1\"", "seed"},
		{"\"init_range\":0.0", "\"init_range\":-1", "init_range"},
		{"\"step\":4", "\"step\":-4", "step"},
		{"sgd", "lion", "\"lion\" is unknown"},
		{"sgd", "custom", "custom updater's name"},
		{"sgd", "adam", "adam has no momentum"},
		{"momentum", "inertia", "inertia"},
		{"0.5", "-0.5", "momentum is -0.5"},
		{"\"server\":1", "\"server\":2", "server 2 has no file"},
		{"\"server\":1", "\"server\":4294967297", "bad server"},
		{"\"first\":\"3\"", "\"first\":\"2\"", "overlap"},
		{"\"first\":\"3\"", "\"first\":\"18446744073709551615\"", "can't have"},
		{"\"units\":1,", "\"units\":4611686018427387905,", "can't have"},
		{"\"units\":1,", "\"units\":-1,", "can't have"},
		{"\"value\",\"ids\"", "\"value\"", "wrong planes"},
		{"\"value\",\"ids\"", "\"value\",\"ids\",\"ids\"", "repeated plane"},
		{"\"value\",\"ids\"", "\"value\",\"master\",\"ids\"", "only some"},
		{"\"value\",\"state0\"", "\"value\",\"master\"", "wrong planes"},
		{"\"version\":3", "\"version\":2", "has a history"},
		{",\"history\":{\"step\":0,\"horizon\":0,\"expire_after\":0}", "",
		 "lacks a history"},
		{"\"history\":{\"step\":0", "\"history\":{\"step\":-1", "step is out of range"},
		{"\"horizon\":0", "\"horizon\":2", "its horizon"},
		{"\"expire_after\":0", "\"expire_after\":4294967296", "expire_after"},
		{",\"steps\"", "", "wrong planes"},
		{"\"value\",\"state0\"", "\"value\",\"steps\"", "wrong planes"},
		{"\"rows\"", "\"candidates\"", "wrong planes"},
		{"\"rows\"", "\"columns\"", "bad \"holds\""},
		{"[0,4294967296]", "[1,4294967297]", "or \"hashes\""},
		{"[0,4294967296]", "[5,4]", "or \"hashes\""},
		{"\"base\":false", "\"base\":true", "has no base"},
		{"server-1.safetensors", "base-0.safetensors", "bad size"},
		{"\n]}\n", "\n]}\n{}", "follows"},
		{"\n]}\n", "\n]", "lacks a '}'"},
	};

	(void)state;
	assert_edits_refused(edits, ARRAY_SIZE(edits), MANIFEST);
}

static void a_manifest_that_contradicts_a_header(void **state)
{
	static const struct edit edits[] = {
		{"f16", "bf16", "another type or shape"},
		{"\"name\":\"w\"", "\"name\":\"x\"", "not in the manifest"},
		{"\"units\":1,", "\"units\":2,", "length doesn't fit"},
		{"\"units\":1,", "\"units\":36028797018963968,", "length doesn't fit"},
		{"state0", "state1", "not in the manifest"},
	};

	(void)state;
	assert_edits_refused(edits, ARRAY_SIZE(edits), ".safetensors is damaged");
}

static const char *const files_of_changes[] = {"manifest.json",        "server-0.safetensors",
					       "server-1.safetensors", "base-0.safetensors",
					       "base-1.safetensors",   "blob.bin"};

static void copy_changes(void)
{
	assert_ok(model_save(small_model(), "run", 1, 1));
	assert_int_equal(mkdir(NEWEST, 0777), 0);
	for (size_t i = 0; i < ARRAY_SIZE(files_of_changes); i++) {
		struct bytes file = read_file(
			kvi_path_join(FIXTURES "/v3/checkpoint-000002", files_of_changes[i]).text);

		write_file(kvi_path_join(NEWEST, files_of_changes[i]).text, file.data, file.size);
		free(file.data);
	}
	assert_ok(load_status("run"));
}

static void any_flipped_byte_of_a_base(void **state)
{
	const char *base = NEWEST "base-1.safetensors";

	(void)state;
	copy_changes();
	for (size_t offset = file_size(base); offset--;) {
		flip_byte(base, offset, 1 << offset % 8);
		assert_refused(base);
		flip_byte(base, offset, 1 << offset % 8);
	}
	assert_int_equal(unlink(base), 0);
	assert_refused(base);
}

static int pass_over(void *context, const struct entries *entries)
{
	(void)context, (void)entries;
	return 0;
}

static int walk_status(void)
{
	struct checkpoint *checkpoint;
	struct reader reader;
	int status = kvi_checkpoint_open("run", &checkpoint);

	kvi_reader_open(&reader, checkpoint);
	for (enum holding holds = 0; holds < HOLDING_COUNT && !status; holds++)
		status = kvi_entries_walk(&reader, kvi_saved_key_find(checkpoint, "t"),
					  &(struct walk){holds, true, .visit = pass_over});
	kvi_reader_close(&reader);
	kvi_checkpoint_close(checkpoint);
	return status;
}

static void a_bad_manifest_of_changes(void **state)
{
	static const struct edit edits[] = {
		{"base-1", "base-0", "out of place"},
		{"base-1", "base-2", "out of place"},
		{"server-1.safetensors", "objects-0.bin", "out of place"},
		{"base-1.safetensors", "objects-1.bin", "bad size"},
		{"\"data_bytes\":", "\"data_bytes\":-", "bad size"},
		{"\"data_bytes\":", "\"data_bytes\":1", "length doesn't fit"},
		{"\"base\":true", "\"base\":false", "length doesn't fit"},
		{"\"first\":\"0\",\"units\":", "\"first\":\"0\",\"units\":1", "shape"},
		{"\"first\":\"8\"", "\"first\":\"7\"", "lacks an array"},
		{"[0,2147483648]", "[0,1]", "wrong shard"},
		{"\"history\":{\"step\":2", "\"history\":{\"step\":1", "bad step"},
		{"\"history\":{", "\"history\":{\"lag\":3,", "its lag"},
		{"\"history\":{", "\"history\":{\"lag\":-1,", "its lag"},
	};

	(void)state;
	copy_changes();
	assert_ok(walk_status());

	struct bytes original = read_file(MANIFEST);

	for (size_t i = 0; i < ARRAY_SIZE(edits); i++) {
		forge_manifest(original.data, edits[i]);
		assert_fails(walk_status(), -EBADMSG, edits[i].complaint);
	}
	free(original.data);
}

static void a_row_with_a_bad_step_is_found_before_anything_is_replaced(void **state)
{
	const uint64_t id = 7;
	float row = 1;
	kvl_node *node;
	kvl_key *table;

	(void)state;
	assert_ok(kvl_open(&node, (const char *[]){"lanes=1", "spin_us=0", NULL}));
	assert_ok(kvl_declare(
		node,
		KVL_KEY(.name = "t", .flags = KVL_KEY_TABLE, .count = 1, .update = KVL_UPDATE_ADD),
		&table));
	for (int step = 0; step < 2; step++) {
		assert_ok(kvl_push_rows(table, &id, 1, &row, sizeof(row), NULL));
		assert_ok(kvl_save(node, "run", NULL, 0));
	}

	struct bytes original = read_file(MANIFEST);

	forge_manifest(original.data,
		       (struct edit){"\"history\":{\"step\":2", "\"history\":{\"step\":0", NULL});
	free(original.data);
	assert_fails(kvl_restore(node, "run", NULL, NULL), -EBADMSG, "bad step");
	assert_ok(kvl_pull_rows(table, &id, 1, &row, sizeof(row), NULL));
	assert_true(row == 2);
	assert_ok(kvl_close(node));
}

static void a_later_version_is_neither_loaded_nor_taken_for_damage(void **state)
{
	(void)state;
	save_twice();

	struct bytes original = read_file(MANIFEST);

	forge_manifest(original.data,
		       (struct edit){"\"version\":3", "\"version\":4,\"novelty\":[]", NULL});
	free(original.data);
	assert_fails(load_status("run"), -ENOTSUP, MANIFEST ": it has format version 4");
	assert_ok(model_save(small_model(), "run", 1, 1));
	assert_listing("run", "checkpoint-000001 checkpoint-000002 checkpoint-000003");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		scratch_test(any_flipped_byte),
		scratch_test(any_other_length),
		scratch_test(a_file_that_is_missing_or_a_fifo),
		scratch_test(verifiers_share_the_files),
		scratch_test(a_bad_manifest_with_the_right_checksum),
		scratch_test(a_manifest_that_contradicts_a_header),
		scratch_test(any_flipped_byte_of_a_base),
		scratch_test(a_bad_manifest_of_changes),
		scratch_test(a_row_with_a_bad_step_is_found_before_anything_is_replaced),
		scratch_test(a_later_version_is_neither_loaded_nor_taken_for_damage),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
