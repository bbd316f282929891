/* Saves that fail and checkpoints that are damaged: the last good one always loads. */
#include "store.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* A tensor and a table on every server, which hold one number throughout. */
struct state {
	kvl_node *node;
	kvl_key *tensor, *table;
	int32_t *array;
};

enum { TABLE_BYTES = 400 };

static struct state open_state(kvl_node *node)
{
	return (struct state){node, declare(node, INT_KEY("tensor", STRIPED_BYTES)),
			      declare(node, INT_KEY("table", 4, .flags = KVL_KEY_TABLE)),
			      alloc_ints(node, STRIPED_BYTES, 0)};
}

static void set_state(const struct state *state, int32_t number)
{
	fill_ints(state->array, STRIPED_BYTES, number);
	CHECK_OK(kvl_barrier(state->node));
	CHECK_OK(kvl_set(state->tensor, state->array, STRIPED_BYTES, NULL));
	run_op(state->node, KVL_OP(.kind = KVL_OP_SET, .key = state->table, .src = state->array,
				   .bytes = TABLE_BYTES));
	CHECK_OK(kvl_barrier(state->node));
}

static void check_state(const struct state *state, int32_t number)
{
	CHECK_OK(kvl_pull(state->tensor, state->array, STRIPED_BYTES, NULL));
	CHECK_INTS(state->array, STRIPED_BYTES, number);
	fill_ints(state->array, TABLE_BYTES, -1);
	CHECK_OK(kvl_pull_row_range(state->table, 0, TABLE_BYTES / sizeof(int32_t), state->array,
				    TABLE_BYTES, NULL));
	CHECK_INTS(state->array, TABLE_BYTES, number);
}

static int save_state(const struct state *state, int32_t number)
{
	set_state(state, number);
	return kvl_save(state->node, in_scratch("run"), &number, sizeof(number));
}

static void check_restore(const struct state *state, const char *name, int32_t number)
{
	int32_t blob = 0;

	CHECK_OK(kvl_restore(state->node, in_scratch(name), &blob, &(size_t){sizeof(blob)}));
	CHECK_EQ(blob, number);
	check_state(state, number);
}

/* ---- Damaged files -------------------------------------------------------------------------- */

enum damage { FLIP_EARLY, FLIP_MIDDLE, FLIP_LAST, TRUNCATE, REMOVE, DAMAGE_KINDS };

/* Keeps the sound file as "sound". */
static void damage_file(const char *path, enum damage damage)
{
	static char data[2 * STRIPED_BYTES];
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t size = read(fd, data, sizeof(data));

	CHECK_BETWEEN(size, 1, sizeof(data) - 1);
	close(fd);
	CHECK_OK(rename(path, in_scratch("sound")));
	if (damage == REMOVE)
		return;
	if (damage == TRUNCATE)
		size--;
	else
		data[(size - 1) * damage / FLIP_LAST] ^= 1;
	fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
	CHECK_EQ(write(fd, data, size), size);
	close(fd);
}

static void restore_damaged_files(struct process *self)
{
	static const char *const files[] = {"server-0.safetensors", "server-1.safetensors",
					    "blob.bin", "manifest.json"};
	struct state state = open_state(self->node);

	CHECK_OK(save_state(&state, 1));
	CHECK_OK(save_state(&state, 2));
	set_state(&state, 3);
	for (size_t i = 0; i < ARRAY_SIZE(files) * DAMAGE_KINDS; i++) {
		const char *name = formatted("run/checkpoint-000002/%s", files[i / DAMAGE_KINDS]);
		char *path = strdup(in_scratch(name));
		int32_t blob = 0;

		CHECK(path);
		if (self->rank == 0)
			damage_file(path, i % DAMAGE_KINDS);
		CHECK_FAILS(
			kvl_restore(self->node, in_scratch("run"), &blob, &(size_t){sizeof(blob)}),
			-EBADMSG, path);
		CHECK_CONTAINS(kvl_error(), "checkpoint-000001");
		check_state(&state, 3);
		if (i % DAMAGE_KINDS == TRUNCATE) {
			check_restore(&state, "run/checkpoint-000001", 1);
			set_state(&state, 3);
		}
		if (self->rank == 0)
			CHECK_OK(rename(in_scratch("sound"), path));
		free(path);
	}
	check_restore(&state, "run", 2);
}

