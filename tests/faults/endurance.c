/* A job stays the same size over many requests, and then takes no CPU to idle or to wait. */
#include <glob.h>

#include "support.h"

enum { WORKERS = 2, NODES = WORKERS + 2, WINDOW = 50, WARM_UP = 1000, SUM_BYTES = 4096 };

/* A guest's CPU is emulated. */
static uint32_t requests_each(void)
{
	return (test_is_on(ON_RDMA) ? 20000 : 1000000) / WORKERS;
}

static unsigned rest_seconds(void)
{
	return test_is_on(ON_RDMA) ? 4 : 10;
}

static void count_up(struct process *self, kvl_key *counter, uint32_t times)
{
	static const uint32_t one = 1;
	kvl_request requests[WINDOW];

	for (uint32_t i = 0; i < times + WINDOW; i++) {
		if (i >= WINDOW)
			CHECK_OK(kvl_wait(self->node, requests[i % WINDOW], -1));
		if (i < times)
			CHECK_OK(kvl_push(counter, &one, sizeof(one), &requests[i % WINDOW]));
	}
}

/* On a pipe, since job_await polls, which would count as this process's CPU time. */
static void rest(struct process *self)
{
	const int(*pipes)[2] = self->argument;
	char byte;

	job_post(self->job, "resting");
	CHECK_EQ(read(pipes[self->rank][0], &byte, 1), 1);
}

static void work_idle_and_wait(struct process *self)
{
	kvl_key *sum = declare_words(self, "sum", SUM_BYTES, KVL_MODE_SYNC), *counter;
	uint32_t *words = alloc_words(self, SUM_BYTES, (uint32_t)self->rank + 1), total;
	kvl_request round;

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "counter", .count = 1, .dtype = KVL_I32,
				     .mode = KVL_MODE_ASYNC, .update = KVL_UPDATE_ADD),
			     &counter));
	count_up(self, counter, WARM_UP);
	rest(self);
	count_up(self, counter, requests_each());
	rest(self);
	CHECK_OK(kvl_pushpull(sum, words, words, SUM_BYTES, &round));
	job_post(self->job, "waiting");
	CHECK_OK(kvl_wait(self->node, round, -1));
	check_words(words, SUM_BYTES, step_of_sum(self));
	CHECK_OK(kvl_pull(counter, &total, sizeof(total), NULL));
	CHECK_EQ(total, WORKERS * (WARM_UP + requests_each()));
}

static size_t descriptors_of(const struct process *process)
{
	glob_t found;

	CHECK_OK(glob(formatted("/proc/%d/fd/*", process->pid), 0, NULL, &found));

	size_t count = found.gl_pathc;

	globfree(&found);
	return count;
}

static void check_cpu_while(const struct job *job, const char *doing)
{
	double before[NODES], most = 0;

	for (int i = 0; i < NODES; i++)
		before[i] = cpu_ms_of(&job->processes[i]);
	sleep(rest_seconds());
	for (int i = 0; i < NODES; i++) {
		double percent = (cpu_ms_of(&job->processes[i]) - before[i]) / 10 / rest_seconds();

		most = percent > most ? percent : most;
	}
	note("%s, the busiest process took %.3f%% of a CPU", doing, most);
	CHECK_BETWEEN(most, 0, 2);
}

static void wake(const int pipe_ends[2])
{
	CHECK_EQ(write(pipe_ends[1], "", 1), 1);
}

TEST(many_requests_leave_memory_flat_and_waiting_takes_no_cpu)
{
	int pipes[WORKERS][2];
	size_t descriptors[NODES];
	long kib[NODES];

	for (int rank = 0; rank < WORKERS; rank++)
		CHECK_OK(pipe(pipes[rank]));

	/* The warm-up touches all of such small rings. Polling is on even on a crowded host. */
	struct job *job = job_start(
		JOB(.workers = WORKERS, .servers = 1, .options = "ring_bytes=16K spin_us=100",
		    .body = work_idle_and_wait, .argument = pipes, .hang_seconds = 400));

	job_await(job, "resting", WORKERS);
	for (int i = 0; i < NODES; i++) {
		descriptors[i] = descriptors_of(&job->processes[i]);
		kib[i] = process_status_kib(job->processes[i].pid, "RssAnon");
	}
	wake(pipes[0]);
	wake(pipes[1]);
	job_await(job, "resting", 2 * WORKERS);
	for (int i = 0; i < NODES; i++) {
		long grown = process_status_kib(job->processes[i].pid, "RssAnon") - kib[i];

		note("%s grew by %ld KiB", name_of(&job->processes[i]), grown);
		CHECK(grown < 512);
		CHECK_EQ(descriptors_of(&job->processes[i]), descriptors[i]);
	}
	check_cpu_while(job, "idle");
	wake(pipes[0]);
	job_await(job, "waiting", 1); /* the work of getting there isn't waiting */
	check_cpu_while(job, "in a round that waits for worker 1");
	wake(pipes[1]);
	job_finish(job);
	for (int i = 0; i < 2 * WORKERS; i++)
		close(pipes[i / 2][i % 2]);
}
