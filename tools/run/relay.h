/* A thread that copies the job's output to ours, line by line, and remembers how each part ended.
 */
#pragma once

#include "job.h"

enum { TAIL_LINES = 10, TAIL_WIDTH = 1024 };

/* A process's last lines that weren't empty, cut to the width. */
struct tail {
	char lines[TAIL_LINES][TAIL_WIDTH]; /* a ring */
	size_t count;                       /* of all lines so far */
	bool redrawn;                       /* the newest is a progress bar; the next replaces it */
	char last_error[TAIL_WIDTH];        /* the newest from stderr */
};

struct relay;

/* Takes over the job's read ends. Raises SIGPIPE in the process if our reader goes away. */
int relay_start(struct relay **relay, const struct job *job);

/*
 * Once the job is over: passes on what is left, and returns whether that was done in time. If not,
 * the thread still runs. A time-out of 0 is none.
 */
bool relay_finish(struct relay *relay, int timeout_seconds);

/* After relay_finish: one for each process, and the errno of a failed write, or 0. */
const struct tail *relay_tails(const struct relay *relay);
int relay_error(const struct relay *relay);

void relay_free(struct relay *relay);
