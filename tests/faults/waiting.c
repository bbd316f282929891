/* A job that waits says for whom, uses no CPU, and goes on afterwards. */
#include <time.h>

#include "support.h"

static void barrier(struct process *self)
{
	CHECK_OK(kvl_barrier(self->node));
}

static void late_for_barrier(struct process *self)
{
	if (self->rank == 1)
		job_await(self->job, "logged", 1);
	barrier(self);
}

/* Both a waiting worker and the scheduler must log `report`. */
static struct job *stall(process_function *body, const char *report)
{
	struct job *job = job_start(
		JOB(.workers = 2, .servers = 1, .options = "stall_warning=0.1", .body = body));

	process_await_log(job_process(job, KVL_ROLE_WORKER, 0), report);
	process_await_log(job_process(job, KVL_ROLE_SCHEDULER, 0), report);
	return job;
}

static void release(struct job *job)
{
	job_post(job, "logged");
	job_finish(job);
}

TEST_ON(ON_SHM, a_stalled_barrier_logs_who_is_missing)
{
	release(stall(late_for_barrier, "s for worker 1; in it: worker 0"));
}

static void push_and_barrier_in_either_order(struct process *self)
{
	kvl_key *key = declare_words(self, "gradient", MIB, KVL_MODE_SYNC);
	kvl_request request = 0;

	if (self->rank == 0) {
		CHECK_OK(kvl_push(key, NULL, MIB, &request));
		job_await(self->job, "logged", 1);
	}
	barrier(self);
	CHECK_OK(request ? kvl_wait(self->node, request, -1) : kvl_push(key, NULL, MIB, NULL));
}

TEST(a_stalled_round_logs_who_is_missing_and_where_it_is)
{
	struct job *job = stall(push_and_barrier_in_either_order, "is in a barrier");
	struct process *waiting = job_process(job, KVL_ROLE_WORKER, 0);

	CHECK_LOGGED(waiting, "a push of key \"gradient\" has waited");
	CHECK_LOGGED(waiting, name_of(job_process(job, KVL_ROLE_WORKER, 1)));
	release(job);
}

static void pull_before_the_set(struct process *self)
{
	float value = (float)self->rank;
	kvl_key *key;

	CHECK_OK(kvl_declare(self->node,
			     KVL_KEY(.name = "weights", .count = 1, .flags = KVL_KEY_NEEDS_INIT),
			     &key));
	if (self->rank == 1) {
		job_await(self->job, "logged", 1);
		CHECK_OK(kvl_set(key, &value, sizeof(value), NULL));
	}
	CHECK_OK(kvl_pull(key, &value, sizeof(value), NULL));
	CHECK(value == 1);
}

TEST(a_key_that_awaits_its_first_value_is_logged)
{
	struct job *job = stall(pull_before_the_set, "for its first set (KVL_KEY_NEEDS_INIT)");

	CHECK_LOGGED(job_process(job, KVL_ROLE_WORKER, 0), "a pull of key \"weights\"");
	release(job);
}

/* Worker 0 waits in a round, worker 1 in a barrier with a push pending, worker 2 on a pipe. */
static void idle_between_sums(struct process *self)
{
	const int *pipe_ends = self->argument;
	kvl_key *key = declare_words(self, "late", MIB, KVL_MODE_SYNC);
	kvl_request request = 0;
	char byte;

	sum_once(self);
	job_post(self->job, "idle");
	if (self->rank == 2)
		CHECK_EQ(read(pipe_ends[0], &byte, 1), 1);
	CHECK_OK(kvl_push(key, NULL, MIB, self->rank == 1 ? &request : NULL));
	barrier(self);
	if (request)
		CHECK_OK(kvl_wait(self->node, request, -1));
	sum_once(self);
}

static struct job *start_idling(int pipe_ends[2], const char *options)
{
	CHECK_OK(pipe(pipe_ends));

	struct job *job = job_start(JOB(.workers = 3, .servers = 1, .options = options,
					.body = idle_between_sums, .argument = pipe_ends));

	job_await(job, "idle", 3);
	return job;
}

static void finish_idling(struct job *job, const int pipe_ends[2])
{
	CHECK_EQ(write(pipe_ends[1], "", 1), 1);
	job_finish(job);
	close(pipe_ends[0]);
	close(pipe_ends[1]);
}

struct activity {
	long sleeps;
	double cpu_ms;
};

static struct activity activity_of(const struct job *job)
{
	struct activity total = {0};

	for (int i = 0; i < job->process_count; i++) {
		pid_t threads[MAX_THREADS];

		total.cpu_ms += cpu_ms_of(&job->processes[i]);
		for (int count = threads_of(&job->processes[i], threads); count-- > 0;)
			total.sleeps +=
				process_status_kib(threads[count], "voluntary_ctxt_switches");
	}
	return total;
}

TEST(an_idle_job_sleeps)
{
	int pipe_ends[2];
	struct job *job = start_idling(pipe_ends, "spin_us=100"); /* also on a crowded host */

	usleep(200000);

	struct activity before = activity_of(job);

	sleep(1);

	struct activity after = activity_of(job);

	note("five idle processes, in a second: %ld wake-ups, %.2f ms of CPU",
	     after.sleeps - before.sleeps, after.cpu_ms - before.cpu_ms);
	CHECK_BETWEEN(after.sleeps - before.sleeps, 0, 80);
	CHECK_BETWEEN(after.cpu_ms - before.cpu_ms, 0, 100);
	finish_idling(job, pipe_ends);
}

TEST(a_whole_job_survives_a_stop_longer_than_peer_timeout)
{
	const unsigned timeout = test_is_on(ON_RDMA) ? 4 : 2;
	int pipe_ends[2];
	struct job *job = start_idling(pipe_ends, formatted("peer_timeout=%u", timeout));

	for (int i = 0; i < job->process_count; i++)
		process_stop(&job->processes[i]);
	usleep(timeout * 1100000);
	for (int i = 0; i < job->process_count; i++) {
		process_continue(&job->processes[i]);
		usleep(20000); /* for each to find the later ones still silent */
	}
	finish_idling(job, pipe_ends);
}
