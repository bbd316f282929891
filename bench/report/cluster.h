/*
 * The workers of the job that the report runs in, or the one process that runs alone. They only
 * agree on what to do: each measurement is made by processes that they start (step.h).
 * Every member makes these calls, in the same order.
 */
#pragma once

#include "team.h"

enum { CLUSTER_TEXT = 128 * KiB };

struct cluster {
	struct team *team;
	struct options options;
	struct kvl_host own;
	char token[KVL_SECRET_TEXT]; /* for the measurements' jobs */
	int *host_of; /* for each member; hosts count from 0, in the order of their first members */
	uint8_t (*host_ids)[KVL_HOST_ID_BYTES]; /* for each member */
	int hosts;
	kvl_key *key;
};

/* cluster_leave follows even a failed join. */
int cluster_join(struct cluster *cluster, struct team *team);
void cluster_leave(struct cluster *cluster);

/* Replaces everyone's text, which has room for CLUSTER_TEXT bytes, with the root's. */
int cluster_share(struct cluster *cluster, int root, char *text);

/* These ask nobody. */
int cluster_leader_of(const struct cluster *cluster, int host);
/* The members on host 0, or those on the others: how many, and one of them in turn. */
int cluster_count(const struct cluster *cluster, bool away);
int cluster_pick(const struct cluster *cluster, bool away, int turn);
/* Whether that server is on a host that has no member and no server before it. */
bool cluster_server_is_alone(const struct cluster *cluster, int server, struct kvl_host *host);
/* Holds a port at which all the members can reach this one. Returns the descriptor. */
int cluster_reserve_address(const struct cluster *cluster, char *text, size_t size);
