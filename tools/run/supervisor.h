/* Decides when a job starts and when it is over, wherever its processes are. */
#pragma once

#include "relay.h"

/*
 * Runs the job, and returns when nothing is left of it: with 0, the number of the signal that ended
 * it, or a negative errno if it never began. What became of each process is then in the job. This
 * starts the relay, and the caller finishes it. The signals are those of take_signals.
 */
int supervise(struct job *job, struct relay *relay, int signal_fd);
