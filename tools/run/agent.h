/* Starts, reaps and stops a job's processes on one host, as the launcher orders. */
#pragma once

#include <signal.h>

#include "remote.h"

/* What `kvlane` is given on another host. It is no part of the manual. */
#define AGENT_FLAG "--agent"
#define AGENT_ARGUMENTS "run " AGENT_FLAG

/* Has an agent stop its processes at once, where TERM would give them the grace period. */
#define AGENT_QUIT_SIGNAL SIGQUIT

/* Serves the launcher on stdin and stdout, and returns the exit status. */
int agent_main(void);

/* Forks one for this machine, which shares our stdin and stderr. */
int agent_fork(struct subprocess *agent, struct conduit *conduit);

/* Serves the launcher on these descriptors until nothing of the job is left. */
void agent_serve(int read_fd, int write_fd);
