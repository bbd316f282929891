/*
 * A cluster manager pre-empts a job by signalling every process, and the workers can save only
 * while the servers and the scheduler serve on. So TERM, USR1 and USR2 end those after a delay.
 */
#pragma once

#include "support/base.h"

/* Before the process has threads. Signals that it ignores stay ignored. A grace of 0 is endless. */
int grace_watch(const char *program, uint64_t grace);

/* Until this is called there is nothing to save, and a signal ends the process at once. */
void grace_note_job_started(void);
