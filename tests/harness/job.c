/* Starts a test's processes, signals them, and collects them. */
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "internal.h"

/* An emulated guest can need minutes for what takes a host a second. */
enum { DEFAULT_HANG_SECONDS = 120, RDMA_HANG_SECONDS = 480 };
#define MAPPED_BYTES (JOB_SHARED_BYTES + MAX_COUNTERS * sizeof(struct counter))

static struct job *newest_job;
static bool forked;

bool in_test_process(void)
{
	return !forked;
}

void test_leave_runner(void)
{
	/* cmocka's handlers would go on with the next test in this process. */
	static const int caught[] = {SIGFPE, SIGILL, SIGSEGV, SIGBUS, SIGSYS};

	for (size_t i = 0; i < sizeof(caught) / sizeof(*caught); i++)
		signal(caught[i], SIG_DFL);
	forked = true;
}

/* A bound socket that doesn't listen keeps others off the port, but not the scheduler. */
static void reserve_port(struct job *job)
{
	struct sockaddr_in address = {.sin_family = AF_INET,
				      .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	socklen_t size = sizeof(address);
	int on = 1;

	job->port_fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	CHECK_OK(setsockopt(job->port_fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)));
	CHECK_OK(bind(job->port_fd, (struct sockaddr *)&address, size));
	CHECK_OK(getsockname(job->port_fd, (struct sockaddr *)&address, &size));
	job->port = ntohs(address.sin_port);
}

struct job *job_create(const struct job_plan *plan)
{
	char *shared =
		mmap(NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct job *job = calloc(1, sizeof(*job));

	CHECK(job && shared != MAP_FAILED);
	job->plan = *plan;
	if (!plan->hang_seconds)
		job->plan.hang_seconds =
			test_is_on(ON_RDMA) ? RDMA_HANG_SECONDS : DEFAULT_HANG_SECONDS;
	job->shared = shared;
	job->counters = (struct counter *)(shared + JOB_SHARED_BYTES);
	job->older = newest_job;
	newest_job = job;
	reserve_port(job);
	return job;
}

struct process *job_spawn(struct job *job, const struct process_plan *plan)
{
	CHECK(job->process_count < MAX_PROCESSES);

	struct process *process = &job->processes[job->process_count++];

	*process = (struct process){
		.job = job,
		.plan = *plan,
		.pid = getpid(), /* for the child to know its parent by */
		.rank = plan->rank,
		.argument = job->plan.argument,
		.log_fd = memfd_create("stderr", MFD_CLOEXEC),
		.ended = true,
	};
	if (!plan->role)
		process->plan.role = KVL_ROLE_WORKER;
	CHECK_OK(fcntl(process->log_fd, F_SETFL, O_APPEND));
	fflush(NULL);

	pid_t pid = fork();

	CHECK(pid >= 0);
	if (!pid)
		child_main(process);
	process->pid = pid;
	process->ended = false;
	return process;
}

void job_spawn_services(struct job *job)
{
	int status = job->plan.end_status;

	if (job->plan.servers)
		job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .end_status = status));
	for (int rank = 0; rank < job->plan.servers; rank++)
		job_spawn(job,
			  PROCESS(.role = KVL_ROLE_SERVER, .rank = rank, .end_status = status));
}

struct job *job_start(const struct job_plan *plan)
{
	struct job *job = job_create(plan);

	job_spawn_services(job);
	for (int rank = 0; rank < plan->workers; rank++)
		job_spawn(job, PROCESS(.rank = rank));
	return job;
}

void job_finish(struct job *job)
{
	for (int i = 0; i < job->process_count; i++)
		if (!job->processes[i].end_expected)
			process_finish(&job->processes[i]);
}

struct job *run_job(const struct job_plan *plan)
{
	struct job *job = job_start(plan);

	job_finish(job);
	return job;
}

struct process *job_process(struct job *job, enum kvl_role role, int rank)
{
	for (int i = job->process_count; i-- > 0;)
		if (job->processes[i].plan.role == role && job->processes[i].rank == rank)
			return &job->processes[i];
	FAIL("the job has no %s %d", role_name(role), rank);
}

static bool has_ended(void *subject)
{
	struct process *process = subject;

	/* Not an assignment: QEMU 7.2 gets a SETcc wrong if its store faults, as after a fork. */
	if (!process->ended && waitpid(process->pid, &process->wait_status, WNOHANG) > 0)
		process->ended = true;
	return process->ended;
}

static void check_end(const struct process *process)
{
	int status = process->wait_status;

	if (status)
		FAIL("%s %d %s %d", role_name(process->plan.role), process->rank,
		     WIFEXITED(status) ? "exited with" : "was killed by signal",
		     WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status));
}

void jobs_check_processes(void)
{
	for (struct job *job = newest_job; job; job = job->older)
		for (int i = 0; i < job->process_count; i++)
			if (has_ended(&job->processes[i]) && !job->processes[i].end_expected)
				check_end(&job->processes[i]);
}

void process_finish(struct process *process)
{
	char what[64];

	snprintf(what, sizeof(what), "the end of %s %d", role_name(process->plan.role),
		 process->rank);
	process->end_expected = true;
	job_await_condition(process->job, has_ended, process, what);
	check_end(process);
}

void process_kill(struct process *process)
{
	process->end_expected = true;
	if (process->ended)
		return;
	kill(process->pid, SIGKILL);
	waitpid(process->pid, &process->wait_status, 0);
	process->ended = true;
}

void process_stop(struct process *process)
{
	siginfo_t info;

	CHECK(!process->ended);
	CHECK_OK(kill(process->pid, SIGSTOP));
	CHECK_OK(waitid(P_PID, (id_t)process->pid, &info, WSTOPPED | WEXITED | WNOWAIT));
	CHECK_EQ(info.si_code, CLD_STOPPED);
}

void process_continue(struct process *process)
{
	CHECK(!process->ended);
	CHECK_OK(kill(process->pid, SIGCONT));
}

void jobs_print_logs(void)
{
	for (struct job *job = newest_job; job; job = job->older) {
		for (int i = 0; i < job->process_count; i++) {
			const struct process *process = &job->processes[i];

			for (const char *line = process_log(process); *line;) {
				size_t length = strcspn(line, "\n");

				note("[%s %d] %.*s", role_name(process->plan.role), process->rank,
				     (int)length, line);
				line += length + (line[length] == '\n');
			}
		}
	}
}

void jobs_close_descriptors(void)
{
	for (struct job *job = newest_job; job; job = job->older) {
		close(job->port_fd);
		for (int i = 0; i < job->process_count; i++)
			close(job->processes[i].log_fd);
	}
}

void jobs_destroy(void)
{
	while (newest_job) {
		struct job *job = newest_job;

		for (int i = 0; i < job->process_count; i++) {
			process_kill(&job->processes[i]);
			close(job->processes[i].log_fd);
		}
		close(job->port_fd);
		munmap(job->shared, MAPPED_BYTES);
		newest_job = job->older;
		free(job);
	}
}
