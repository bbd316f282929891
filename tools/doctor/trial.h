/*
 * A trial of a link is a real job: a scheduler and a server in one child process, and in another,
 * perhaps on another host, a worker that pushes and pulls and checks every element.
 */
#pragma once

#include "support/forked.h"

#define TRIAL_BYTES MiB

struct trial {
	enum transport transport;
	char device[HOST_MAX];   /* for RDMA; empty leaves the choice to the library */
	struct host_port server; /* its port comes from the server's outcome */
	char token[TOKEN_MAX];
	int timeout; /* seconds */
};

enum stage { STAGE_LISTEN, STAGE_CONNECT, STAGE_TRANSFER };

/* The answer of either forked call. The server's comes as soon as it listens. */
struct outcome {
	struct failure failure;
	enum stage stage;
	uint16_t port;
};

/* After an error, which they put in the outcome, there is no forked call to wait for. */
bool trial_start_server(struct forked *call, const struct trial *trial, struct outcome *outcome);
bool trial_start_worker(struct forked *call, const struct trial *trial, struct outcome *outcome);
/* Completes the outcome that one of those began. False if it is a failure. */
bool trial_await(struct forked *call, struct outcome *outcome);

/* One attempt to connect to the server's address, where a node would try until start_timeout. */
int trial_knock(const struct trial *trial);
