/* A write to stderr blocks when its reader falls behind, and that mustn't silence the scheduler. */
#include <stdarg.h>
#include <stdio.h>

#include "cluster/job.h"

/* Later lines are dropped, so that a reader who never comes back costs bounded memory. */
enum { MAX_UNWRITTEN_LINES = 4 * MAX_WORKERS };

/* An entry is the level in one byte, and then the text with its end. */
static void write_entry(void *owner, const char *entry, size_t bytes)
{
	const struct scheduler *job = owner;

	(void)bytes;
	kvi_log(&job->logger, (enum log_level)entry[0], "%s", entry + 1);
}

void kvi_job_log_init(struct scheduler *job)
{
	job->logger = (struct logger){.level = job->options.log};
	kvi_text_copy(job->logger.name, sizeof(job->logger.name),
		      job->options.store ? "store" : "scheduler");
	kvi_workqueue_init(&job->log, write_entry, job);
}

void kvi_job_log(struct scheduler *job, enum log_level level, const char *format, ...)
{
	char entry[1 + ERROR_MAX] = {(char)level};
	va_list args;

	if (level > job->logger.level || kvi_workqueue_backlog(&job->log) >= MAX_UNWRITTEN_LINES)
		return;
	va_start(args, format);
	vsnprintf(entry + 1, ERROR_MAX, format, args);
	va_end(args);
	kvi_workqueue_post(&job->log, entry, 1 + strlen(entry + 1) + 1);
}

void kvi_job_log_text(void *job, enum log_level level, const char *text)
{
	kvi_job_log(job, level, "%s", text);
}
