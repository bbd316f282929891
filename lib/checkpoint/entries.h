/*
 * The entries of a saved table that count: its rows, candidates or deletions, without those of a
 * base that later ones have overridden.
 */
#pragma once

#include "checkpoint/read.h"

enum { MAX_ENTRIES = 1 << 14 };

/* Some of one shard's, by rising place. A visitor may change the arrays. */
struct entries {
	const struct saved_shard *shard;
	size_t count;
	struct pick *picks; /* each tag is the entry's index here */
	uint64_t *ids, *steps;
};

struct walk {
	enum holding holds;
	bool needs_steps; /* without this they may be missing, which saves reading them */
	/* Optional: whether any id with a hash in this span is of interest. */
	bool (*wants)(void *context, struct span hashes);
	int (*visit)(void *context, const struct entries *entries);
	void *context;
};

/*
 * Visits them shard by shard. With a base, it holds up to 32 bytes for each id that one stripe has
 * changed since. -EBADMSG for an entry that its shard can't have.
 */
int kvi_entries_walk(struct reader *reader, const struct saved_key *table, const struct walk *walk);
