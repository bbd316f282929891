#include "blame.h"

#include <sys/wait.h>

#include "culprit.h"
#include "support/process.h"

static void print_tail(const struct tail *tail)
{
	fputs(tail->count ? ". Its last lines:\n" : ", and printed nothing\n", stderr);
	for (size_t i = tail->count - min_u64(tail->count, TAIL_LINES); i < tail->count; i++)
		fprintf(stderr, "    %s\n", tail->lines[i % TAIL_LINES]);
}

static void print_place(const struct process *process)
{
	if (!site_is_local(process->site))
		fprintf(stderr, " on %s", site_name(process->site));
}

static void print_process(const struct job *job, const char *verdict, const struct process *process)
{
	fprintf(stderr, "%s: %s: %s (pid %d", job->plan->program, verdict, process->name,
		process->pid);
	print_place(process);
	fputc(')', stderr);
}

static int report_no_start(const struct job *job, const struct process *process)
{
	const char *command = process->built_in ? "kvlane" : job->plan->command[0];

	if (process->wrap)
		command = process->wrap->command.items[0];
	fprintf(stderr, "%s: can't run '%s' as %s", job->plan->program, command, process->name);
	print_place(process);
	fprintf(stderr, ": %s%s\n", strerror(process->start_errno),
		process->start_errno == EMFILE ? "; raise the hard limit of ulimit -n" : "");
	if (process->start_errno == ENOENT && strchr(command, ' '))
		fputs("No shell splits the command: drop its quotes, or put `sh -c` before it.\n",
		      stderr);
	return process->start_errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANT_RUN;
}

static int report_end(const struct job *job, const char *verdict, const struct process *process,
		      const struct tail *tail)
{
	int ending = process->wait_status;

	print_process(job, verdict, process);
	if (WIFSIGNALED(ending))
		fprintf(stderr, " was killed by signal %d (%s)", WTERMSIG(ending),
			strsignal(WTERMSIG(ending)));
	else
		fprintf(stderr, " exited with status %d", WEXITSTATUS(ending));
	print_tail(tail);
	if (process->core_note)
		fprintf(stderr, "%s\n", process->core_note);
	return WIFSIGNALED(ending) ? EXIT_SIGNALLED + WTERMSIG(ending) : WEXITSTATUS(ending);
}

/* For a culprit whose own end says nothing: it exited with 0, or we had to stop it. */
static int report_verdict(const struct job *job, const struct process *accused,
			  const struct tail *tails)
{
	fprintf(stderr, "%s: the job failed: %s", job->plan->program, job->verdict.message);
	if (accused && tails[accused - job->processes].count)
		print_tail(&tails[accused - job->processes]);
	else
		fputc('\n', stderr);
	return EXIT_FAILURE;
}

static int report_failure(const struct job *job, const struct process *first,
			  const struct tail *tails)
{
	const struct process *accused = job_accused(job), *culprit = culprit_of(job);
	const char *headline = "the job failed";

	if (first->start_errno)
		return report_no_start(job, first);
	/* The loss of a host explains those who only saw its processes go. */
	if (job->failed_site && job_has_failed(job) && (!accused || accused->site->failure.status))
		return EXIT_FAILURE;
	if (!culprit || !culprit->ended || !culprit->wait_status || culprit->stopped)
		return report_verdict(job, culprit, tails);
	if (culprit->sum_refused) {
		fprintf(stderr, "%s: %s: a worker closed early: %s\n", job->plan->program, headline,
			job->refusal);
		headline = "as a result";
	}
	return report_end(job, headline, culprit, &tails[culprit - job->processes]);
}

static void report_losses(const struct job *job, const struct tail *tails)
{
	static const char headline[] = "the job went on without one";

	for (int i = 0; i < job->count; i++) {
		const struct process *process = &job->processes[i];

		if (process->spared) {
			report_end(job, headline, process, &tails[i]);
		} else if (process->dropped && process->stopped && !job->preempted) {
			print_process(job, headline, process);
			fputs(" was dropped and had to be stopped", stderr);
			print_tail(&tails[i]);
		}
	}
}

/* Only the first host that can't be reached is named, but every one that was lost. */
static void report_sites(const struct job *job)
{
	for (int i = 0; i < job->site_count; i++) {
		const struct site *site = &job->sites[i];

		if (site->failure.status && site != job->failed_site && site->facts.count)
			fprintf(stderr, "%s: lost %s: %s\n", job->plan->program, site_name(site),
				site->failure.message);
	}
	if (job->failed_site)
		fprintf(stderr, "%s: the job failed on %s: %s\n", job->plan->program,
			site_name(job->failed_site), job->failed_site->failure.message);
}

/* Whether only workers failed that an elastic job could spare, and some other saw it through. */
static bool has_survived(const struct job *job)
{
	bool finished = false;

	for (int i = 0; i < job->count; i++) {
		const struct process *process = &job->processes[i];

		if (process->failure_order && !process->spared)
			return false;
		finished |= process->role == KVL_ROLE_WORKER && process->ended &&
			    (!process->wait_status || (job->preempted && !process->failure_order));
	}
	return finished && !job->failed_site && !job_has_failed(job);
}

int blame(const struct job *job, const struct tail *tails)
{
	const struct process *first = first_failure(job);
	int status = job->failed_site ? EXIT_FAILURE : 0;

	if (has_survived(job)) {
		report_losses(job, tails);
		return 0;
	}
	if (first)
		status = report_failure(job, first, tails);
	report_sites(job);
	return status;
}

/* Whether a host was lost while it worked, and nobody else has seen the job end well. */
static bool end_is_unknown(const struct job *job)
{
	for (int i = 0; i < job->site_count; i++) {
		const struct site *site = &job->sites[i];

		if (site->failure.status && !site->preempted && !site->idle)
			return !job_has_ended_well(job);
	}
	return false;
}

int blame_preemption(const struct job *job, int status, int signal_number)
{
	int all_well = EXIT_SIGNALLED + signal_number;

	if (!status && end_is_unknown(job))
		status = EXIT_FAILURE;
	if (!status && !job->orphan_failed && !job->out_of_grace)
		return all_well;
	fprintf(stderr, "%s: pre-empted by signal %d (%s), and ", job->plan->program, signal_number,
		strsignal(signal_number));
	if (job->out_of_grace)
		fprintf(stderr, "killed after %g s (--grace)", in_seconds(job->plan->grace));
	else
		fputs(status ? "then failed" : "then a worker failed", stderr);
	fputs(": the workers may not have saved\n", stderr);
	if (status && status != all_well)
		return status;
	return job->out_of_grace ? EXIT_SIGNALLED + SIGKILL : EXIT_FAILURE;
}
