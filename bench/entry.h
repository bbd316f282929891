/* How a benchmark gets into a job: it joins the one that it is run inside, or starts its own. */
#pragma once

#include "team.h"

struct bench_job {
	int workers, servers; /* -1 if not given */
	/* Runs on every worker. Wrong data is no error, but clears *verified. */
	int (*work)(const void *context, struct team *team, bool *verified);
	const void *context;
};

/* argv is the subcommand's, and `command` names it in messages. Returns the exit status. */
int bench_enter_job(const struct bench_job *job, const char *command, int argc, char **argv);

/* Starts nothing: outside a job, this process is one by itself. Returns the exit status. */
int bench_join_job(const struct bench_job *job);
