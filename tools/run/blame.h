/* Which of a job's failures caused the others. */
#pragma once

#include "relay.h"

/* Reports it on stderr and returns the exit status that stands for it; 0 if nothing failed. */
int blame(const struct job *job, const struct tail *tails);

/*
 * Follows that for a pre-empted job, and takes its status. Returns 128 + the signal only if nothing
 * went wrong, and otherwise prints the last line.
 */
int blame_preemption(const struct job *job, int status, int signal_number);
