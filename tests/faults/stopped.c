/* While a node is stopped, the work that doesn't need it goes on. */
#include <signal.h>

#include "support.h"

enum { PUSHES = 10 };

static kvl_key *declare_total(struct process *self, const char *name, size_t bytes)
{
	kvl_key *key;

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = name, .count = bytes / sizeof(uint32_t),
				     .dtype = KVL_I32, .mode = KVL_MODE_ASYNC,
				     .update = KVL_UPDATE_ADD),
			     &key));
	return key;
}

static bool is_stopped(void *subject)
{
	const struct process *process = subject;

	return strstr(first_line_of(formatted("/proc/%d/stat", process->pid)), ") T ");
}

/* Worker 0 is stopped with a pushpull of the same key under way, from memory that needs its CPU. */
static void add_beside_a_stopped_worker(struct process *self)
{
	const size_t bytes = 2 * MIB;
	kvl_key *key = declare_total(self, "total", bytes);
	uint32_t *ones = malloc(bytes), *total = alloc_words(self, bytes, 0);
	kvl_request request;

	CHECK(ones);
	fill_words(ones, bytes, 1);
	if (self->rank == 0) {
		CHECK_OK(kvl_pushpull(key, ones, total, bytes, &request));
		CHECK_OK(raise(SIGSTOP));
		CHECK_OK(kvl_wait(self->node, request, -1));
	} else {
		job_await(self->job, "stopped", 1);
		for (int i = 0; i < PUSHES; i++)
			CHECK_OK(kvl_pushpull(key, ones, total, bytes, NULL));
		job_post(self->job, "served");
	}
	CHECK_OK(kvl_barrier(self->node));
	CHECK_OK(kvl_pull(key, total, bytes, NULL));
	check_words(total, bytes, 1 + 2 * PUSHES);
	free(ones);
}

TEST(async_keys_are_served_while_a_worker_is_stopped)
{
	struct job *job = job_start(JOB(.workers = 3, .servers = 1, .options = "peer_timeout=0",
					.body = add_beside_a_stopped_worker));
	struct process *stopped = job_process(job, KVL_ROLE_WORKER, 0);

	job_await_condition(job, is_stopped, stopped, "worker 0 to stop");
	job_post(job, "stopped");
	job_await(job, "served", 2);
	process_continue(stopped);
	job_finish(job);
}

/* Keys too small for two stripes go to the servers in turn. */
static void sum_beside_a_stopped_server(struct process *self)
{
	const size_t bytes = 256 * KIB;
	kvl_key *served = declare_words(self, "on server 0", bytes, KVL_MODE_SYNC);
	kvl_key *held = declare_words(self, "on server 1", bytes, KVL_MODE_SYNC);
	const uint32_t own = (uint32_t)self->rank + 1;
	uint32_t *words = alloc_words(self, bytes, 0), *late = alloc_words(self, bytes, own);
	kvl_request request;

	job_post(self->job, "ready");
	job_await(self->job, "stopped", 1);
	CHECK_OK(kvl_pushpull(held, late, late, bytes, &request));
	for (uint32_t round = 1; round <= PUSHES; round++) {
		fill_words(words, bytes, round * own);
		CHECK_OK(kvl_pushpull(served, words, words, bytes, NULL));
		check_words(words, bytes, round * step_of_sum(self));
	}
	CHECK_OK(kvl_barrier(self->node));
	CHECK_EQ(kvl_wait(self->node, request, 0), -EAGAIN);
	job_post(self->job, "served");
	CHECK_OK(kvl_wait(self->node, request, -1));
	check_words(late, bytes, step_of_sum(self));
}

TEST(one_server_serves_its_keys_while_the_other_is_stopped)
{
	struct job *job =
		job_start(JOB(.workers = 2, .servers = 2, .options = "lanes=1 peer_timeout=0",
			      .body = sum_beside_a_stopped_server));
	struct process *stopped = job_process(job, KVL_ROLE_SERVER, 1);

	job_await(job, "ready", 2);
	process_stop(stopped);
	job_post(job, "stopped");
	job_await(job, "served", 2);
	process_continue(stopped);
	job_finish(job);
}
