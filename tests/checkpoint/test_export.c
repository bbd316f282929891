/* Runs the kvlane command that argv[1] names, and reads what it wrote without the library. */
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sodium.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"
#include "node.h"
#include "server/lane.h"
#include "store/table.h"

static char *kvlane;

#define assert_export(status, part, ...)                                                           \
	check_command(RLIM_INFINITY, status, part, (char *[]){kvlane, "export", __VA_ARGS__, NULL})

static void check_command(rlim_t file_limit, int status, const char *part, char **argv)
{
	pid_t child = fork();
	int ending;

	if (child == 0) {
		int log = open(".log", O_WRONLY | O_CREAT | O_TRUNC, 0666);

		dup2(log, STDOUT_FILENO);
		dup2(log, STDERR_FILENO);
		setrlimit(RLIMIT_FSIZE, &(struct rlimit){file_limit, file_limit});
		execv(kvlane, argv);
		_exit(127);
	}
	assert_int_equal(waitpid(child, &ending, 0), child);

	struct bytes log = read_file(".log");

	kvi_error_set("%s", log.data);
	free(log.data);
	assert_fails(WIFEXITED(ending) ? WEXITSTATUS(ending) : -1, status, part);
}

struct exported {
	struct bytes file;
	json_t *header;
	size_t data_start;
};

static struct exported load(const char *path)
{
	struct exported exported = {.file = read_file(path)};
	uint64_t length;

	memcpy(&length, exported.file.data, sizeof(length));
	exported.header = json_loadb(exported.file.data + sizeof(length), length,
				     JSON_REJECT_DUPLICATES, NULL);
	exported.data_start = sizeof(length) + length;
	assert_non_null(exported.header);
	return exported;
}

static void unload(struct exported exported)
{
	json_decref(exported.header);
	free(exported.file.data);
}

static const char *array_data(struct exported exported, const char *name, size_t bytes)
{
	json_int_t start, end;
	const char *dtype;

	assert_int_equal(json_unpack(exported.header, "{s:{s:s, s:[II]}}", name, "dtype", &dtype,
				     "data_offsets", &start, &end),
			 0);

	size_t bits = strtoul(dtype + strcspn(dtype, "123456789"), NULL, 10);

	assert_int_equal(end - start, bytes);
	assert_int_equal((exported.data_start + start) * 8 % bits, 0);
	assert_true(exported.data_start + end <= exported.file.size);
	return exported.file.data + exported.data_start + start;
}

/* Returns the array's size. */
static size_t check_plane(struct exported exported, const struct model_key *key, enum plane plane)
{
	static const char *const suffixes[] = {"",        ":master",    ":state0",
					       ":state1", ":row_state", ":ids"};
	size_t unit_bytes = plane_unit_bytes(&key->spec, plane);
	size_t bytes = model_units(key) * unit_bytes;
	char name[300], *wanted = zalloc(bytes);

	snprintf(name, sizeof(name), "%s%s", key->spec.name, suffixes[plane]);
	for (uint64_t unit = 0; unit < model_units(key); unit++)
		model_fill(key, plane, unit, wanted + unit * unit_bytes);
	assert_int_equal(memcmp(array_data(exported, name, bytes), wanted, bytes), 0);
	free(wanted);
	return bytes;
}

static void assert_exported(const char *path, struct model model, unsigned left_out)
{
	struct exported exported = load(path);
	size_t bytes = strlen(model.blob);

	assert_memory_equal(array_data(exported, "__blob__", bytes), model.blob, bytes);
	for (size_t i = 0; i < model.count; i++)
		for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
			if (has_plane(model_planes(&model.keys[i]) & ~(left_out | STEPS), plane))
				bytes += check_plane(exported, &model.keys[i], plane);
	assert_int_equal(exported.data_start + bytes, exported.file.size);
	unload(exported);
}

static void values_and_state(void **state)
{
	(void)state;
	assert_ok(model_save(varied_model(), "run", 3, 2));
	assert_export(0, "10 keys from run/checkpoint-000001", "run", "out");
	assert_exported("out", varied_model(), 0);
	assert_export(0, "", "run/checkpoint-000001", "./out", "--values-only");
	assert_exported("out", varied_model(), MASTER | STATES);
	assert_listing(".", "out run");
}

