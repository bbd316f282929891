/* Over RDMA, large transfers need no CPU at the other end. */
#include <sys/mman.h>

#include "support.h"

#define VALUE_BYTES (16 * MIB)

static void pull_from_stopped_server(struct process *self)
{
	kvl_key *key = declare_words(self, "model", VALUE_BYTES, KVL_MODE_SYNC);
	uint32_t *dst = alloc_words(self, VALUE_BYTES, 0);

	CHECK_OK(kvl_push(key, alloc_words(self, VALUE_BYTES, 3), VALUE_BYTES, NULL));
	job_post(self->job, "pushed");
	job_await(self->job, "stopped", 1);
	CHECK_OK(kvl_pull(key, dst, VALUE_BYTES, NULL));
	check_words(dst, VALUE_BYTES, 3);
	job_post(self->job, "moved");
}

static void move_while_stopped(struct process *stopped)
{
	job_post(stopped->job, "stopped");
	job_await(stopped->job, "moved", 1);
	CHECK_CONTAINS(first_line_of(formatted("/proc/%d/stat", stopped->pid)), ") T ");
	note("%zu MiB moved while %s was stopped", VALUE_BYTES / MIB, name_of(stopped));
	process_continue(stopped);
	job_finish(stopped->job);
}

TEST(a_large_pull_completes_while_the_server_is_stopped)
{
	struct job *job =
		job_start(JOB(.workers = 1, .servers = 1, .body = pull_from_stopped_server));
	struct process *server = job_process(job, KVL_ROLE_SERVER, 0);

	job_await(job, "pushed", 1);
	process_stop(server);
	move_while_stopped(server);
}

static void push_with_stopped_worker(struct process *self)
{
	kvl_key *key = declare_words(self, "model", VALUE_BYTES, KVL_MODE_SYNC);
	uint32_t *words = (uint32_t *)self->argument;

	if (self->rank == 0) {
		CHECK_OK(kvl_register(self->node, words, VALUE_BYTES, 0));
		CHECK_OK(kvl_push(key, words, VALUE_BYTES, NULL));
		return;
	}
	words = alloc_words(self, VALUE_BYTES, 2);
	job_await(self->job, "stopped", 1);
	CHECK_OK(kvl_pushpull(key, words, words, VALUE_BYTES, NULL));
	check_words(words, VALUE_BYTES, 5 + 2);
	job_post(self->job, "moved");
}

/* The test fills the worker's buffer after stopping it, so a right sum was read after the stop. */
TEST(a_large_push_is_applied_while_its_worker_is_stopped)
{
	uint32_t *shared =
		mmap(NULL, VALUE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct job *job =
		job_start(JOB(.workers = 2, .servers = 1, .options = "lanes=1 stall_warning=0.2",
			      .body = push_with_stopped_worker, .argument = shared));
	struct process *worker = job_process(job, KVL_ROLE_WORKER, 0);

	process_await_log(job_process(job, KVL_ROLE_SCHEDULER, 0), "a push of key \"model\"");
	process_stop(worker);
	fill_words(shared, VALUE_BYTES, 5);
	move_while_stopped(worker);
	CHECK_OK(munmap(shared, VALUE_BYTES));
}
