/*
 * The order of exits is not the order of failures: a node's peers learn of its end from the
 * scheduler, and can report it and exit before it does. So the scheduler's verdict says whose fault
 * it was, and the order of exits counts only where there is none. A worker that closes its node and
 * then fails gets no verdict, and is taken to have failed when it closed.
 */
#include "culprit.h"

#include <sys/wait.h>

/* A culprit may be slow to exit, as when it prints a traceback, and its status is the job's. */
#define CULPRIT_TIME (5 * SECOND)
/* For a worker whose closing is known to have failed the others. */
#define CLOSER_TIME (30 * SECOND)

/* In rising order. */
enum suspicion { INNOCENT, SPARED, FAILED, KILLED, NEVER_RAN };

static enum suspicion suspicion_of(const struct job *job, const struct process *process)
{
	if (!process->failure_order)
		return INNOCENT;
	if (process->start_errno)
		return NEVER_RAN;
	if (process->spared)
		return SPARED;
	/* Those that only report a verdict exit with a status. */
	return job_has_failed(job) && WIFSIGNALED(process->wait_status) ? KILLED : FAILED;
}

const struct process *first_failure(const struct job *job)
{
	const struct process *first = NULL;
	enum suspicion highest = INNOCENT;

	for (int i = 0; i < job->count; i++) {
		const struct process *process = &job->processes[i];
		enum suspicion suspicion = suspicion_of(job, process);

		if (suspicion > highest || (first && suspicion == highest &&
					    process->failure_order < first->failure_order)) {
			first = process;
			highest = suspicion;
		}
	}
	return first;
}

static const struct process *apparent_culprit(const struct job *job)
{
	const struct process *first = first_failure(job), *accused = job_accused(job);

	if (!first || first->start_errno)
		return first;
	if (accused || !job_has_failed(job))
		return accused ? accused : first;
	/* A verdict that names nobody may be about a link, to a process that was killed. */
	return job->verdict.status != -EDEADLK && suspicion_of(job, first) == KILLED ? first : NULL;
}

/* Whether its failure may follow from the closing of that worker. */
static bool may_follow(const struct job *job, const struct process *process,
		       const struct process *closer)
{
	if (job->plan->elastic || process->start_errno || !closer->close_order ||
	    (process->close_order && process->close_order <= closer->close_order))
		return false;
	/* In a joint job a closed worker may serve on, and then it fails because the job does. */
	return process->sum_refused ||
	       (!WIFSIGNALED(process->wait_status) && (job->plan->servers || !job_has_failed(job)));
}

const struct process *culprit_of(const struct job *job)
{
	const struct process *apparent = apparent_culprit(job), *culprit = apparent;

	for (int i = 0; apparent && i < job->count; i++) {
		const struct process *closer = &job->processes[i];

		if (closer->failure_order && may_follow(job, apparent, closer) &&
		    (culprit == apparent || closer->close_order < culprit->close_order))
			culprit = closer;
	}
	return culprit;
}

uint64_t culprit_patience(const struct job *job)
{
	const struct process *culprit = culprit_of(job);

	/* One that was silent is stopped or cut off, and won't end by itself. */
	if (!culprit || job->verdict.status == -ETIMEDOUT)
		return 0;
	for (int i = 0; i < job->count; i++)
		if (!job->processes[i].ended && may_follow(job, culprit, &job->processes[i]))
			return culprit->sum_refused ? CLOSER_TIME : CULPRIT_TIME;
	return culprit->ended ? 0 : CULPRIT_TIME;
}
