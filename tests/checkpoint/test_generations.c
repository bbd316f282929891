/* What a folder keeps and loses over many saves, some of which fail. */
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

static void save_small(unsigned times)
{
	while (times--)
		assert_ok(model_save(small_model(), "run", 2, 1));
}

static void the_newest_two_remain(void **state)
{
	(void)state;
	assert_fails(load_status("run"), -ENOENT, "no checkpoint in run");
	save_small(2);
	assert_int_equal(rename("run/checkpoint-000002", "run/checkpoint-999999"), 0);
	assert_ok(model_save(varied_model(), "run", 1, 1));
	assert_listing("run", "checkpoint-1000000 checkpoint-999999");
	assert_holds("run", varied_model());
	assert_int_equal(rename("run/checkpoint-999999", "best"), 0);
	assert_holds("best", small_model());
}

static void drafts_are_ignored_and_then_cleared(void **state)
{
	struct save abandoned;

	(void)state;
	save_small(1);
	assert_ok(model_write(varied_model(), "run", 3, 1, &abandoned));
	assert_int_equal(mkdir("run/checkpoint-000003", 0777), 0);
	assert_holds("run", small_model());
	assert_fails(load_status(abandoned.draft.path), -ENOENT, "no checkpoint");
	save_small(1);
	assert_listing("run", "checkpoint-000001 checkpoint-000004");
	assert_fails(save_commit(&abandoned, NULL), -EXDEV, "removed");
	save_free(&abandoned);
}

static void what_a_late_server_wrote_into_a_removed_draft_is_cleared(void **state)
{
	(void)state;
	save_small(1);
	assert_int_equal(mkdir("run/checkpoint-000002", 0777), 0);
	write_file("run/checkpoint-000002/server-1.safetensors", "late", 4);
	assert_holds("run", small_model());
	save_small(1);
	assert_listing("run", "checkpoint-000001 checkpoint-000003");
}

static void discarding_spares_a_committed_draft(void **state)
{
	struct save save;

	(void)state;
	assert_ok(model_write(small_model(), "run", 2, 1, &save));
	assert_ok(save_commit(&save, small_model().blob));
	kvi_checkpoint_discard(&save.draft);
	save_free(&save);
	assert_holds("run", small_model());
}

static void a_file_lost_before_the_commit_fails_it(void **state)
{
	struct save save;

	(void)state;
	save_small(2);
	assert_ok(model_write(varied_model(), "run", 2, 1, &save));
	assert_int_equal(unlink("run/checkpoint-000003/server-1.safetensors"), 0);
	assert_fails(save_commit(&save, NULL), -EBADMSG, "server-1.safetensors is missing");
	kvi_checkpoint_discard(&save.draft);
	save_free(&save);
	assert_listing("run", "checkpoint-000001 checkpoint-000002");
}

static void servers_that_share_no_disk(void **state)
{
	struct save save = {0};
	struct draft namesake;

	(void)state;
	assert_ok(kvi_checkpoint_begin("run", &save.draft));
	assert_int_equal(mkdir("other-host", 0777) || chdir("other-host"), 0);
	assert_fails(save_shards(&save, NULL, 0), -EXDEV, "share no disk");
	assert_listing(".", "");
	assert_ok(kvi_checkpoint_begin("run", &namesake));
	assert_string_equal(namesake.path, save.draft.path);
	assert_fails(save_shards(&save, NULL, 0), -EXDEV, "share no disk");
	kvi_checkpoint_discard(&namesake);
	assert_listing("run", "");
}

static void bad_folders(void **state)
{
	char long_name[PATH_BYTES] = "";
	struct draft draft;

	(void)state;
	save_small(1);
	write_file("file", "", 0);
	memset(long_name, 'x', sizeof(long_name) - 1);
	assert_fails(kvi_checkpoint_begin("", &draft), -EINVAL, "empty");
	assert_fails(kvi_checkpoint_begin("file", &draft), -ENOTDIR, "file");
	assert_fails(load_status("file"), -ENOTDIR, "file");
	assert_fails(kvi_checkpoint_begin(long_name, &draft), -ENAMETOOLONG, "at most");
	assert_fails(kvi_checkpoint_begin("run/checkpoint-000001", &draft), -EINVAL, "above");
}

