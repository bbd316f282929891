#include "supervisor.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "descendants.h"

#define SETTLE_TIME (250 * MILLISECOND)
#define REPORT_TIME SECOND
#define STOP_TIME (3 * SECOND)

enum phase {
	RUNNING,
	SETTLING,  /* every command succeeded; what they left behind has a moment to finish */
	REPORTING, /* one failed; the others have a moment to say what they saw */
	STOPPING,  /* all have been asked to end, and will be killed */
};

struct supervisor {
	const struct job *job;
	enum phase phase;
	uint64_t deadline;       /* of the phase */
	int commands, built_ins; /* still running */
	int failures;
	int ready_pipe[2];
	bool assembled;
	int stop_signal;
};

static bool redirect(const struct supervisor *supervisor, const struct process *process)
{
	/* Several readers of one input would each get arbitrary pieces of it. */
	if (process->role != KVL_ROLE_WORKER || process->rank != 0) {
		int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);

		if (nothing < 0 || dup2(nothing, STDIN_FILENO) < 0)
			return false;
	}
	if (dup2(process->write_fds[CHANNEL_OUT], STDOUT_FILENO) < 0 ||
	    dup2(process->write_fds[CHANNEL_ERR], STDERR_FILENO) < 0)
		return false;
	if (process->built_in && process->role == KVL_ROLE_SCHEDULER)
		return dup2(supervisor->ready_pipe[1], READY_FD) >= 0 &&
		       !fcntl(READY_FD, F_SETFD, 0);
	return true;
}

static _Noreturn void become(const struct supervisor *supervisor, struct process *process,
			     pid_t parent)
{
	const struct job *job = supervisor->job;
	char *const *command = job_command(job, process);
	sigset_t none;

	/* For when launcher and supervisor are killed together. */
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (getppid() != parent)
		_exit(EXIT_FAILURE);
	/* A script's `kill 0` then reaches only its own children. */
	setpgid(0, 0);

	if (redirect(supervisor, process) && !job_export(job, process)) {
		setrlimit(RLIMIT_NOFILE, &job->file_limit);
		sigemptyset(&none);
		sigprocmask(SIG_SETMASK, &none, NULL);
		execvp(process->built_in ? job->self : command[0], command);
	}
	process->start_errno = errno;
	_exit(EXIT_FAILURE);
}

static void enter(struct supervisor *supervisor, enum phase phase, uint64_t duration)
{
	supervisor->phase = phase;
	supervisor->deadline = deadline_after(clock_now(), duration);
}

static void stop(struct supervisor *supervisor, int signal_number)
{
	const struct process *first = &supervisor->job->processes[0];

	/*
	 * Other signals wait for a main thread to run, and meanwhile the scheduler's own thread
	 * would warn of each node that goes away.
	 */
	if (!supervisor->assembled && first->built_in && first->pid && !first->ended) {
		descendants_signal(SIGSTOP);
		kill(first->pid, SIGKILL);
	}
	descendants_signal(signal_number);
	enter(supervisor, STOPPING, STOP_TIME);
}

static void note_failure(struct supervisor *supervisor, struct process *process)
{
	if (supervisor->phase == STOPPING)
		return;
	process->failure_order = ++supervisor->failures;
	if (process->start_errno)
		stop(supervisor, SIGTERM);
	else if (supervisor->phase != REPORTING)
		enter(supervisor, REPORTING, REPORT_TIME);
}

static int *running_count(struct supervisor *supervisor, const struct process *process)
{
	return process->built_in ? &supervisor->built_ins : &supervisor->commands;
}

static void start_all(struct supervisor *supervisor)
{
	const struct job *job = supervisor->job;
	pid_t self = getpid();

	for (int i = 0; i < job->count && supervisor->phase == RUNNING; i++) {
		struct process *process = &job->processes[i];
		pid_t pid = fork();

		if (pid == 0)
			become(supervisor, process, self);
		if (pid < 0) {
			process->start_errno = errno;
			note_failure(supervisor, process);
		} else {
			process->pid = pid;
			++*running_count(supervisor, process);
		}
	}
	job_close_write_ends(job);
}

