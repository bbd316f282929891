/*
 * The order of exits is not the order of failures: a node's peers learn of its end from its
 * connections, and can report it and exit before it does. But the library's errors name the node at
 * fault, so a process's last line on stderr tells a witness from a culprit.
 */
#include "blame.h"

#include <ctype.h>
#include <stdio.h>
#include <sys/wait.h>

/* In rising order. */
enum suspicion {
	WITNESS,
	FAILED_SCHEDULER, /* the best account, when the node at fault didn't itself fail */
	FAILED_UNPROMPTED,
	ACCUSED_BY_SCHEDULER,
	NEVER_RAN,
};

/* "worker 1" is not in "worker 12". */
static const char *find_name(const char *line, const char *name)
{
	for (const char *at = line; (at = strstr(at, name)); at++)
		if (!isalnum((unsigned char)at[strlen(name)]))
			return at;
	return NULL;
}

/*
 * The first other process that a witness names; NULL if none. The scheduler passes on the news of
 * every failure, so its name counts only if it was killed.
 */
static const struct process *accused_by(const struct job *job, const struct tail *tails,
					int witness)
{
	const struct process *accused = NULL;
	const char *first = NULL;

	for (int i = 0; i < job->count; i++) {
		const struct process *process = &job->processes[i];
		bool killed = process->failure_order && WIFSIGNALED(process->wait_status);

		if (i == witness || (process->role == KVL_ROLE_SCHEDULER && !killed))
			continue;
		const char *at = find_name(tails[witness].last_error, process->name);
		if (at && (!first || at < first)) {
			first = at;
			accused = process;
		}
	}
	return accused;
}

static enum suspicion suspicion_of(const struct job *job, const struct tail *tails, int index)
{
	const struct process *process = &job->processes[index], *scheduler = &job->processes[0];

	if (process->start_errno)
		return NEVER_RAN;
	if (scheduler->role == KVL_ROLE_SCHEDULER && scheduler->failure_order &&
	    WIFEXITED(scheduler->wait_status) && accused_by(job, tails, 0) == process)
		return ACCUSED_BY_SCHEDULER;

	bool prompted = process->built_in ? WIFEXITED(process->wait_status)
					  : accused_by(job, tails, index) != NULL;
	if (!prompted)
		return FAILED_UNPROMPTED;
	return process->role == KVL_ROLE_SCHEDULER ? FAILED_SCHEDULER : WITNESS;
}

static const struct process *find_culprit(const struct job *job, const struct tail *tails)
{
	const struct process *culprit = NULL;
	enum suspicion highest = WITNESS;

	for (int i = 0; i < job->count; i++) {
		const struct process *process = &job->processes[i];

		if (!process->failure_order)
			continue;
		enum suspicion suspicion = suspicion_of(job, tails, i);
		if (!culprit || suspicion > highest ||
		    (suspicion == highest && process->failure_order < culprit->failure_order)) {
			culprit = process;
			highest = suspicion;
		}
	}
	return culprit;
}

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

	fprintf(stderr, "%s: %s: %s (pid %d", job->plan->program, verdict, process->name,
		process->pid);
	print_place(process);
	if (WIFSIGNALED(ending))
		fprintf(stderr, ") was killed by signal %d (%s)", WTERMSIG(ending),
			strsignal(WTERMSIG(ending)));
	else
		fprintf(stderr, ") exited with status %d", WEXITSTATUS(ending));
	print_tail(tail);
	if (process->core_note)
		fprintf(stderr, "%s\n", process->core_note);
	return WIFSIGNALED(ending) ? EXIT_SIGNALLED + WTERMSIG(ending) : WEXITSTATUS(ending);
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
		finished |=
			process->role == KVL_ROLE_WORKER && process->ended && !process->wait_status;
	}
	return finished && !job->failed_site;
}

int blame(const struct job *job, const struct tail *tails)
{
	const struct process *culprit = find_culprit(job, tails);
	int status = job->failed_site ? EXIT_FAILURE : 0;

	if (culprit && has_survived(job)) {
		for (int i = 0; i < job->count; i++)
			if (job->processes[i].spared)
				report_end(job, "the job went on without one", &job->processes[i],
					   &tails[i]);
		return 0;
	}

	/* The loss of a host explains those who only saw its processes go. */
	if (culprit && job->failed_site &&
	    suspicion_of(job, tails, culprit - job->processes) < FAILED_UNPROMPTED)
		culprit = NULL;
	if (culprit && culprit->start_errno)
		status = report_no_start(job, culprit);
	else if (culprit)
		status = report_end(job, "the job failed", culprit,
				    &tails[culprit - job->processes]);
	report_sites(job);
	return status;
}
