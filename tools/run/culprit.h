/* Whose fault a job's failure is, by what is known so far. */
#pragma once

#include "job.h"

/* It may still run. NULL if no process has failed, or the verdict says that none is at fault. */
const struct process *culprit_of(const struct job *job);

/* For how long after the first failure it is worth waiting for an exit that could tell more. */
uint64_t culprit_patience(const struct job *job);

/* The one that failed first and most gravely, whatever the verdict; NULL if none has. */
const struct process *first_failure(const struct job *job);
