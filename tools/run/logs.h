/* The files of --log-dir, which is on the launcher's host. */
#pragma once

#include <stdio.h>

#include "job.h"

/* Makes the directory if need be. The first attempt replaces a file, and later ones add to it. */
int log_open(FILE **log, const struct job *job, const struct process *process);
