/* Our stdin, on its way to a process that can't simply inherit it. */
#pragma once

#include <termios.h>

#include "job.h"

struct input {
	struct site *site; /* NULL when nothing is to be sent, or no more */
	int fd;
	bool unanswered; /* the agent has yet to pass on the last piece */
	bool resting;    /* we are in the terminal's background, and try again later */
	bool raw;
	struct termios modes; /* as we found them, if raw */
};

/* Returns the reader's flags for ORDER_SPAWN. */
int input_open(struct input *input, const struct job *job);
/* What to poll, or -1. */
int input_fd(const struct input *input);
void input_send(struct input *input);
/* Also gives the terminal its modes back. Harmless on {0}, and a second time. */
void input_close(struct input *input);
