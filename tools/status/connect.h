/* Finds a job's scheduler, and connects to it. */
#pragma once

#include "net/socket.h"

struct job_address {
	bool is_local;
	struct options options; /* if it isn't */
	char socket_name[sizeof(((struct sockaddr_un *)0)->sun_path)];
	struct phrase scheduler; /* how to name it in a message */
};

/* By the options if they name a scheduler, and else among this user's on this host. */
int job_find(struct job_address *job, int pid, uint64_t deadline);
/* Returns a socket on which the answer to one query arrives. */
int job_connect(struct job_address *job, uint64_t deadline);