static void types_shapes_and_metadata(void **state)
{
	static const char *const parts[] = {
		"\"half\":{\"dtype\":\"F16\",\"shape\":[101],",
		"\"double:state1\":{\"dtype\":\"F64\",\"shape\":[5,2,5],",
		"\"counts:state0\":{\"dtype\":\"F32\",\"shape\":[33],",
		"\"rows\":{\"dtype\":\"BF16\",\"shape\":[200,1,3],",
		"\"rows:master\":{\"dtype\":\"F32\",\"shape\":[200,1,3],",
		"\"rows:ids\":{\"dtype\":\"U64\",\"shape\":[200],",
		"\"no rows\":{\"dtype\":\"F32\",\"shape\":[0,4],",
		"\"a:value:0\":{\"dtype\":\"I8\",\"shape\":[],",
		"\"one row\":{\"dtype\":\"I8\",\"shape\":[1],",
		"\"half:step\":\"5\"",
		"\"half:updater\":\"{\\\"kind\\\":\\\"sgd\\\",",
		"\"rows:seed\":\"18446744073709551614\"",
		"\"rows:init_range\":\"0.01\"",
	};

	(void)state;
	assert_ok(model_save(varied_model(), "run", 2, 1));
	assert_export(0, "", "run", "out");

	struct bytes file = read_file("out");

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		if (!strstr(file.data + sizeof(uint64_t), parts[i]))
			fail_msg("the header lacks %s", parts[i]);
	free(file.data);
}

static void the_same_bytes_from_any_sharding(void **state)
{
	(void)state;
	assert_ok(model_save(varied_model(), "run", 1, 1));
	assert_export(0, "", "run", "first");

	struct bytes first = read_file("first");

	for (unsigned servers = 2; servers <= 11; servers += 3) {
		assert_ok(model_save(varied_model(), "run", servers, 3));
		assert_export(0, "", "run", "other");

		struct bytes other = read_file("other");

		assert_int_equal(other.size, first.size);
		assert_memory_equal(other.data, first.data, first.size);
		free(other.data);
	}
	free(first.data);
}

static void keys_larger_than_the_buffers(void **state)
{
	static const struct model_key keys[] = {
		{.spec = {.name = "long", .dtype = KVL_F64, .count = 300001}},
		{{.name = "tall", .flags = KVL_KEY_TABLE, .dtype = KVL_U8, .count = 33},
		 .rows = 280000},
		{{.name = "wide", .flags = KVL_KEY_TABLE, .dtype = KVL_F32, .count = 300000},
		 .rows = 3},
	};

	(void)state;
	assert_ok(model_save(MODEL(keys, "blob"), "run", 2, 1));
	assert_export(0, "", "run", "out");
	assert_exported("out", MODEL(keys, "blob"), 0);
}

/* Two shards of a table with a row each, of which only that of `first_id` has state. */
static void save_rows(uint64_t first_id, uint64_t second_id)
{
	const struct spec spec = {.name = "t", .flags = KVL_KEY_TABLE, .dtype = KVL_U8, .count = 1};
	const struct updater updater = {.kind = KVL_UPDATE_ADD};
	struct shard shards[2] = {
		{&spec, &updater, .units = 1, .planes = 1U << PLANE_VALUE | ROW_INDEX,
		 .data = {"b", [PLANE_STATE0] = &(float){2.5F}, [PLANE_IDS] = &second_id,
			  [PLANE_STEPS] = &(uint64_t){1}},
		 .scope.hashes.bytes = UINT64_C(1) << 32}};
	struct save save = {0};

	shards[1] = shards[0];
	shards[1].first = 1;
	shards[1].planes |= STATE0;
	shards[1].data[PLANE_VALUE] = "a";
	shards[1].data[PLANE_IDS] = &first_id;
	assert_ok(kvi_checkpoint_begin("run", &save.draft));
	assert_ok(save_shards(&save, shards, ARRAY_SIZE(shards)));
	assert_ok(save_commit(&save, NULL));
	save_free(&save);
}

