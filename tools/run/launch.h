/*
 * Runs a job, on this machine or on several.
 *
 *   launcher       decides when the job starts and ends (supervisor.c), prints its output (relay.c)
 *   |              and reports the first failure (blame.c)
 *   |- agent       starts, reaps and stops the processes on this machine (agent.c)
 *   |  `- scheduler, servers, workers, and whatever they start
 *   `- bootstrap   ssh, mpirun, srun or qrsh (bootstrap.c); one for each other host
 *      `- guard, agent, and that host's processes
 *
 * An agent ends its processes when it loses the launcher, and its parent ends them if the agent is
 * killed. Only the relay's thread waits for our reader, so one that has stalled holds up no ending.
 */
#pragma once

#include "hosts.h"
#include "support/words.h"

enum launcher { LAUNCHER_LOCAL, LAUNCHER_SSH, LAUNCHER_MPI, LAUNCHER_SLURM, LAUNCHER_SGE };

/* A command to put before that of one process. */
struct wrap {
	enum kvl_role role;
	int rank;
	struct words command;
};

/* What follows bare_stdout may be left as zeros. */
struct plan {
	const char *program;  /* what the launcher's own messages begin with */
	int workers, servers; /* with no servers the job is joint, and has only workers */
	char **command;
	bool all_roles;   /* else the scheduler and servers are this executable's subcommands */
	bool bare_stdout; /* no prefixes there */

	enum launcher launcher;
	struct hosts hosts; /* with none, the cluster manager places each process */
	struct host_port scheduler;
	const char *sync_dir, *log_dir;
	/* Each is NAME=VALUE, or a NAME whose value is ours. */
	struct words variables, server_variables, worker_variables;
	struct wrap *wraps;
	size_t wrap_count;
	int restarts;
	uint64_t grace; /* how long pre-empted workers have to end; 0 is no limit */
	bool elastic;   /* the library then decides whether a worker can be spared */
};

/* The options that the launcher sets or clears for each process; ends in NULL. */
extern const char *const launcher_options[];
/* Whether NAME=VALUE sets one of those. */
bool is_launcher_variable(const char *variable);

/* Both return the exit status, having printed any error. The caller has one thread. */
int launch(const struct plan *plan);
int launch_dry_run(const struct plan *plan);
