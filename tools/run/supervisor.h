/* The process that starts a job's processes, decides when the job is over, and ends them all. */
#pragma once

#include <signal.h>

#include "job.h"

/*
 * Forks the supervisor and returns its pid, or a negative errno. The caller has blocked `signals`
 * and passes them on: SIGTSTP and SIGCONT pause and resume the job, and the others end it.
 *
 * The supervisor exits when nothing is left: with 0, or with the number of the signal that ended
 * the job. What became of each process is then in job->processes.
 */
pid_t supervisor_start(const struct job *job, const sigset_t *signals);