static void missing_state_is_zeros(void **state)
{
	const float wanted[] = {0, 2.5F};

	(void)state;
	save_rows(8, 7);
	assert_export(0, "", "run", "out");

	struct exported exported = load("out");

	assert_memory_equal(array_data(exported, "t", 2), "ba", 2);
	assert_memory_equal(array_data(exported, "t:state0", sizeof(wanted)), wanted,
			    sizeof(wanted));
	assert_null(json_object_get(exported.header, "__blob__"));
	unload(exported);
}

static void names_that_clash(void **state)
{
	static const char *const names[] = {"__metadata__", "__blob__", "t:ids", "t:state0"};
	struct model_key keys[] = {
		{{.name = "t", .flags = KVL_KEY_TABLE, .dtype = KVL_F32, .count = 1},
		 .rows = 1,
		 .extra_planes = STATE0},
		{.spec = {.dtype = KVL_F32, .count = 1}},
	};

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		kvi_text_copy(keys[1].spec.name, sizeof(keys[1].spec.name), names[i]);
		assert_ok(model_save(MODEL(keys, "blob"), "run", 1, 1));
		assert_export(1, names[i], "run", "out");
		assert_listing(".", "run");
	}
	assert_export(0, "", "--values-only", "run", "out");
	assert_exported("out", MODEL(keys, "blob"), STATES);
}

static void a_failure_leaves_the_old_file(void **state)
{
	(void)state;
	assert_ok(model_save(varied_model(), "run", 2, 1));
	assert_export(0, "", "run", "out");
	check_command(file_size("out") - 1, 1, "ulimit -f",
		      (char *[]){kvlane, "export", "run", "out", NULL});
	flip_byte("run/checkpoint-000001/blob.bin", 0, 1);
	assert_export(1, "blob.bin is damaged", "run", "out");
	save_rows(7, 7);
	assert_export(1, "the id 7 twice", "run", "out");
	assert_exported("out", varied_model(), 0);
	assert_listing(".", "out run");
}

/* As on NFS. */
static int refuse_unnamed_files(void)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
		BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_TMPFILE & ~O_DIRECTORY, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	       prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
		     &(struct sock_fprog){ARRAY_SIZE(steps), steps});
}

/* The kernel sends the export this signal at its first write to the folder. */
static void interrupt_export(int signal_number, bool needs_name)
{
	pid_t child = fork();
	int ending;

	if (child == 0) {
		int folder = open(".", O_RDONLY);

		signal(signal_number, SIG_DFL);
		if (!fcntl(folder, F_SETSIG, signal_number) &&
		    !fcntl(folder, F_NOTIFY, DN_MODIFY) && !(needs_name && refuse_unnamed_files()))
			execl(kvlane, kvlane, "export", "run", "out", NULL);
		_exit(127);
	}
	assert_int_equal(waitpid(child, &ending, 0), child);
	assert_int_equal(ending, signal_number);
	assert_exported("out", varied_model(), 0);
	assert_listing(".", "out run");
}

static void a_signal_leaves_only_the_old_file(void **state)
{
	(void)state;
	assert_ok(model_save(varied_model(), "run", 2, 1));
	assert_export(0, "", "run", "out");
	assert_ok(model_save(small_model(), "run", 1, 1));
	interrupt_export(SIGKILL, false);
	interrupt_export(SIGINT, false);
	interrupt_export(SIGINT, true);
	interrupt_export(SIGTERM, true);
}

/* fixtures/v1.safetensors is what kvlane 0.1.0 exported from fixtures/v1. */
static void format_1_exports_as_it_did(void **state)
{
	char folder[] = FIXTURES "/v1";

	(void)state;
	assert_export(0, "13 keys", folder, "out");

	struct bytes now = read_file("out"), then = read_file(FIXTURES "/v1.safetensors");

	assert_int_equal(now.size, then.size);
	assert_memory_equal(now.data, then.data, then.size);
	free(now.data);
	free(then.data);
}