static void note_end(struct supervisor *supervisor, pid_t pid, int wait_status)
{
	for (int i = 0; i < supervisor->job->count; i++) {
		struct process *process = &supervisor->job->processes[i];

		/* An orphan that we inherit may have the pid of a process that ended long ago. */
		if (process->pid != pid || process->ended)
			continue;
		process->ended = true;
		process->wait_status = wait_status;
		--*running_count(supervisor, process);
		if (wait_status)
			note_failure(supervisor, process);
	}
}

/* Returns whether any child is left. */
static bool reap(struct supervisor *supervisor)
{
	int wait_status;
	pid_t pid;

	while ((pid = waitpid(-1, &wait_status, WNOHANG)) > 0)
		note_end(supervisor, pid, wait_status);
	return pid == 0;
}

/*
 * The built-in roles of a job that assembled end by themselves, and their status tells whether the
 * workers closed. If the workers never joined, they would wait for them in vain.
 */
static bool awaits_built_ins(struct supervisor *supervisor)
{
	char ready;

	if (read(supervisor->ready_pipe[0], &ready, 1) == 1)
		supervisor->assembled = true;
	return supervisor->assembled && supervisor->built_ins;
}

/* Returns false when the time for asking is over. */
static bool advance(struct supervisor *supervisor)
{
	bool expired = clock_now() >= supervisor->deadline;

	switch (supervisor->phase) {
	case RUNNING:
		if (!supervisor->commands && !awaits_built_ins(supervisor))
			enter(supervisor, SETTLING, SETTLE_TIME);
		break;
	case SETTLING:
		/* A quick worker can be gone before the scheduler has said that it joined. */
		if (awaits_built_ins(supervisor))
			enter(supervisor, RUNNING, 0);
		else if (expired)
			stop(supervisor, SIGTERM);
		break;
	case REPORTING:
		if (expired)
			stop(supervisor, SIGTERM);
		break;
	case STOPPING:
		return !expired;
	}
	return true;
}

static void await_signal(struct supervisor *supervisor, const sigset_t *signals)
{
	int wait_ms = milliseconds_until(supervisor->deadline);
	struct timespec timeout = {wait_ms / 1000, wait_ms % 1000 * (long)MILLISECOND};
	int signal_number = sigtimedwait(signals, NULL, wait_ms < 0 ? NULL : &timeout);

	if (signal_number < 0 || signal_number == SIGCHLD || supervisor->phase == STOPPING)
		return;
	if (signal_number == SIGTSTP || signal_number == SIGCONT) {
		descendants_signal(signal_number == SIGTSTP ? SIGSTOP : SIGCONT);
		return;
	}
	supervisor->stop_signal = signal_number;
	/* Python, for one, ignores SIGPIPE. */
	stop(supervisor, signal_number == SIGPIPE ? SIGTERM : signal_number);
}

static int supervise(struct supervisor *supervisor, const sigset_t *signals, pid_t launcher)
{
	/* Out of the launcher's group, which the terminal and timeout(1) signal as a whole. */
	setsid();
	prctl(PR_SET_NAME, "kvl-supervisor");
	prctl(PR_SET_CHILD_SUBREAPER, 1);
	prctl(PR_SET_PDEATHSIG, SIGTERM);
	if (getppid() != launcher)
		return SIGTERM;

	job_close_read_ends(supervisor->job);
	start_all(supervisor);
	while (reap(supervisor) && advance(supervisor))
		await_signal(supervisor, signals);
	descendants_kill();
	return supervisor->stop_signal;
}

pid_t supervisor_start(const struct job *job, const sigset_t *signals)
{
	struct supervisor supervisor = {.job = job, .phase = RUNNING, .deadline = NEVER};
	pid_t launcher = getpid();

	if (pipe2(supervisor.ready_pipe, O_CLOEXEC | O_NONBLOCK))
		return kvi_fail_errno("can't make a pipe for the scheduler");
	pid_t pid = fork();
	if (pid == 0)
		_exit(supervise(&supervisor, signals, launcher));
	if (pid < 0)
		pid = kvi_fail_errno("can't start the supervisor");
	close(supervisor.ready_pipe[0]);
	close(supervisor.ready_pipe[1]);
	return pid;
}
