/*
 * Runs the kvlane executable on another host, through a bootstrap command: ssh, or a cluster
 * manager's. The text that reaches a shell there is a constant; all else goes as data on stdin.
 *
 * The executable is the one at this one's path, or else the first on our PATH or on the host's.
 */
#pragma once

#include <sys/types.h>

#include "hosts.h"
#include "words.h"

/*
 * The bootstrap's process. It has a session of its own, so it can ask for no password and gets none
 * of the terminal's signals, and it gets remote_end_signal when the thread that started it ends.
 * The caller reaps it, and closes the descriptors. These block; writing to `input` can raise
 * SIGPIPE.
 */
struct remote {
	pid_t pid;
	int input, output, errors; /* its stdin, stdout and stderr */
};

/* The arguments are the program's own constants, such as "doctor --json", never a user's text. */
int remote_start_ssh(struct remote *remote, const struct host *host, const char *arguments);

/*
 * The output opens with whatever the login scripts print, and then a greeting. Given the output so
 * far, returns where kvlane's own begins, 0 if more must come first, or -EPROTO for another
 * version.
 */
ssize_t remote_skip_greeting(const char *output, size_t length);

/*
 * Sets the error to the cause and remedy of a bootstrap's early end, given its status and what it
 * wrote to stderr. Returns a negative errno. The caller adds the host's name.
 */
int remote_explain(const char *bootstrap, int wait_status, const char *errors);

/* The parts of remote_start_ssh, for other bootstraps. */

/* Adds "ssh" and its options for that host, but not the host's name. */
void ssh_add_command(struct words *command, const struct host *host);

enum remote_flag {
	REMOTE_THROUGH_SHELL = 1 << 0, /* the bootstrap joins its arguments for a shell */
	REMOTE_SHIELDED = 1 << 1,      /* see shield_process */
};

/* The signal that ends a bootstrap with these flags. */
int remote_end_signal(unsigned flags);

/*
 * Adds to the bootstrap's command, and starts it. `executable` is the path to try first, or NULL
 * for this one's.
 */
int remote_start(struct remote *remote, struct words *bootstrap, unsigned flags,
		 const char *executable, const char *arguments);

/* Starts any command the way that a bootstrap is started. */
int remote_spawn(struct remote *remote, const struct words *command);
