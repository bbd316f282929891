/* Child processes that end when we do, and whose last words are kept. */
#pragma once

#include <signal.h>
#include <sys/wait.h>

#include "words.h"

/* As fork, but the child gets the signal when the calling thread ends. */
pid_t fork_tied(int signal_number);
/* Waits for the child until the deadline, and then kills it. Returns its wait status. */
int end_child(pid_t pid, uint64_t deadline);

enum subprocess_flag {
	/* In a session of its own, it asks for no password and gets no signal from a terminal. */
	SUBPROCESS_DETACHED = 1 << 0,
	/* As shield_process, even if it sets handlers for those signals. INT ends it. */
	SUBPROCESS_SHIELDED = 1 << 1,
	SUBPROCESS_ECHOED = 1 << 2, /* its stderr also goes to ours */
};

struct subprocess {
	pid_t pid; /* 0 once it has been reaped */
	int wait_status;
	unsigned flags;
	int end_signal;
	int errors_fd;        /* its stderr; -1 at the end */
	char errors[4 * KiB]; /* the last that came from there */
};

/* A NULL environment is ours. `streams` are its stdin and stdout, where -1 is /dev/null. */
int subprocess_start(struct subprocess *process, const struct words *command, char **environment,
		     const int streams[2], unsigned flags);
/* Reads once, without waiting, and returns whether anything came. */
bool subprocess_read_errors(struct subprocess *process);
/* Asks it to end, if it runs. */
void subprocess_stop(const struct subprocess *process);
/* Whether it has just exited. */
bool subprocess_reap(struct subprocess *process);
/* Waits for it as end_child does, and reads the rest of its errors. Harmless a second time. */
void subprocess_finish(struct subprocess *process, uint64_t deadline);
