/* The right node is blamed, and only for a real fault. */
#include <fcntl.h>
#include <poll.h>

#include "cluster/job.h"
#include "node.h"
#include "server/lane.h"
#include "support.h"
#include "support/verdict.h"

static void await_failure(struct process *self)
{
	job_post(self->job, "waiting");
	CHECK_FAILS(kvl_barrier(self->node), -ECONNRESET, "worker 1 (");
}

static void await_kill(struct process *self)
{
	job_post(self->job, "waiting");
	job_await(self->job, "never", 1);
}

/* The scheduler finishes once every node has its verdict, or has had time to take it. */
static void check_scheduler_is_done(struct process *self)
{
	if (self->plan.role == KVL_ROLE_WORKER)
		await_failure(self);
	else
		CHECK_FAILS(kvl_serve(self->node), -ECONNRESET, "worker 1 (");
	CHECK(self->node->scheduler->finished);
	_exit(0);
}

static void exit_at_the_verdict(int servers)
{
	struct job *job = job_create(JOB(.workers = 3, .servers = servers, .body = await_failure,
					 .options = "peer_timeout=0"));

	if (servers) {
		job_spawn(job,
			  PROCESS(.role = KVL_ROLE_SCHEDULER, .body = check_scheduler_is_done));
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .end_status = -ECONNRESET));
	}
	job_spawn(job, PROCESS(.body = servers ? NULL : check_scheduler_is_done));

	struct process *culprit = job_spawn(job, PROCESS(.rank = 1, .body = await_kill));
	struct process *slow = job_spawn(job, PROCESS(.rank = 2));

	job_await(job, "waiting", 3);
	process_stop(slow);
	process_kill(culprit);
	process_finish(&job->processes[0]);
	process_continue(slow);
	job_finish(job);
}

TEST_ON(ON_SHM, the_schedulers_process_hears_of_a_failure_last)
{
	exit_at_the_verdict(1);
	exit_at_the_verdict(0);
}

static struct job_verdict verdict_at(int launcher)
{
	struct job_verdict verdict;

	CHECK(verdict_receive(launcher, &verdict));
	CHECK_EQ(verdict.status, VERDICT_STARTED);
	CHECK(verdict_receive(launcher, &verdict));
	return verdict;
}

static void abort_if_second(struct process *self)
{
	if (self->rank == 1)
		CHECK_OK(kvl_abort(self->node, "worker 0 is fine"));
	else
		await_failure(self);
}

TEST_ON(ON_SHM, the_launcher_gets_the_culprit_as_data)
{
	int launcher = verdict_listen();

	CHECK(launcher >= 0);
	for (int servers = 0; servers <= 1; servers++) {
		struct job *job = run_job(JOB(.workers = 2, .servers = servers,
					      .body = abort_if_second, .end_status = -ECONNRESET));
		struct job_verdict verdict = verdict_at(launcher);

		CHECK(verdict.from_scheduler);
		CHECK_EQ(verdict.port, job->port);
		CHECK_EQ(verdict.status, -ECONNRESET);
		CHECK_EQ(verdict.role, KVL_ROLE_WORKER);
		CHECK_EQ(verdict.rank, 1);
		CHECK_EQ(verdict.identity.pid, job_process(job, KVL_ROLE_WORKER, 1)->pid);
		CHECK_CONTAINS(verdict.message, "aborted: worker 0 is fine");
	}
	run_job(JOB(.workers = 2, .body = sum_once));

	struct job_verdict verdict = verdict_at(launcher);

	for (int closed = 0; closed < 2; closed++) {
		CHECK_EQ(verdict.status, VERDICT_CLOSED);
		CHECK(verdict_receive(launcher, &verdict));
	}
	CHECK_OK(verdict.status);
	unsetenv(VERDICT_VARIABLE);
	close(launcher);
}

#define SHORT_TIMEOUT "peer_timeout=2"
enum { PAST_THE_TIMEOUT_MS = 2700 };

static void hold_lane(struct lane *lane, void *job)
{
	(void)lane;
	job_post(job, "held");
	job_await(job, "declaring", 1);
	poll(NULL, 0, PAST_THE_TIMEOUT_MS);
}

static void keep_lane_busy(struct process *self)
{
	kvi_lane_call(self->node->server->lanes[0], hold_lane, self->job);
}

static void declare_at_busy_lane(struct process *self)
{
	job_await(self->job, "held", 1);
	job_post(self->job, "declaring");
	sum_once(self);
}

static struct job *start_with_busy_lane(void)
{
	struct job *job = job_create(JOB(.workers = 1, .servers = 1, .options = SHORT_TIMEOUT));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .body = keep_lane_busy));
	job_spawn(job, PROCESS(.body = declare_at_busy_lane));
	return job;
}

/* Worker 1's wait in the barrier is logged by itself, and by the scheduler in worker 0. */
static void wait_with_full_stderr(struct process *self)
{
	char filler[4096] = {0};
	int ends[2], log = dup(STDERR_FILENO);

	CHECK_OK(pipe2(ends, O_NONBLOCK));
	while (write(ends[1], filler, sizeof(filler)) > 0)
		continue;
	CHECK_OK(fcntl(ends[1], F_SETFL, 0));
	CHECK(dup2(ends[1], STDERR_FILENO) >= 0);
	((int *)self->job->shared)[self->rank] = ends[0];
	job_post(self->job, "full");
	if (self->rank == 0)
		job_await(self->job, "drained", 1);
	CHECK_OK(kvl_barrier(self->node));
	CHECK(dup2(log, STDERR_FILENO) >= 0);
}

static void drain_stderr(struct job *job, int rank)
{
	char text[1 << 16];
	int fd = open(formatted("/proc/%d/fd/%d", job_process(job, KVL_ROLE_WORKER, rank)->pid,
				((int *)job->shared)[rank]),
		      O_RDONLY);

	CHECK(fd >= 0 && read(fd, text, sizeof(text)) > 0);
	close(fd);
}

/* The jobs overlap, so that their waits do. */
TEST_ON(ON_SHM, neither_a_busy_lane_nor_a_full_stderr_makes_a_node_silent)
{
	struct job *busy = start_with_busy_lane();
	struct job *full = job_start(JOB(.workers = 2, .body = wait_with_full_stderr,
					 .options = SHORT_TIMEOUT " stall_warning=0.1"));

	job_await(full, "full", 2);
	poll(NULL, 0, PAST_THE_TIMEOUT_MS);
	drain_stderr(full, 0);
	drain_stderr(full, 1);
	job_post(full, "drained");
	job_finish(full);
	job_finish(busy);
}
