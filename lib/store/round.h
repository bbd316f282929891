/* Gathers a sync round of one stripe: who has announced it, and whether they all mean the same. */
#pragma once

#include "base/list.h"
#include "base/updater.h"
#include "wire/spec.h"

struct announcement {
	struct list node;
	uint32_t rank;
	uint32_t number;
	int32_t root;                  /* of a broadcast; -1 for a push */
	struct span range;             /* of the whole op; empty in a table */
	const struct updater *updater; /* if it changes the updater */
};

struct round {
	struct list announcements;
	unsigned count;
};

/* The workers that rounds wait for. */
struct membership {
	unsigned workers, count;
	bool *is_member;
	bool *has_closed; /* a member once, which a sum would miss */
	unsigned closed;
	struct announcement **by_rank; /* scratch, all NULL between calls */
	bool *marks;                   /* scratch */
};

/* With no members yet. */
int kvi_membership_init(struct membership *membership, unsigned workers);
void kvi_membership_destroy(struct membership *membership);
void kvi_membership_set(struct membership *membership, unsigned rank, bool is_member);

/* For a job whose sums are meant to have every member that it started with. */
void kvi_membership_note_closed(struct membership *membership, unsigned rank);

/* -ENOTCONN, for a sum that lacks those members. */
int kvi_membership_refuse_sum(const struct membership *membership, const char *key, uint32_t round);

static inline void round_init(struct round *round)
{
	list_init(&round->announcements);
	round->count = 0;
}

static inline void round_add(struct round *round, struct announcement *announcement)
{
	list_append(&round->announcements, &announcement->node);
	round->count++;
}

static inline bool round_is_full(const struct round *round, const struct membership *membership)
{
	return round->count && round->count >= membership->count;
}

/*
 * Empties a full round into `ranked`, in rank order. -EINVAL if the members disagree, with a
 * message for all of them.
 */
int kvi_round_take(struct round *round, struct membership *membership, const char *key,
		   struct list *ranked);

/* By rank, whether the round waits for that worker. Valid until the next call. */
const bool *kvi_round_mark_missing(const struct round *round, struct membership *membership);

/* "for worker 2; in it: workers 0, 1". Returns a member that is missing, or -1. */
int kvi_round_describe(const struct round *round, struct membership *membership, char *text,
		       size_t size);
