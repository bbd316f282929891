/* The workers of a benchmark, and how they come to the same decisions. */
#pragma once

#include "support/base.h"

enum { TEAM_VALUES = 4 };

struct team {
	kvl_node *node;
	int rank, workers, servers;
	char transport[16];  /* all that any worker uses: "shm", or "rdma+shm" */
	bool emulated;       /* some of the traffic goes through Soft-RoCE */
	struct ports *ports; /* see ports.h */

	kvl_key *key;
	uint64_t (*rows)[TEAM_VALUES]; /* what each worker gave to the last team_max */
};

/* Every worker makes these calls, in the same order. team_leave follows even a failed join. */
int team_join(struct team *team, kvl_node *node);
void team_leave(struct team *team);

/* Sets `transport` and `emulated` by the group's links, or with NULL by those to the servers. */
int team_find_transports(struct team *team, kvl_group *group);

/* Prints "WHAT over shm: 2 workers, 1 server, DETAILS", and warns if the link is emulated. */
void team_print_heading(const struct team *team, const char *what, const char *details);

/* Finds the lowest rank for which it is true, or -1. */
int team_first(struct team *team, bool mine, int *rank);
/* Replaces each value with the largest that any worker gave in its place; see `rows`. */
int team_max(struct team *team, uint64_t values[TEAM_VALUES]);
/* Replaces the value with whether it is true on all. */
int team_all(struct team *team, bool *value);
/* Each gives the first `bytes` of its data. Worker 0 has room there for everyone's, in rank order.
 */
int team_gather(struct team *team, void *data, size_t bytes);
