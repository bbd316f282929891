/* How a benchmark gets into a job: it joins the one that it is run inside, or starts its own. */
#pragma once

#include "team.h"

struct bench_job {
	int workers, servers; /* -1 if not given */
	/* Runs on every worker. Wrong data is no error, but clears *verified. */
	int (*work)(const void *context, struct team *team, bool *verified);
	const void *context;
	/* Optional: every node's message handler. */
	void (*answer)(void *node, struct kvl_message *request);
	bool serverless; /* by default, a job of its own has no process for a server */
};

/* The two rows of a command's flags that size its job. */
/* clang-format off */
#define JOB_FLAGS(job) \
	{"num-workers", 'n', .number = &(job).workers, .low = 1, .high = MAX_WORKERS}, \
	{"num-servers", 's', .number = &(job).servers, .high = MAX_SERVERS}
/* clang-format on */

/* argv is the subcommand's, and `command` names it in messages. Returns the exit status. */
int bench_enter_job(const struct bench_job *job, const char *command, char **argv);

/* Starts nothing: outside a job, this process is one by itself. Returns the exit status. */
int bench_join_job(const struct bench_job *job);
