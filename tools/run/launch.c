#include "launch.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "blame.h"
#include "descendants.h"
#include "flags.h"
#include "supervisor.h"

/* How long an interrupted launcher waits for its reader to take the rest of the output. */
enum { FLUSH_SECONDS = 1 };

/* Otherwise one of the job's pipes could take the number of a closed stdout. */
static void fill_standard_fds(void)
{
	int fd;

	do
		fd = open("/dev/null", O_RDWR);
	while (fd >= 0 && fd <= STDERR_FILENO);
	if (fd >= 0)
		close(fd);
}

static void block_signals(sigset_t *signals)
{
	static const int taken[] = {SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGPIPE, SIGTSTP, SIGCONT};
	struct sigaction hangup;

	sigemptyset(signals);
	for (size_t i = 0; i < ARRAY_SIZE(taken); i++) {
		/* Had it been ignored, the job would inherit that. */
		signal(taken[i], SIG_DFL);
		sigaddset(signals, taken[i]);
	}
	/* Under nohup, the job is meant to outlive the terminal. */
	if (!sigaction(SIGHUP, NULL, &hangup) && hangup.sa_handler != SIG_IGN)
		sigaddset(signals, SIGHUP);
	sigprocmask(SIG_BLOCK, signals, NULL);
}

/*
 * Should the supervisor be killed, its orphans come to us. Children from before an exec, as in
 * `monitor & exec kvlane run`, couldn't be told from them, so with those we adopt nothing.
 */
static bool adopt_orphans(void)
{
	siginfo_t child;

	return waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) < 0 &&
	       !prctl(PR_SET_CHILD_SUBREAPER, 1);
}

/* Passes signals on until the supervisor ends. Returns the one that ended the job, or 0. */
static int await_supervisor(pid_t supervisor, const sigset_t *signals, int *wait_status)
{
	int stop_signal = 0;

	while (waitpid(supervisor, wait_status, WNOHANG) == 0) {
		int signal_number = sigwaitinfo(signals, NULL);

		if (signal_number < 0 || signal_number == SIGCHLD)
			continue;
		kill(supervisor, signal_number);
		if (signal_number == SIGTSTP)
			raise(SIGSTOP);
		else if (signal_number != SIGCONT && !stop_signal)
			stop_signal = signal_number;
	}
	return !stop_signal && WIFEXITED(*wait_status) ? WEXITSTATUS(*wait_status) : stop_signal;
}

/* With the job gone, a signal may end us the usual way, even while a write blocks. */
static void unblock_signals(const sigset_t *signals)
{
	signal(SIGPIPE, SIG_IGN);
	pthread_sigmask(SIG_UNBLOCK, signals, NULL);
}

static int conclude(const struct job *job, const struct relay *relay, int supervisor_status)
{
	int status = blame(job, relay_tails(relay));
	int error = relay_error(relay);

	if (status)
		return status;
	if (WIFSIGNALED(supervisor_status)) {
		kvi_error_set("the job failed: its supervisor was killed by signal %d",
			      WTERMSIG(supervisor_status));
		return runtime_error(job->plan->program);
	}
	if (error && error != EPIPE) {
		kvi_error_set("some of the job's output was lost: %s", strerror(error));
		return runtime_error(job->plan->program);
	}
	return error ? EXIT_SIGNALLED + SIGPIPE : EXIT_SUCCESS;
}

static int run_job(const struct job *job)
{
	struct relay *relay;
	sigset_t signals;
	int supervisor_status = 0, status = 0;

	block_signals(&signals);
	bool adopting = adopt_orphans();
	pid_t supervisor = supervisor_start(job, &signals);
	if (supervisor < 0)
		return runtime_error(job->plan->program);
	job_close_write_ends(job);
	if (relay_start(&relay, job)) {
		kill(supervisor, SIGTERM);
		waitpid(supervisor, NULL, 0);
		return runtime_error(job->plan->program);
	}

	int stop_signal = await_supervisor(supervisor, &signals, &supervisor_status);
	if (adopting && WIFSIGNALED(supervisor_status))
		descendants_kill();
	unblock_signals(&signals);
	if (relay_finish(relay, stop_signal ? FLUSH_SECONDS : 0)) {
		status = conclude(job, relay, supervisor_status);
		relay_free(relay);
	}

	/* A shell leaves its loop or script on ^C only if the command died of it. */
	if (stop_signal == SIGINT)
		raise(SIGINT);
	return stop_signal && !status ? EXIT_SIGNALLED + stop_signal : status;
}

int launch(const struct plan *plan)
{
	struct job job;

	fill_standard_fds();
	int status = job_init(&job, plan) || job_open_outputs(&job) ? runtime_error(plan->program)
								    : run_job(&job);
	job_destroy(&job);
	return status;
}

int launch_dry_run(const struct plan *plan)
{
	struct job job;
	int status = job_init(&job, plan) || job_print(&job) ? runtime_error(plan->program)
							     : EXIT_SUCCESS;

	job_destroy(&job);
	return status;
}
