/*
 * How a job ended and whose fault that was, for `kvlane run`. Its agent on each host has a Unix
 * datagram socket, and names it in a variable. Unlike a descriptor, that survives any wrapper.
 */
#pragma once

#include "wire/control.h"

#define VERDICT_VARIABLE "KVL_VERDICT_SOCKET"

struct job_verdict {
	uint32_t version; /* WIRE_VERSION */
	uint32_t port;    /* the scheduler's, since a program may run other jobs on the side */
	/* If not, it is from a node that has lost the scheduler, and blames whatever runs that. */
	uint32_t from_scheduler;
	int32_t status; /* 0 if the job ended well; 1 only says that it has started */
	uint32_t role;  /* the culprit's; 0 if no one node is at fault */
	int32_t rank;
	struct identity identity;
	char message[REASON_MAX];
};
WIRE_SIZE(struct job_verdict, 752);

/* A socket that leads to the launcher, or -1 if none started this process. */
int kvi_verdict_connect(void);
/* Never waits. Harmless on -1. */
void kvi_verdict_send(int fd, const struct job_verdict *verdict);

/* Returns a socket, and sets the variable to it for this process's children. */
int kvi_verdict_listen(void);
/* The next that a process of this user has sent; false when there is none. */
bool kvi_verdict_receive(int fd, struct job_verdict *verdict);
/* Copies and checks one. */
bool kvi_verdict_decode(const void *data, size_t bytes, struct job_verdict *verdict);
