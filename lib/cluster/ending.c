/* The scheduler's verdict, which goes to the launcher and then to every node. */
#include <stdarg.h>
#include <stdio.h>

#include "cluster/job.h"

/* For the nodes to take their last message and hang up. */
#define FAREWELL_TIME (1 * SECOND)

static void send_farewells(struct scheduler *job, int status, const char *reason)
{
	struct control_message farewell = {.type = status ? CONTROL_FAIL : CONTROL_END,
					   .status = status};
	struct control_message too_late = {.type = CONTROL_FAIL, .status = -ECANCELED};

	kvi_text_copy(farewell.text, sizeof(farewell.text), reason);
	list_for_each(struct client, client, &job->clients, node)
		if (client_is_present(client))
			kvi_client_send(job, client, &farewell);

	snprintf(too_late.text, sizeof(too_late.text), "the job has ended: %s",
		 status ? reason : "every worker has left");
	list_for_each(struct client, client, &job->latecomers, node)
		kvi_client_send(job, client, &too_late);
}

static void tell_launcher(const struct scheduler *job, struct job_verdict *verdict)
{
	verdict->version = WIRE_VERSION;
	verdict->port = job->options.scheduler.port;
	verdict->from_scheduler = true;
	kvi_verdict_send(job->launcher, verdict);
}

void kvi_job_report_start(const struct scheduler *job)
{
	tell_launcher(job, &(struct job_verdict){.status = VERDICT_STARTED});
}

void kvi_job_report_worker(const struct scheduler *job, const struct client *worker,
			   enum verdict_news news)
{
	tell_launcher(job, &(struct job_verdict){.status = (int32_t)news,
						 .role = KVL_ROLE_WORKER,
						 .rank = worker->worker,
						 .identity = worker->join.identity});
}

static void end(struct scheduler *job, struct job_verdict *verdict)
{
	if (job->phase == PHASE_ENDED)
		return;
	job->phase = PHASE_ENDED;
	job->deadline = job->now + FAREWELL_TIME;
	pthread_mutex_lock(&job->lock);
	kvi_failure_set(&job->failure, verdict->status, "%s", verdict->message);
	pthread_mutex_unlock(&job->lock);

	/* First, so that the launcher has it before any node can exit because of it. */
	tell_launcher(job, verdict);
	send_farewells(job, verdict->status, verdict->message);
}

void kvi_job_succeed(struct scheduler *job)
{
	end(job, &(struct job_verdict){0});
}

void kvi_job_fail(struct scheduler *job, int status, const char *format, ...)
{
	struct job_verdict verdict = {.status = status};
	va_list args;

	va_start(args, format);
	vsnprintf(verdict.message, sizeof(verdict.message), format, args);
	va_end(args);
	end(job, &verdict);
}

void kvi_job_blame(struct scheduler *job, const struct client *culprit, int status,
		   const char *format, ...)
{
	struct job_verdict verdict = {
		.status = status, .role = job->options.role, .identity = job->identity};
	va_list args;

	if (culprit) {
		verdict.role = culprit->join.role;
		verdict.rank = client_rank(culprit);
		verdict.identity = culprit->join.identity;
	}
	va_start(args, format);
	vsnprintf(verdict.message, sizeof(verdict.message), format, args);
	va_end(args);
	end(job, &verdict);
}
