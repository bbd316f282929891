/*
 * One measurement: a command that members run, or a job of its own that the cluster starts. In
 * such a job every node is a process, so that even one host's figures are those of a real link.
 */
#pragma once

#include "cluster.h"
#include "support/words.h"

enum step_place {
	/* These are no job. */
	ON_FIRST_HOST,
	ON_EVERY_HOST,
	/* Where a job's workers are. Its server i is on host i. */
	BESIDE_SERVER,
	AWAY_FROM_SERVER,
	ACROSS_HOSTS, /* worker i on host i; with one host, all there */
	AS_LAUNCHED,  /* one for each member */
};

struct step {
	struct words command;
	uint64_t time_limit;
	enum step_place place;
	int workers, servers;
};

struct step_result {
	/*
	 * On member 0 the stdout of the command or of worker 0; ON_EVERY_HOST, each member's own.
	 */
	char *output;
	char failure[CLUSTER_TEXT]; /* the same on every member; empty if there was none */
};

/*
 * Every member calls it, and frees the output. An error is one of the cluster's own job, and not
 * of the measurement.
 */
int step_run(struct cluster *cluster, const struct step *step, struct step_result *result);
