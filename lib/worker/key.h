/* The keys that a worker has declared: where their stripes lie, and what their ops share. */
#pragma once

#include "worker/route.h"

struct key_stripe {
	struct route *route;
	struct span span;               /* of a dense value's bytes, or of a table's hashes */
	uint64_t credit;                /* for new rows of a table, and unclaimed */
	bool has_reserved;              /* any, ever */
	struct reply_record last_reply; /* has its stamp, and how to read it one-sided */
};

struct kvl_key {
	struct worker *worker;
	const struct layout *layout;
	unsigned declarations; /* 0: the handle is stale */
	unsigned users;        /* ops, from when they are checked */
	uint32_t id;
	unsigned stripe_count;
	struct key_stripe *stripes;
	bool is_shared_out; /* among several stripes and workers, which could disagree */
	bool is_dropped;
	uint32_t dropper;

	uint32_t next_round;
	uint32_t placed_round; /* the scheduler's count, at the latest declaration */

	/* For dispatcher.c. */
	struct list waiting;           /* ops whose turn hasn't come */
	unsigned active;               /* ops whose turn has */
	unsigned ticketless;           /* those of them that await their tickets */
	struct list in_place;          /* those whose rows the lanes reach in the caller's array */
	const struct op *blocker;      /* an active op that later ones might overtake */
	const struct op *last_awaited; /* scratch */
	bool has_value;                /* for certain */

	uint64_t state_tag;      /* of the updater that this worker last set; see room.h */
	uint64_t lasting_stamps; /* stripes that differ for good; see phase.c */
	/* Of 2-bit compression. A round may be refused, so its push leaves what it owes aside. */
	float *residual, *next_residual;

	struct spec spec;
};

struct keys {
	struct worker *worker;
	struct routes *routes;
	struct slab slab;
	struct kvl_key **by_id;
	size_t capacity;
};

void kvi_keys_init(struct keys *keys, struct worker *worker, struct routes *routes);
void kvi_keys_destroy(struct keys *keys);

/* The stripe whose span has `point`. It walks from `guess`. */
static inline unsigned key_find_stripe(const struct kvl_key *key, uint64_t point, unsigned guess)
{
	while (point < key->stripes[guess].span.offset)
		guess--;
	while (point - key->stripes[guess].span.offset >= key->stripes[guess].span.bytes)
		guess++;
	return guess;
}

/* NULL if there is none. */
static inline struct kvl_key *keys_find(const struct keys *keys, uint32_t id)
{
	return id < keys->capacity ? keys->by_id[id] : NULL;
}

/* Counts a declaration that the scheduler has placed, and makes the key if it is the first. */
int kvi_keys_add(struct keys *keys, const struct spec *spec, const struct layout *layout,
		 const struct control_placed *placed, struct kvl_key **added);
/* Undoes one declaration, here and at the scheduler. */
int kvi_keys_remove(struct keys *keys, struct kvl_key *key);
/*
 * Tells the scheduler that no op of a dropped key is at a lane, or will be. A handle stays until it
 * is undeclared, but the id may go to another key.
 */
void kvi_keys_let_go(struct keys *keys, uint32_t id);

/* Numbers every key's rounds from 0 again. */
void kvi_keys_restart_rounds(struct keys *keys);
/*
 * A restore has replaced the updaters, and the values that residuals were owed to: of the key named
 * `only`, or with "" of all.
 */
void kvi_keys_note_restore(struct keys *keys, const char *only);

static inline int key_check_not_dropped(const struct kvl_key *key)
{
	return key->is_dropped ? kvi_fail(-ENOENT, "key \"%s\" was dropped by worker %u",
					  key->spec.name, key->dropper)
			       : 0;
}
