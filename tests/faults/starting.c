/* Finding the scheduler, and starts that go wrong. No link is involved until they go right. */
#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <sys/stat.h>

#include "support.h"

static struct job *one_and_one(void)
{
	return job_create(JOB(.workers = 1, .servers = 1, .body = sum_once));
}

static void run_with(struct job *job, const char *options)
{
	job->plan.options = options;
	job_spawn_services(job);
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}

TEST_ON(ON_SHM, at_start_timeout_all_hear_who_is_missing)
{
	struct job *job =
		job_create(JOB(.workers = 2, .servers = 1, .options = "log=info stall_warning=0"));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .open_status = -ETIMEDOUT));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .open_status = -ETIMEDOUT));
	job_await_log(job, "has joined");

	struct process *worker =
		job_spawn(job, PROCESS(.options = "start_timeout=1", .open_status = -ETIMEDOUT));

	job_finish(job);
	for (int i = 0; i < job->process_count; i++) {
		CHECK_LOGGED(&job->processes[i], "(start_timeout): missing worker 1");
		CHECK_LOGGED(&job->processes[i], name_of(worker));
	}
}

TEST_ON(ON_SHM, a_node_without_a_scheduler_names_the_address)
{
	struct job *job = one_and_one();
	struct process *worker =
		job_spawn(job, PROCESS(.options = "start_timeout=0.2", .open_status = -ETIMEDOUT));

	job_finish(job);
	CHECK_LOGGED(worker, "start_timeout");
	CHECK_LOGGED(worker, formatted("127.0.0.1:%d: Connection refused", job->port));
}

TEST(roles_start_in_any_order_and_log_whom_they_wait_for)
{
	struct job *job = job_create(
		JOB(.workers = 2, .servers = 1, .options = "stall_warning=0.1", .body = sum_once));
	struct process *early = job_spawn(job, PROCESS(.rank = 1));

	process_await_log(early, "has found no scheduler");

	struct process *scheduler = job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));

	process_await_log(scheduler, "missing worker 0, with 1 of 2 workers joined");
	process_await_log(early, "missing server 0");
	job_spawn(job, PROCESS(.rank = 0));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER));
	job_finish(job);
}

TEST_ON(ON_TCP, the_scheduler_may_be_given_by_name)
{
	struct job *job = one_and_one();

	run_with(job, formatted("scheduler=localhost:%d", job->port));
}

static void give_port_by_variable(struct process *self)
{
	setenv("DMLC_PS_ROOT_PORT", formatted("%d", self->job->port), 1);
}

static bool has_ipv6_loopback(void)
{
	const struct sockaddr_in6 address = {AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
	int fd = socket(AF_INET6, SOCK_STREAM, 0);
	bool bound = bind(fd, (const struct sockaddr *)&address, sizeof(address)) == 0;

	close(fd);
	return bound;
}

TEST_ON(ON_TCP, the_scheduler_may_be_given_in_ipv6)
{
	if (!has_ipv6_loopback())
		SKIP("this machine has no ::1");

	struct job *job = one_and_one();

	job->plan.options = formatted("scheduler=[::1]:%d", job->port);
	job_spawn_services(job);
	job_spawn(job, PROCESS(.options = "scheduler=::1", .before_open = give_port_by_variable));
	job_finish(job);
}

static void garble_port(struct process *self)
{
	setenv("KVLANE_SCHEDULER", formatted("127.0.0.1:%dx", self->job->port), 1);
}

TEST_ON(ON_TCP, a_port_with_trailing_letters_names_its_variable)
{
	struct job *job = one_and_one();
	struct process *worker =
		job_spawn(job, PROCESS(.options = "-scheduler", .before_open = garble_port,
				       .open_status = -EINVAL));

	job_finish(job);
	CHECK_LOGGED(worker, formatted("KVLANE_SCHEDULER is \"127.0.0.1:%dx\"", job->port));
}

TEST_ON(ON_TCP, a_port_that_is_held_is_named)
{
	struct job *job = one_and_one();

	CHECK_OK(listen(job->port_fd, 1));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .open_status = -EADDRINUSE));
	job_spawn(job, PROCESS(.options = "servers=0", .open_status = -EADDRINUSE));
	job_finish(job);
	for (int i = 0; i < job->process_count; i++) {
		CHECK_LOGGED(&job->processes[i],
			     formatted("127.0.0.1:%d: Address already in use", job->port));
		CHECK_LOGGED(&job->processes[i], "choose another");
	}
}

TEST_ON(ON_TCP, twenty_jobs_in_a_row_use_the_same_ports)
{
	struct job *job = one_and_one();
	int lane_port = one_and_one()->port;

	for (int restart = 0; restart < 20; restart++)
		run_with(job, formatted("lanes=1 ports=%d", lane_port));
}

static void start_as_ps_lite_does(struct process *self)
{
	static const char *const roles[] = {"worker", "server", "scheduler"};

	setenv("DMLC_ROLE", roles[self->plan.role - KVL_ROLE_WORKER], 1);
	setenv("DMLC_PS_ROOT_URI", "127.0.0.1", 1);
	setenv("DMLC_NUM_WORKER", "2", 1);
	setenv("DMLC_NUM_SERVER", "1", 1);
	give_port_by_variable(self);
	CHECK_OK(kvl_open(&self->node, NULL));
	CHECK_EQ(kvl_node_role(self->node), self->plan.role);
	CHECK_EQ(kvl_num_workers(self->node), 2);
	if (self->plan.role == KVL_ROLE_WORKER)
		sum_once(self);
	CHECK_OK(kvl_close(self->node));
}