static void pruning_spares_what_is_not_ours(void **state)
{
	(void)state;
	save_small(2);
	assert_ok(model_save(varied_model(), "elsewhere", 1, 1));
	write_file("run/checkpoint-000001/notes.txt", "mine", 4);
	assert_int_equal(symlink("../elsewhere/checkpoint-000001", "run/checkpoint-000000"), 0);
	assert_int_equal(symlink("../../elsewhere/checkpoint-000001/blob.bin",
				 "run/checkpoint-000002/server-7.safetensors"),
			 0);
	assert_int_equal(mkdir("run/checkpoint-000005", 0777) || mkdir("run/checkpoint-6", 0777),
			 0);
	write_file("run/checkpoint-000005/manifest.json", "{\"trainer\": \"another\"}", 22);
	write_file("run/checkpoint-000007", "", 0);
	assert_holds("run", small_model());
	save_small(3);
	assert_listing("run", "checkpoint-000000 checkpoint-000001 checkpoint-000005 "
			      "checkpoint-000007 checkpoint-000009 checkpoint-000010 checkpoint-6");
	assert_listing("run/checkpoint-000001", "notes.txt");
	assert_listing("run/checkpoint-000005", "manifest.json");
	assert_holds("run/checkpoint-000000", varied_model());
}

static void a_sound_generation_outlives_a_damaged_one(void **state)
{
	(void)state;
	save_small(2);
	flip_byte("run/checkpoint-000002/blob.bin", 0, 1);
	save_small(1);
	assert_listing("run", "checkpoint-000001 checkpoint-000003");
	assert_int_equal(unlink("run/checkpoint-000003/manifest.json"), 0);
	save_small(1);
	assert_listing("run", "checkpoint-000001 checkpoint-000004");
	flip_byte("run/checkpoint-000001/blob.bin", 0, 1);
	flip_byte("run/checkpoint-000004/blob.bin", 0, 1);
	save_small(1);
	assert_listing("run", "checkpoint-000004 checkpoint-000005");
}

static void assert_child_cannot_write(struct model model, rlim_t limit, void (*on_signal)(int),
				      const char *file)
{
	pid_t child = fork();
	int ending;

	if (child == 0) {
		signal(SIGXFSZ, on_signal);
		setrlimit(RLIMIT_FSIZE, &(struct rlimit){limit, limit});
		_exit(model_save(model, "run", 2, 1) != -EFBIG || !strstr(kvl_error(), file));
	}
	assert_int_equal(waitpid(child, &ending, 0), child);
	assert_int_equal(ending, 0);
	assert_holds("run", small_model());
	assert_holds("run/checkpoint-000001", small_model());
}

static void a_write_fails_in_each_file(void **state)
{
	struct model large_blob = small_model();
	char blob[2000] = "";

	(void)state;
	large_blob.blob = memset(blob, 'b', sizeof(blob) - 1);
	save_small(2);

	size_t server_bytes = file_size("run/checkpoint-000002/server-0.safetensors");

	assert_child_cannot_write(small_model(), server_bytes - 1, SIG_IGN, "server-0.safetensors");
	assert_child_cannot_write(small_model(), 0, SIG_DFL, "server-0.safetensors");
	assert_child_cannot_write(large_blob, server_bytes, SIG_IGN, "blob.bin");
	assert_child_cannot_write(small_model(), server_bytes, SIG_IGN, "draft-");
	save_small(1);
	assert_listing("run", "checkpoint-000002 checkpoint-000007");
}

static void a_kill_at_any_moment(void **state)
{
	char names[64];

	(void)state;
	save_small(1);
	for (unsigned trial = 0; trial < 60; trial++) {
		pid_t child = fork();
		int ending;

		if (child == 0) {
			while (!model_save(small_model(), "run", 2, 1))
				continue;
			_exit(1);
		}
		assert_true(child > 0);
		usleep(trial * 311);
		kill(child, SIGKILL);
		assert_int_equal(waitpid(child, &ending, 0), child);
		assert_true(WIFSIGNALED(ending));
		assert_holds("run", small_model());
	}
	save_small(2);

	struct checkpoint *newest;

	assert_ok(kvi_checkpoint_open("run", &newest));

	unsigned long number = strtoul(strchr(newest->path, '-') + 1, NULL, 10);

	kvi_checkpoint_close(newest);
	snprintf(names, sizeof(names), "checkpoint-%06lu checkpoint-%06lu", number - 1, number);
	assert_listing("run", names);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		scratch_test(the_newest_two_remain),
		scratch_test(drafts_are_ignored_and_then_cleared),
		scratch_test(what_a_late_server_wrote_into_a_removed_draft_is_cleared),
		scratch_test(discarding_spares_a_committed_draft),
		scratch_test(a_file_lost_before_the_commit_fails_it),
		scratch_test(servers_that_share_no_disk),
		scratch_test(bad_folders),
		scratch_test(pruning_spares_what_is_not_ours),
		scratch_test(a_sound_generation_outlives_a_damaged_one),
		scratch_test(a_write_fails_in_each_file),
		scratch_test(a_kill_at_any_moment),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
