/* The status protocol: finds a job's scheduler, and asks it for a report. */
#pragma once

#include "base.h"
#include "wire/control.h"

struct inspector {
	int timeout; /* seconds, for each step */
	bool is_local;
	struct options options; /* if it isn't */
	struct phrase socket_name;
	struct phrase scheduler; /* how to name it in a message */
};

/* By the options if they name a scheduler, and else among this user's on this host. */
int inspector_find(struct inspector *inspector, int pid, int timeout);
int inspector_find_store(struct inspector *inspector, const char *address, int timeout);

/* Gives `take` each message of the answer, until that returns 1 for enough, or an error. */
int inspector_ask(struct inspector *inspector,
		  int (*take)(void *context, const struct control_message *message), void *context);
