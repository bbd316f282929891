/* Which of a job's failures caused the others. */
#pragma once

#include "relay.h"

/* Reports it on stderr and returns the exit status that stands for it; 0 if nothing failed. */
int blame(const struct job *job, const struct tail *tails);
