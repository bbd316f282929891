/*
 * One measurement: a command that member 0 runs, or a job of its own that the cluster starts. In
 * such a job every node is a process, so that even one host's figures are those of a real link.
 */
#pragma once

#include "cluster.h"
#include "support/words.h"

struct step {
	struct words command;
	uint64_t time_limit;
	int workers; /* 0 if it is no job */
	bool away;   /* its workers are on the other hosts than member 0's, which has the server */
};

/* The same on every member. */
struct step_result {
	char output[CLUSTER_TEXT];  /* the command's stdout, or worker 0's */
	char failure[CLUSTER_TEXT]; /* empty if there was none */
};

/* Every member calls it. An error is one of the cluster's own job, and not of the measurement. */
int step_run(struct cluster *cluster, const struct step *step, struct step_result *result);
