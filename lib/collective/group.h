/*
 * A group's life. A member sends its OPEN to each other one once all its links in the group are
 * settled, and the two pair their groups of that name in order. It sends a CLOSE when the program
 * closes the group or the group fails. A closed group is kept until it is paired with every member,
 * or a late OPEN would be taken for a later group of the same name.
 */
#pragma once

#include "collective/state.h"

/* The list has been checked, and has this worker at `rank`. NULL is every worker. */
int kvi_group_open(struct collectives *collectives, const char *name, const int *workers,
		   unsigned size, unsigned rank, kvl_group **opened);
/* With no op pending. It may be freed. */
void kvi_group_close(kvl_group *group);
/* Fails its pending and later ops, and tells the others. Only the first failure counts. */
void kvi_group_fail(kvl_group *group, int status, const char *reason);
/* The job has failed. */
void kvi_group_end_ops(kvl_group *group, const struct failure *failure);
void kvi_group_free(kvl_group *group);

static inline bool group_is_over(const kvl_group *group)
{
	return !group->is_open || group->failure.status;
}

/* For a member that has yet to be sent the OPEN. If not, it is woken when that changes. */
bool kvi_group_may_send_open(const struct member *member);
/* False if the link has no room. A CLOSE may free the group. */
bool kvi_group_send_open(struct member *member);
bool kvi_group_send_close(struct member *member);

int kvi_group_take_open(struct neighbor *neighbor, const struct peer_open *open);
/* `member` is NULL if the record doesn't name a group of ours. */
void kvi_group_take_close(struct neighbor *neighbor, struct member *member,
			  const struct peer_close *close, struct kvl_part text);
/* As mesh_handler's `settled`. */
void kvi_groups_settle(struct neighbor *neighbor);
void kvi_neighbor_forget_opens(struct neighbor *neighbor);
