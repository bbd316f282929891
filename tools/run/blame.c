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

int blame(const struct job *job, const struct tail *tails)
{
	const struct process *culprit = find_culprit(job, tails);

	if (!culprit)
		return 0;
	if (culprit->start_errno) {
		fprintf(stderr, "%s: can't run '%s' as %s: %s\n", job->plan->program,
			job_command(job, culprit)[0], culprit->name,
			strerror(culprit->start_errno));
		return culprit->start_errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANT_RUN;
	}

	int ending = culprit->wait_status;
	fprintf(stderr, "%s: the job failed: %s (pid %d) ", job->plan->program, culprit->name,
		culprit->pid);
	if (WIFSIGNALED(ending))
		fprintf(stderr, "was killed by signal %d (%s%s)", WTERMSIG(ending),
			strsignal(WTERMSIG(ending)), WCOREDUMP(ending) ? ", core dumped" : "");
	else
		fprintf(stderr, "exited with status %d", WEXITSTATUS(ending));
	print_tail(&tails[culprit - job->processes]);
	return WIFSIGNALED(ending) ? EXIT_SIGNALLED + WTERMSIG(ending) : WEXITSTATUS(ending);
}
