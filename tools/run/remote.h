/*
 * Runs the kvlane executable on another host, through a bootstrap command: ssh, or a cluster
 * manager's. The text that reaches a shell there is a constant; all else goes as data on stdin.
 *
 * The executable is the one at this one's path, or else the first on our PATH or on the host's.
 */
#pragma once

#include "hosts.h"
#include "packet.h"
#include "support/subprocess.h"

struct remote_command {
	struct words *bootstrap; /* up to the command that it is to run, which is added */
	bool through_shell;      /* it joins its arguments for a shell */
	bool shielded;           /* see SUBPROCESS_SHIELDED */
	const char *executable;  /* the path to try first, or NULL for this one's */
	const char *arguments;   /* constants, such as "doctor --json", and never a user's text */
};

/* The conduit is to its stdin and stdout, and must be closed even after an error. */
int remote_start(struct subprocess *process, struct conduit *conduit,
		 const struct remote_command *command);

/*
 * Adds "ssh" and its options for that host, but not the host's name. Returns the seconds that it
 * has to connect, where 0 leaves the limit to the kernel.
 */
int ssh_add_command(struct words *command, const struct host *host);

/*
 * The output opens with whatever the login scripts print, and then a greeting. Returns 1 once it
 * has taken those, 0 if more must come first, or an error: -EPROTO for another version.
 */
int remote_take_greeting(struct queue *output);

/*
 * Sets the error to the cause and remedy of the early end of that program, and returns a negative
 * errno. The caller adds the host's name.
 */
int remote_explain(const char *program, const struct subprocess *process);