/* tests/store/fixture.c says what the checkpoint has. */
static void one_key_and_its_changes(void **state)
{
	char folder[] = FIXTURES "/v3";

	(void)state;
	assert_export(0, "the table is at step 2", "--key", "t", "--since", "1", folder, "out");

	struct exported exported = load("out");

	assert_memory_equal(array_data(exported, "t:ids", 16), ((uint64_t[]){2, 101}), 16);
	assert_memory_equal(array_data(exported, "t", 8), ((int32_t[]){103, 1}), 8);
	assert_memory_equal(array_data(exported, "t:deleted", 16), ((uint64_t[]){1, 3}), 16);
	assert_non_null(strstr(exported.file.data + 8, "\"t:table_step\":\"2\",\"t:since\":\"1\""));
	assert_int_equal(json_object_size(exported.header), 4);
	unload(exported);

	assert_export(0, "1 key from", "--key", "w", folder, "out");
	exported = load("out");
	array_data(exported, "w", 8);
	assert_int_equal(json_object_size(exported.header), 2);
	unload(exported);

	assert_export(1, "has not had step 3", "--key", "t", "--since", "3", folder, "no");
	assert_export(1, "is no table", "--key", "w", "--since", "1", folder, "no");
	assert_export(1, "has no key \"u\"", "--key", "u", folder, "no");
	assert_export(2, "needs --key", "--since", "1", folder, "no");
	assert_export(2, "must be a step", "--key", "t", "--since", "-1", folder, "no");
	folder[strlen(folder) - 1] = '2';
	assert_export(1, "without --since", "--key", "table", "--since", "2", folder, "no");
	assert_listing(".", "out");
}

/* tests/store/fixture.c says what the checkpoint has. */
static void objects_are_listed_and_merged(void **state)
{
	char folder[] = FIXTURES "/v3-objects";

	(void)state;
	assert_export(0, "0\t7\tempty\n4\t9000000000000000\tfrom 2255/é\n26\t7\tsplit\n",
		      "--list-objects", folder);
	assert_export(0, "0 keys and 3 objects from", folder, "out");

	struct exported exported = load("out");

	array_data(exported, "__objects__/empty", 0);
	assert_memory_equal(array_data(exported, "__objects__/from 2255/é", 4), "abcd", 4);
	assert_memory_equal(array_data(exported, "__objects__/split", 26),
			    "abcdefghijklmnopqrstuvwxyz", 26);
	assert_int_equal(exported.data_start + 30, exported.file.size);
	unload(exported);
	assert_export(1, "has no object \"absent\"", "--object", "absent", folder, "out");
	assert_export(2, "no other flag", "--object", "split", "--key", "t", folder, "out");
	assert_export(2, "and no file", "--list-objects", folder, "out");
}

static void one_object_of_several_stripes(void **state)
{
	const size_t bytes = 3 * MiB + 1;
	char *data = zalloc(bytes);
	kvl_node *node;
	kvl_key *key;

	(void)state;
	randombytes_buf(data, bytes);
	assert_ok(kvl_open(&node, (const char *[]){"lanes=3", "spin_us=0", NULL}));
	assert_ok(kvl_put(node, "x", &(struct kvl_part){data, bytes}, 1, NULL));
	assert_ok(kvl_save(node, "plain", "blob", 4));
	assert_ok(kvl_declare(node, KVL_KEY(.name = "__objects__/x", .count = 1), &key));
	assert_ok(kvl_save(node, "clash", "blob", 4));
	assert_ok(kvl_close(node));
	assert_export(1, "is needed for the objects", "clash", "out");
	assert_export(0, "exported 1 key from", "--key", "__objects__/x", "clash", "out");
	assert_export(0, "exported 1 object from", "--object", "x", "clash", "out");
	assert_export(0, "", "plain", "all");

	struct bytes copy = read_file("out");
	struct exported exported = load("all");

	assert_int_equal(copy.size, bytes);
	assert_int_equal(memcmp(copy.data, data, bytes), 0);
	assert_int_equal(memcmp(array_data(exported, "__objects__/x", bytes), data, bytes), 0);
	assert_memory_equal(array_data(exported, "__blob__", 4), "blob", 4);
	unload(exported);
	free(copy.data);
	free(data);
}

static void bad_arguments(void **state)
{
	(void)state;
	assert_export(0, "Usage: kvlane export", "--help");
	assert_export(2, "the file to write", "run");
	assert_export(2, "unexpected argument 'more'", "run", "out", "more");
	assert_export(2, "unknown flag --all", "--all", "run", "out");
	assert_export(1, "no checkpoint in -run", "--", "-run", "out");
	assert_ok(model_save(small_model(), "run", 1, 1));
	assert_export(1, "not a regular file", "run", "run/");
	assert_export(1, "can't open the folder absent", "run", "absent/out");
	assert_export(1, "inside the checkpoint", "run", "run/checkpoint-000001/blob.bin");
	assert_holds("run", small_model());
}

