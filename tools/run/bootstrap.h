/* The command that starts an agent on another host, under each launcher. */
#pragma once

#include "launch.h"
#include "remote.h"

/* "ssh", "mpirun" and so on. */
const char *bootstrap_name(enum launcher launcher);

/* Whether it may wait in a cluster manager's queue, for any length of time. */
bool bootstrap_may_queue(enum launcher launcher);

/* Adds its words, up to the command that it is to run. A NULL host is the manager's choice. */
void bootstrap_add_command(struct words *command, enum launcher launcher, const struct host *host);

int bootstrap_start(struct subprocess *process, struct conduit *conduit, const struct plan *plan,
		    const struct host *host);

/* The hosts that a cluster manager has given us; none if it is to place each process itself. */
int bootstrap_find_hosts(struct hosts *hosts, enum launcher launcher);
