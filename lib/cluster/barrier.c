#include <stdio.h>

#include "cluster/job.h"

void kvi_barrier_release_if_full(struct scheduler *job)
{
	const struct control_message release = {.type = CONTROL_BARRIER};

	if (job->barrier_count + job->workers_left < (unsigned)job->options.workers)
		return;
	job->barrier_count = 0;
	for (int rank = 0; rank < job->options.workers; rank++) {
		if (job->workers[rank]->in_barrier)
			kvi_client_send(job, job->workers[rank], &release);
		job->workers[rank]->in_barrier = false;
	}
}

bool kvi_barrier_enter(struct scheduler *job, struct client *client)
{
	if (client->in_barrier)
		return false;
	client->in_barrier = true;
	if (!job->barrier_count++)
		job->barrier_stall = stall_begin(job->now, job->options.stall_warning);
	kvi_barrier_release_if_full(job);
	return true;
}

static struct phrase workers_text(struct scheduler *job, bool in_barrier)
{
	for (int rank = 0; rank < job->options.workers; rank++)
		job->marks[rank] =
			!job->workers[rank]->left && job->workers[rank]->in_barrier == in_barrier;
	return kvi_ranks_text("worker", job->marks, (size_t)job->options.workers);
}

/* People watch their workers' output, so one of those that wait logs it too. */
static void report(struct scheduler *job, struct client *waiting, struct control_message *message)
{
	kvi_log(&job->logger, LOG_WARN, "%s", message->text);
	if (!waiting->join.hosts_scheduler)
		kvi_client_send(job, waiting, message);
}

void kvi_barrier_tick(struct scheduler *job)
{
	struct control_message message = {.type = CONTROL_STALL};
	int first = 0;

	if (!job->barrier_count || !stall_due(&job->barrier_stall, job->now))
		return;
	while (!job->workers[first]->in_barrier)
		first++;
	snprintf(message.text, sizeof(message.text), "a barrier has waited %g s for %s; in it: %s",
		 stall_seconds(&job->barrier_stall, job->now), workers_text(job, false).text,
		 workers_text(job, true).text);
	report(job, job->workers[first], &message);
}

/* A lane knows who is missing from a round, and the scheduler where they are instead. */
bool kvi_barrier_explain_stall(struct scheduler *job, const struct control_message *stall)
{
	struct control_message message = *stall;
	int missing = stall->stall.missing;

	if (stall->stall.waiting >= (unsigned)job->options.workers ||
	    missing >= job->options.workers)
		return false;
	if (missing >= 0)
		kvi_text_append(message.text, sizeof(message.text), "; %s is %s",
				kvi_client_name(job->workers[missing]).text,
				job->workers[missing]->in_barrier
					? "in a barrier"
					: "busy, or waiting on another key or range");
	report(job, job->workers[stall->stall.waiting], &message);
	return true;
}