/* As if a worker was lost when its push had reached only this lane. */
static void step_alone(struct lane *lane, void *argument)
{
	(void)argument;
	for_each_stripe(stripe, &lane->pipeline.ordering)
		kvi_push_take_step(&table_of(stripe->store)->rows);
}

static void changes_are_not_missed_where_a_stripe_lags(void **state)
{
	enum { ROWS = 400, CHANGED = 40 };
	float ones[ROWS], live[ROWS], read[ROWS];
	uint64_t ids[ROWS];
	struct kvl_export_info info = {.size = sizeof(info)};
	kvl_export *copy;
	kvl_node *node;
	kvl_key *table;

	(void)state;
	for (size_t i = 0; i < ROWS; i++) {
		ids[i] = i;
		ones[i] = 1;
	}
	assert_ok(kvl_open(&node, (const char *[]){"lanes=2", "spin_us=0", NULL}));
	assert_ok(kvl_declare(node,
			      KVL_KEY(.name = "t", .flags = KVL_KEY_TABLE, .count = 1,
				      .mode = KVL_MODE_ASYNC, .update = KVL_UPDATE_ADD),
			      &table));
	assert_ok(kvl_push_rows(table, ids, ROWS, ones, sizeof(ones), NULL));
	kvi_lane_call(node->server->lanes[1], step_alone, NULL);
	assert_ok(kvl_save(node, "run", NULL, 0));
	assert_export(0, "", "--key", "t", "run", "all");
	assert_ok(kvl_export_open("all", "t", &copy));

	/* The second turn follows a restore, which brings the stripes level. */
	for (size_t turn = 0; turn < 2; turn++) {
		const uint64_t *changed = ids + 2 * turn * CHANGED;
		char since[24];

		assert_ok(kvl_export_describe(copy, &info));
		snprintf(since, sizeof(since), "%" PRIu64, info.step);
		assert_ok(kvl_delete_rows(table, changed + CHANGED, CHANGED, NULL));
		assert_ok(kvl_push_rows(table, changed, CHANGED, ones, CHANGED * sizeof(float),
					NULL));
		assert_ok(kvl_save_changes(node, "run", NULL, 0));
		assert_export(0, "", "--key", "t", "--since", since, "run", "changes");
		assert_ok(kvl_export_apply(copy, "changes"));
		assert_ok(kvl_export_pull(copy, ids, ROWS, read, sizeof(read), NULL));
		assert_ok(kvl_pull_rows(table, ids, ROWS, live, sizeof(live), NULL));
		assert_memory_equal(read, live, sizeof(live));
		assert_ok(kvl_restore(node, "run", NULL, NULL));
		assert_ok(kvl_pull_rows(table, ids, ROWS, live, sizeof(live), NULL));
		assert_memory_equal(read, live, sizeof(live));
	}
	kvl_export_close(copy);
	assert_ok(kvl_close(node));
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		scratch_test(values_and_state),
		scratch_test(types_shapes_and_metadata),
		scratch_test(the_same_bytes_from_any_sharding),
		scratch_test(keys_larger_than_the_buffers),
		scratch_test(missing_state_is_zeros),
		scratch_test(names_that_clash),
		scratch_test(a_failure_leaves_the_old_file),
		scratch_test(a_signal_leaves_only_the_old_file),
		scratch_test(changes_are_not_missed_where_a_stripe_lags),
		scratch_test(format_1_exports_as_it_did),
		scratch_test(one_key_and_its_changes),
		scratch_test(objects_are_listed_and_merged),
		scratch_test(one_object_of_several_stripes),
		scratch_test(bad_arguments),
	};

	kvlane = argc == 2 ? realpath(argv[1], NULL) : NULL;
	if (!kvlane) {
		fputs("Usage: test_export PATH-OF-KVLANE\n", stderr);
		return 2;
	}
	return cmocka_run_group_tests(tests, NULL, NULL);
}
