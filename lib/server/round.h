/* Gathers a sync round of one stripe: who has announced it, and whether they all mean the same. */
#pragma once

#include "server/request.h"

struct round {
	struct list requests;
	unsigned count;
};

/* The workers that rounds wait for. */
struct membership {
	unsigned workers, count;
	bool *is_member;
	bool *has_closed; /* a member once, which a sum would miss */
	unsigned closed;
	struct request **by_rank; /* scratch, all NULL between calls */
	bool *marks;              /* scratch */
};

/* With no members yet. */
int kvi_membership_init(struct membership *membership, unsigned workers);
void kvi_membership_destroy(struct membership *membership);
void kvi_membership_set(struct membership *membership, unsigned rank, bool is_member);
/* For a job whose sums are meant to have every member that it started with. */
void kvi_membership_note_closed(struct membership *membership, unsigned rank);

static inline bool round_is_full(const struct round *round, const struct membership *membership)
{
	return round->count && round->count >= membership->count;
}

/*
 * Empties a full round into `ranked`, in rank order. With a message for all of its members, it
 * gives -ENOMEM for a veto, -EINVAL if they disagree, and -ENOTCONN for a sum that lacks a member
 * who has closed.
 */
int kvi_round_take(struct round *round, struct membership *membership, const struct spec *spec,
		   struct list *ranked);

/* By rank, whether the round waits for that worker. Valid until the next call. */
const bool *kvi_round_mark_missing(const struct round *round, const struct membership *membership);

/* "for worker 2; in it: workers 0, 1". Returns a member that is missing, or -1. */
int kvi_round_describe(const struct round *round, const struct membership *membership, char *text,
		       size_t size);