TEST_ON(ON_SHM, dmlc_variables_alone_start_a_job)
{
	static const enum kvl_role roles[] = {KVL_ROLE_WORKER, KVL_ROLE_WORKER, KVL_ROLE_SERVER,
					      KVL_ROLE_SCHEDULER};
	struct job *job = one_and_one();

	for (size_t i = 0; i < sizeof(roles) / sizeof(*roles); i++)
		job_spawn(job, PROCESS(.role = roles[i], .main = start_as_ps_lite_does));
	job_finish(job);
}

static void check_file_is_private(struct process *self)
{
	struct stat file;

	CHECK_OK(stat(self->argument, &file));
	CHECK_EQ(file.st_mode & 0777, 0600);
	sum_once(self);
}

/* Rank 1 comes first, and finds what an earlier job or mktemp has left. */
static void meet_by_file(bool stale)
{
	char path[] = "/tmp/kvlane-test.XXXXXX";
	int fd = mkstemp(path);
	struct job *job = job_create(
		JOB(.workers = 2, .body = check_file_is_private, .argument = path,
		    .options = formatted(
			    "-scheduler -token interface=lo stall_warning=0.05 rendezvous=%s",
			    path)));

	if (stale)
		dprintf(fd, "127.0.0.1:%d\nold token\n", job->port);
	close(fd);
	process_await_log(job_spawn(job, PROCESS(.rank = 1)), "has found no scheduler");
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
	CHECK_EQ(access(path, F_OK), -1);
}

TEST_ON(ON_TCP, a_rendezvous_file_gives_the_address_and_the_token)
{
	meet_by_file(false);
	meet_by_file(true);
}

TEST_ON(ON_TCP, a_slow_worker_hears_why_the_start_failed_and_not_that_the_server_is_gone)
{
	struct job *job = job_create(JOB(.workers = 2, .servers = 1, .options = "log=info"));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .open_status = -ECONNRESET));

	struct process *slow = job_spawn(job, PROCESS(.rank = 0, .open_status = -ECONNRESET));

	job_await_log(job, formatted("%s has joined", name_of(slow)));
	process_stop(slow);
	job_spawn(job, PROCESS(.rank = 1, .options = "trace=/dev/null/a", .open_status = -ENOTDIR));
	process_finish(
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .open_status = -ECONNRESET)));
	process_continue(slow);
	job_finish(job);
	CHECK_LOGGED(slow, "failed to start: trace: can't make folder");
}

static void spawn_and_stop(struct job *job, const struct process_plan *plan, const char *cue)
{
	struct process *process = job_spawn(job, plan);

	job_await_log(job, cue);
	process_stop(process);
}

static void stay_until_resumed(struct process *self)
{
	job_post(self->job, "in");
	job_await(self->job, "resumed", 1);
}

/* One node of each job is suspended for longer than its start_timeout, at another step. */
TEST_ON(ON_SHM, a_suspension_does_not_count_against_start_timeout)
{
	enum { SEEKING, JOINED, SCHEDULING, QUEUED, JOBS };
	const struct process_plan hasty = {.rank = 1, .options = "start_timeout=2"};
	struct job *jobs[JOBS];

	for (int i = 0; i < QUEUED; i++)
		jobs[i] = job_create(JOB(.workers = 2, .servers = 1, .body = sum_once,
					 .options = "log=info peer_timeout=0"));
	jobs[QUEUED] = job_start(JOB(.workers = 2, .servers = 1, .body = stay_until_resumed,
				     .options = "max_workers=2 stall_warning=0.1 peer_timeout=0"));
	spawn_and_stop(jobs[SEEKING], &hasty, "waits for the scheduler");
	job_spawn(jobs[JOINED], PROCESS(.role = KVL_ROLE_SCHEDULER));
	process_await_log(jobs[JOINED]->processes, "listening on");
	spawn_and_stop(jobs[JOINED], &hasty, "worker 1 (");
	spawn_and_stop(jobs[SCHEDULING],
		       PROCESS(.role = KVL_ROLE_SCHEDULER, .options = hasty.options),
		       "listening on");
	job_await(jobs[QUEUED], "in", 2);
	spawn_and_stop(jobs[QUEUED], &hasty, "for a place");
	poll(NULL, 0, 3100); /* past the second that a node gives the scheduler, too */

	for (int i = 0; i < JOBS; i++)
		process_continue(&jobs[i]->processes[jobs[i]->process_count - 1]);
	poll(NULL, 0, 100);
	process_kill(&jobs[QUEUED]->processes[3]);
	job_await(jobs[QUEUED], "in", 3);
	job_post(jobs[QUEUED], "resumed");
	job_spawn(jobs[SEEKING], PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(jobs[SCHEDULING], PROCESS(.rank = 1));
	for (int i = 0; i < QUEUED; i++) {
		job_spawn(jobs[i], PROCESS(.role = KVL_ROLE_SERVER));
		job_spawn(jobs[i], PROCESS(.rank = 0));
	}
	for (int i = 0; i < JOBS; i++)
		job_finish(jobs[i]);
}

static void take_odd_host_name(struct process *self)
{
	const char *name = self->argument;

	CHECK_OK(unshare(CLONE_NEWUTS));
	CHECK_OK(sethostname(name, strlen(name)));
}

TEST_ON(ON_SHM, a_host_may_have_any_name)
{
	static const char *const names[] = {
		"node1\r", "caf\xe9", "two words\n", "",
		"a-name-of-64-bytes-whose-last-character-is-cut-through-the-mid\xc3\xa9"};

	if (unshare(CLONE_NEWUTS))
		SKIP("making a UTS namespace is not permitted");
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++) {
		struct job *job =
			job_create(JOB(.workers = 2, .body = sum_once, .argument = names[i]));

		for (int rank = 0; rank < 2; rank++)
			job_spawn(job, PROCESS(.rank = rank, .before_open = take_odd_host_name));
		job_finish(job);
	}
}
