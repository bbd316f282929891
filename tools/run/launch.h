/*
 * Runs a job on this machine.
 *
 *   launcher         relays the output (relay.c) and reports the first failure (blame.c)
 *   `- supervisor    starts, reaps and stops the rest (supervisor.c)
 *      `- scheduler, servers, workers, and whatever they start
 *
 * The first two outlive each other's SIGKILL, and the one that is left ends the job. The
 * supervisor writes no output, so a reader that has stalled can't keep it from doing so.
 */
#pragma once

#include "base/util.h"

struct plan {
	const char *program;  /* what the launcher's own messages begin with */
	int workers, servers; /* with no servers the job is joint, and has only workers */
	char **command;
	bool all_roles;   /* else the scheduler and servers are this executable's subcommands */
	bool bare_stdout; /* no prefixes there */
};

/* The options that the launcher sets or clears for each process; ends in NULL. */
extern const char *const launcher_options[];

/* Both return the exit status, having printed any error. The caller has one thread. */
int launch(const struct plan *plan);
int launch_dry_run(const struct plan *plan);
