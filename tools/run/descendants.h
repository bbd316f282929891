/*
 * Everything below this process. In a subreaper that is all it ever started, directly or not:
 * a process can leave its group and its session, but not its ancestry.
 */
#pragma once

#include "support/base.h"

struct descendant {
	pid_t pid, parent;
	size_t above; /* its parent's index, which is lower; its own, if we are its parent */
	bool shielded;
};

/* Returns how many there are. Free the list. */
size_t descendants_list(struct descendant **list);
/* A zombie doesn't. */
bool process_runs(pid_t pid);
/* Whether the library's threads run in it. */
bool process_has_node(pid_t pid);

/* A process that is shielded from the signal is killed instead. */
void descendants_signal(int signal_number);

/* Kills and reaps them all, giving up after some seconds on any that can't be killed. */
void descendants_kill(void);