TEST_ON(ON_HOST, a_damaged_file_is_refused_by_name_and_the_generation_before_loads)
{
	make_scratch();
	run_job(JOB(.workers = 2, .servers = 2, .body = restore_damaged_files));
}

static bool exists_in_scratch(void *name)
{
	return access(in_scratch(name), F_OK) == 0;
}

/* Each server's share of the files is damaged in turn, where only a checksum shows it. */
static void save_over_unseen_damage(struct process *self)
{
	struct state state = open_state(self->node);

	CHECK_OK(save_state(&state, 1));
	CHECK_OK(save_state(&state, 2));
	for (int newest = 2; newest <= 3; newest++) {
		char *path = strdup(in_scratch(formatted(
			"run/checkpoint-%06d/server-%d.safetensors", newest, newest % 2)));

		CHECK(path);
		damage_file(path, FLIP_LAST);
		CHECK_OK(save_state(&state, newest + 1));
		CHECK(access(path, F_OK) < 0);
		check_restore(&state, "run/checkpoint-000001", 1);
		free(path);
	}
	/* A restore that is refused must not go on holding its generation. */
	CHECK_EQ(kvl_restore(self->node, in_scratch("run/checkpoint-000001"), (char[1]){0},
			     &(size_t){1}),
		 -ERANGE);
	CHECK_OK(save_state(&state, 5));
	CHECK(!exists_in_scratch("run/checkpoint-000001"));
	check_restore(&state, "run/checkpoint-000004", 4);
}

TEST_ON(ON_HOST, a_save_keeps_the_sound_generation_when_the_newest_is_damaged)
{
	make_scratch();
	run_job(JOB(.workers = 1, .servers = 2, .body = save_over_unseen_damage));
}

/* ---- Saves that fail ------------------------------------------------------------------------ */

static void save_past_a_size_limit(struct process *self)
{
	struct state state = open_state(self->node);
	struct rlimit usual;

	CHECK_OK(getrlimit(RLIMIT_FSIZE, &usual));
	for (int server = 0; server < 2; server++) {
		pid_t pid = job_process(self->job, KVL_ROLE_SERVER, server)->pid;

		CHECK_OK(save_state(&state, 10 + server));
		CHECK_OK(prlimit(pid, RLIMIT_FSIZE, &(struct rlimit){64 * KiB, usual.rlim_max},
				 NULL));
		CHECK_FAILS(save_state(&state, 2), -EFBIG,
			    formatted("server-%d.safetensors", server));
		CHECK_EQ(save_state(&state, 3), -EFBIG);
		check_state(&state, 3);
		CHECK_OK(prlimit(pid, RLIMIT_FSIZE, &usual, NULL));
		check_restore(&state, "run", 10 + server);
	}
}

TEST_ON(ON_HOST, a_save_that_one_server_cannot_write_leaves_the_last_one_and_the_job)
{
	make_scratch();
	run_job(JOB(.workers = 1, .servers = 2, .body = save_past_a_size_limit));
}

/* Covers the scratch folder, for this process alone, with room for two checkpoints. */
static bool mount_private_disk(void)
{
	return unshare(CLONE_NEWNS) == 0 &&
	       mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
	       mount("tmpfs", in_scratch(""), "tmpfs", 0, "size=1300k") == 0;
}

static void try_mounting(struct process *self)
{
	if (mount_private_disk())
		job_post(self->job, "mounted");
}

static bool may_mount(void)
{
	struct job *job = job_create(JOB(.workers = 1));

	process_finish(job_spawn(job, PROCESS(.main = try_mounting)));
	return job_count(job, "mounted");
}

static void use_a_private_disk(struct process *self)
{
	(void)self;
	CHECK(mount_private_disk());
}

