/* What the launcher and its agents each do to their own process. */
#pragma once

#include <limits.h>
#include <signal.h>

#include "base/util.h"

/* As in a shell. */
enum { EXIT_CANT_RUN = 126, EXIT_NOT_FOUND = 127, EXIT_SIGNALLED = 128 };

/* This executable's path. */
int find_self(char path[PATH_MAX]);

/* Otherwise one of the job's pipes could take the number of a closed stdout. */
void fill_standard_fds(void);

/* At some descriptors for each process, the usual soft limit would allow only a few hundred. */
void raise_file_limit(void);

/* Blocks the signals that end or pause a job. Returns a signalfd, or a negative errno. */
int take_signals(void);
/* The next of them, or 0. */
int next_signal(int signal_fd);
bool signal_ends_job(int signal_number);

/* Undoes raise_file_limit and take_signals, before an exec or at the end. */
void restore_process(void);
