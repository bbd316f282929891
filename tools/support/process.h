/* What a command that starts others does to its own process. */
#pragma once

#include <signal.h>

#include "base.h"

/* How long pre-empted workers have to save, as in Kubernetes and Slurm. */
#define DEFAULT_GRACE (30 * SECOND)

/* As in a shell. */
enum { EXIT_CANT_RUN = 126, EXIT_NOT_FOUND = 127, EXIT_SIGNALLED = 128 };

/* This executable's path; NULL, with kvl_error() set, if it can't be found. */
const char *find_self(void);

/* Otherwise one of the job's pipes could take the number of a closed stdout. */
void fill_standard_fds(void);

/* At some descriptors for each process, the usual soft limit would allow only a few hundred. */
void raise_file_limit(void);

/* Blocks the signals that end or pause a job. Returns a signalfd, or a negative errno. */
int take_signals(void);
/* The next of them, or 0. */
int next_signal(int signal_fd);
/* At once: INT, HUP and QUIT. */
bool signal_ends_job(int signal_number);
/* After the grace period: TERM, USR1 and USR2. */
bool signal_preempts(int signal_number);
void add_preempting_signals(sigset_t *signals);

/*
 * Ignores the signals that pre-empt, which an exec passes on. That is for what the workers need in
 * order to save, since a cluster manager may signal every process of the job.
 */
void shield_process(void);
/* Whether ignored signals, as a mask of /proc, are those. */
bool is_shield(uint64_t ignored);

/* Undoes raise_file_limit and take_signals, before an exec or at the end. */
void restore_process(void);
/* Of a signal that was blocked and taken. */
_Noreturn void die_of(int signal_number);
