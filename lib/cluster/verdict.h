/*
 * How a job ended and whose fault that was, for `kvlane run`. Its agent on each host has a Unix
 * datagram socket, and names it in a variable. Unlike a descriptor, that survives any wrapper.
 */
#pragma once

#include "wire/control.h"

#define VERDICT_VARIABLE "KVL_VERDICT_SOCKET"

/* A positive status is news of a job that goes on. All but the first are about one worker. */
enum verdict_news {
	VERDICT_STARTED = 1,
	VERDICT_CLOSED,      /* never of an observer, which nobody misses */
	VERDICT_DROPPED,     /* from an elastic job */
	VERDICT_JOINED_LATE, /* perhaps in the place of one that was dropped */
	VERDICT_SUM_REFUSED, /* from the worker itself: a sum lacked a member that had closed */
};

struct job_verdict {
	uint32_t version; /* WIRE_VERSION */
	uint32_t port;    /* the scheduler's, since a program may run other jobs on the side */
	/* If not, a failure is from a node that has lost the scheduler, and blames that. */
	uint32_t from_scheduler;
	int32_t status; /* 0 if the job ended well, a negative errno, or enum verdict_news */
	uint32_t role;  /* the culprit's; 0 if no one node is at fault */
	int32_t rank;
	struct identity identity;
	char message[REASON_MAX];
};
WIRE_SIZE(struct job_verdict, 752);

/* A socket that leads to the launcher, or -1 if none started this process. */
int kvi_verdict_connect(void);
/* Waits only if the agent is far behind, and in vain at most once. Harmless on -1. */
void kvi_verdict_send(int fd, const struct job_verdict *verdict);
