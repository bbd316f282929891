#include "launch.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include "blame.h"
#include "culprit.h"
#include "descendants.h"
#include "supervisor.h"
#include "support/command.h"
#include "support/process.h"
#include "sync.h"

/* How long an interrupted launcher waits for its reader to take the rest of the output. */
enum { FLUSH_SECONDS = 1 };

struct outcome {
	int status;
	bool worth_restarting;
};

/*
 * Should this machine's agent be killed, its orphans come to us. Children from before an exec, as
 * in `monitor & exec kvlane run`, couldn't be told from them, so with those we adopt nothing.
 */
static bool adopt_orphans(void)
{
	siginfo_t child;

	return waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) < 0 &&
	       !prctl(PR_SET_CHILD_SUBREAPER, 1);
}

/* A first attempt that never got going has a cause that another would meet too. */
static bool got_going(const struct job *job)
{
	for (int i = 0; i < job->count; i++)
		if (!job->processes[i].pid || job->processes[i].start_errno)
			return job->attempt > 1;
	return true;
}

static struct outcome conclude(const struct job *job, const struct relay *relay)
{
	int status = blame(job, relay_tails(relay));
	int error = relay_error(relay);

	if (status)
		return (struct outcome){status, got_going(job) && error != EPIPE};
	if (error && error != EPIPE) {
		kvi_error_set("some of the job's output was lost: %s", strerror(error));
		return (struct outcome){runtime_error(job->plan->program), false};
	}
	return (struct outcome){error ? EXIT_SIGNALLED + SIGPIPE : EXIT_SUCCESS, false};
}

static struct outcome run_job(struct job *job, bool adopting)
{
	struct outcome outcome = {0};
	struct relay *relay;

	if (relay_new(&relay, job))
		return (struct outcome){runtime_error(job->plan->program), false};
	int signal_fd = take_signals();
	int stop_signal = signal_fd < 0 ? signal_fd : supervise(job, relay, signal_fd);

	if (adopting && site_is_local(job->sites) && WIFSIGNALED(job->sites->process.wait_status))
		descendants_kill();
	/* With the job gone, a signal may end us the usual way, even while a write blocks. */
	close_fd(&signal_fd);
	signal(SIGPIPE, SIG_IGN);
	restore_process();

	if (stop_signal < 0) {
		relay_free(relay);
		return (struct outcome){runtime_error(job->plan->program), false};
	}
	if (relay_finish(relay, stop_signal ? FLUSH_SECONDS : 0)) {
		outcome = conclude(job, relay);
		relay_free(relay);
	} else if (job->preempted && first_failure(job)) {
		outcome.status = EXIT_FAILURE;
	}

	/* A shell leaves its loop or script on ^C only if the command died of it. */
	if (stop_signal == SIGINT)
		raise(SIGINT);
	if (job->preempted && signal_preempts(stop_signal))
		return (struct outcome){blame_preemption(job, outcome.status, stop_signal), false};
	if (stop_signal)
		return (struct outcome){outcome.status && !job->preempted
						? outcome.status
						: EXIT_SIGNALLED + stop_signal,
					false};
	return outcome;
}

static struct outcome attempt_job(const struct plan *plan, int attempt, bool adopting)
{
	struct outcome outcome = {0};
	struct job job;

	raise_file_limit();
	if (job_init(&job, plan, attempt) ||
	    (plan->sync_dir && attempt == 1 && sync_directory(&job)))
		outcome.status = runtime_error(plan->program);
	else
		outcome = run_job(&job, adopting);
	job_destroy(&job);
	return outcome;
}

int launch(const struct plan *plan)
{
	bool adopting = adopt_orphans();

	fill_standard_fds();
	for (int attempt = 1;; attempt++) {
		struct outcome outcome = attempt_job(plan, attempt, adopting);

		if (!outcome.worth_restarting || attempt > plan->restarts)
			return outcome.status;
		fprintf(stderr, "%s: restarting the job (restart %d of %d)\n", plan->program,
			attempt, plan->restarts);
	}
}
