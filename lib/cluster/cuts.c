/*
 * Broken links between the workers of an elastic job. Both ends report one, and a worker whose own
 * device has failed reports all of its peers, so a report alone doesn't say who must go. Once the
 * reports have stopped, workers are dropped one by one until no broken link is left.
 */
#include "cluster/job.h"

static void add_end(struct client *worker, const struct client *other)
{
	worker->cuts.count += !rank_set_has(&worker->cuts.peers, (unsigned)other->worker);
	rank_set_add(&worker->cuts.peers, (unsigned)other->worker);
}

void kvi_cuts_add(struct scheduler *job, struct client *accuser, struct client *accused,
		  const char *reason)
{
	if (!rank_set_has(&accuser->cuts.peers, (unsigned)accused->worker))
		job->cuts_due = job->now + SUSPICION_TIME;
	add_end(accuser, accused);
	add_end(accused, accuser);
	accused->cuts.is_accused = true;
	kvi_text_copy(accused->cuts.reason, sizeof(accused->cuts.reason), reason);
	if (!accuser->cuts.is_accused)
		kvi_text_copy(accuser->cuts.reason, sizeof(accuser->cuts.reason), reason);
}

void kvi_cuts_forget(struct scheduler *job, const struct client *gone)
{
	for (unsigned rank = 0; gone->cuts.count && rank < job->max_workers; rank++) {
		if (!rank_set_has(&gone->cuts.peers, rank))
			continue;

		struct cuts *cuts = &job->workers[rank]->cuts;

		rank_set_remove(&cuts->peers, (unsigned)gone->worker);
		if (!--cuts->count)
			cuts->is_accused = false;
	}
}

/* First one that can be spared, then one that has lost a lane too, then the most broken links. */
static uint64_t guilt(const struct scheduler *job, const struct client *worker)
{
	if (!worker || !worker->cuts.count)
		return 0;
	return (uint64_t)kvi_elastic_can_spare(job, worker) << 33 |
	       (uint64_t)(worker->suspicion[0] != '\0') << 32 | worker->cuts.count << 1 |
	       worker->cuts.is_accused;
}

uint64_t kvi_cuts_judge(struct scheduler *job)
{
	while (job->now >= job->cuts_due && job->phase == PHASE_RUNNING) {
		struct client *culprit = NULL;

		for (unsigned rank = 0; rank < job->max_workers; rank++)
			if (guilt(job, job_worker(job, rank)) > guilt(job, culprit))
				culprit = job_worker(job, rank);
		if (culprit)
			kvi_elastic_drop(job, culprit, -ECONNRESET, "%s", culprit->cuts.reason);
		else
			job->cuts_due = NEVER;
	}
	return job->phase == PHASE_RUNNING ? job->cuts_due : NEVER;
}
