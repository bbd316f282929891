/* One folder, and several jobs that save to it or read it. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

static void a_folder_has_one_claim_at_a_time(void **state)
{
	struct file_lock first = {0}, second = {0};

	(void)state;
	assert_ok(kvi_checkpoint_claim("run", 0, &first));
	assert_ok(kvi_checkpoint_claim("./run/", 0, &first));
	assert_fails(kvi_checkpoint_claim("run", 0, &second), -EBUSY, "first server is process");
	assert_ok(kvi_checkpoint_claim("other", 0, &first));
	assert_ok(kvi_checkpoint_claim("run", 0, &second));

	assert_int_equal(rename("run", "moved"), 0);
	assert_ok(kvi_checkpoint_claim("run", 0, &second));
	assert_fails(kvi_checkpoint_claim("run", 0, &first), -EBUSY, "another job saves to run");
	kvi_lock_release(&second);
	assert_ok(kvi_checkpoint_claim("run", 0, &first));
	kvi_lock_release(&first);
}

static void a_claim_ends_with_its_process_though_a_child_lives_on(void **state)
{
	struct file_lock claim = {0};
	int keeps_child[2] = {-1, -1}, ending;
	char byte;

	(void)state;
	assert_int_equal(pipe(keeps_child), 0);

	pid_t holder = fork();

	if (holder == 0) {
		close(keeps_child[1]);
		if (kvi_checkpoint_claim("run", 0, &claim))
			_exit(1);
		if (fork() == 0)
			_exit((int)read(keeps_child[0], &byte, 1));
		raise(SIGSTOP);
	}
	assert_int_equal(waitpid(holder, &ending, WUNTRACED), holder);
	assert_fails(kvi_checkpoint_claim("run", 0, &claim), -EBUSY, "another job");
	kill(holder, SIGKILL);
	assert_int_equal(waitpid(holder, &ending, 0), holder);
	assert_ok(kvi_checkpoint_claim("run", 0, &claim));
	kvi_lock_release(&claim);
	close(keeps_child[0]);
	close(keeps_child[1]);
}

static void a_generation_stays_while_it_is_read(void **state)
{
	struct checkpoint *read;

	(void)state;
	assert_ok(model_save(varied_model(), "run", 2, 1));
	assert_ok(kvi_checkpoint_open("run", &read));
	for (int i = 0; i < 3; i++)
		assert_ok(model_save(small_model(), "run", 2, 1));
	assert_listing("run", "checkpoint-000001 checkpoint-000003 checkpoint-000004");
	assert_holds(read->path, varied_model());
	kvi_checkpoint_close(read);
	assert_ok(model_save(small_model(), "run", 2, 1));
	assert_listing("run", "checkpoint-000004 checkpoint-000005");
}

static void a_generation_that_is_taken_away_is_not_called_damaged(void **state)
{
	struct checkpoint *read;

	(void)state;
	assert_ok(model_save(small_model(), "run", 2, 1));
	assert_ok(kvi_checkpoint_open("run", &read));
	assert_int_equal(rename(read->path, "best"), 0);
	assert_fails(kvi_checkpoint_verify(read, 0, 1, NULL), -ESTALE, "removed while");
	kvi_checkpoint_close(read);
}

/* The writers make no claim, as on a file system that has no locks. */
static void a_reader_always_finds_a_whole_checkpoint_among_writers(void **state)
{
	enum { WRITERS = 2, SAVES = 40 };
	unsigned running = WRITERS;

	(void)state;
	assert_ok(model_save(small_model(), "run", 2, 1));
	for (unsigned i = 0; i < WRITERS; i++) {
		if (fork() != 0)
			continue;
		for (unsigned save = 0; save < SAVES; save++)
			model_save(small_model(), "run", 2, 1);
		_exit(0);
	}
	while (running) {
		running -= waitpid(-1, NULL, WNOHANG) != 0;
		assert_holds("run", small_model());
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		scratch_test(a_folder_has_one_claim_at_a_time),
		scratch_test(a_claim_ends_with_its_process_though_a_child_lives_on),
		scratch_test(a_generation_stays_while_it_is_read),
		scratch_test(a_generation_that_is_taken_away_is_not_called_damaged),
		scratch_test(a_reader_always_finds_a_whole_checkpoint_among_writers),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
