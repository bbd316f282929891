/*
 * The workers of the job that the report runs in, or the one process that runs alone. They only
 * agree on what to do: each measurement is made by processes that they start (step.h).
 * Every member makes these calls, in the same order.
 */
#pragma once

#include "base/options.h"
#include "team.h"
#include "wire/wire.h"

enum { CREW_TEXT = 128 * KiB };

struct crew {
	struct team *team;
	const struct options *options;
	int *host_of; /* for each member; hosts count from 0, in the order of their first members */
	uint8_t (*host_ids)[ID_BYTES]; /* for each member */
	int hosts;
	kvl_key *key;
};

/* crew_leave follows even a failed join. */
int crew_join(struct crew *crew, struct team *team);
void crew_leave(struct crew *crew);

/* Replaces everyone's text, which has room for CREW_TEXT bytes, with the root's. */
int crew_share(struct crew *crew, int root, char *text);
/* Finds the lowest member for which it is true, or -1. */
int crew_first(struct crew *crew, bool mine, int *member);

/* These ask nobody. */
int crew_leader_of(const struct crew *crew, int host);
/* The members on host 0, or those on the others: how many, and one of them in turn. */
int crew_count(const struct crew *crew, bool away);
int crew_pick(const struct crew *crew, bool away, int turn);
/* Names a host of the job that has a server but no member; NULL past the last. */
const char *crew_unmanned_host(const struct crew *crew, int *cursor);
/* Holds a port at which all the members can reach this one. Returns the descriptor. */
int crew_reserve_address(const struct crew *crew, char *text, size_t size);