static void fill_the_disk(struct process *self)
{
	struct state state = open_state(self->node);

	CHECK_OK(save_state(&state, 1));
	CHECK_OK(save_state(&state, 2));
	CHECK_FAILS(save_state(&state, 3), -ENOSPC, "server-0.safetensors");
	check_state(&state, 3);
	check_restore(&state, "run", 2);
	check_restore(&state, "run/checkpoint-000001", 1);
}

TEST_ON(ON_HOST, a_full_disk_leaves_both_earlier_checkpoints)
{
	make_scratch();
	if (!may_mount())
		SKIP("making mount namespaces is not permitted");
	job_finish(start_with_servers(JOB(.workers = 2, .servers = 1, .body = fill_the_disk),
				      PROCESS(.before_open = use_a_private_disk)));
}

static void restore_and_save_again(struct process *self)
{
	struct state state = open_state(self->node);

	check_restore(&state, "run", 1);
	CHECK_OK(save_state(&state, 5));
	set_state(&state, 6);
	check_restore(&state, "run", 5);
	check_restore(&state, "run/checkpoint-000001", 1);
}

static void save_once(struct process *self)
{
	struct state state = open_state(self->node);

	CHECK_OK(save_state(&state, 1));
}

static void save_and_linger(struct process *self)
{
	save_once(self);
	job_post(self->job, "saved");
	job_await(self->job, "refused", 1);
}

static void save_as_a_second_job(struct process *self)
{
	struct state state = open_state(self->node);

	CHECK_FAILS(save_state(&state, 2), -EBUSY, "another job saves to");
	check_restore(&state, "run", 1);
}

TEST_ON(ON_SHM, a_second_job_may_restore_but_not_save_until_the_first_has_ended)
{
	make_scratch();

	struct job *first = job_start(JOB(.workers = 1, .servers = 1, .body = save_and_linger));

	job_await(first, "saved", 1);
	run_job(JOB(.workers = 1, .servers = 2, .body = save_as_a_second_job));
	job_post(first, "refused");
	job_finish(first);
	run_job(JOB(.workers = 1, .servers = 1, .body = restore_and_save_again));
}

static void hide_the_disk_from_server_1(struct process *self)
{
	if (self->rank == 1)
		use_a_private_disk(self);
}

static void use_a_folder_that_is_not_shared(struct process *self)
{
	struct state state = open_state(self->node);

	CHECK_FAILS(save_state(&state, 2), -EXDEV, "server 1");
	CHECK_FAILS(kvl_restore(self->node, in_scratch("run"), NULL, NULL), -EXDEV, "server 1");
	check_state(&state, 2);
}

TEST_ON(ON_HOST, servers_with_no_shared_disk_say_so_and_lose_nothing)
{
	make_scratch();
	if (!may_mount())
		SKIP("making mount namespaces is not permitted");
	run_job(JOB(.workers = 1, .servers = 2, .body = save_once));
	job_finish(start_with_servers(
		JOB(.workers = 2, .servers = 2, .body = use_a_folder_that_is_not_shared),
		PROCESS(.before_open = hide_the_disk_from_server_1)));
	run_job(JOB(.workers = 1, .servers = 1, .body = restore_and_save_again));
}

static void save_until_a_server_dies(struct process *self)
{
	struct state state = open_state(self->node);

	CHECK_OK(save_state(&state, 1));
	set_state(&state, 2);
	ask_for_stop(self);
	CHECK_FAILS(kvl_save(self->node, in_scratch("run"), NULL, 0), -ECONNRESET, "server 1");
}

TEST_ON(ON_HOST, a_server_killed_during_a_save_leaves_the_last_checkpoint)
{
	make_scratch();

	struct job *job = job_start(JOB(.workers = 1, .servers = 2, .end_status = -ECONNRESET,
					.body = save_until_a_server_dies));
	struct process *victim = job_process(job, KVL_ROLE_SERVER, 1);

	stop_when_asked(victim);
	job_await_condition(job, exists_in_scratch, "run/checkpoint-000002", "the draft");
	process_kill(victim);
	job_finish(job);
	run_job(JOB(.workers = 1, .servers = 3, .body = restore_and_save_again));
}
