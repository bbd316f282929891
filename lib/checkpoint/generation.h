/*
 * The generations in a folder. A draft has a marker, a file named for its nonce. The manifest is
 * written into the marker, which is then renamed, and removing a generation starts by renaming it
 * back. So after a crash each generation is a draft, empty, or whole, and one that has neither a
 * marker nor a manifest has been damaged.
 */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/io.h"

enum generation_state {
	GENERATION_FOREIGN, /* or empty */
	GENERATION_DRAFT,
	GENERATION_COMMITTED, /* though it may be damaged */
	GENERATION_UNREADABLE,
};

struct generation {
	uint64_t number;
	enum generation_state state;
	bool linked; /* by a symbolic link, so it is read but never removed */
};

static inline bool generation_is_saved(enum generation_state state)
{
	return state == GENERATION_COMMITTED || state == GENERATION_UNREADABLE;
}

struct path kvi_generation_path(const char *folder, uint64_t number);
/* The newest comes first. The caller frees the list, also on failure. */
int kvi_generations_list(const char *folder, struct generation **list, size_t *count);

/* Gives the path of what kvi_checkpoint_open should open. */
int kvi_generation_choose(const char *folder, char path[PATH_BYTES]);
/* Adds to the error message how to recover from damage to this generation. */
void kvi_generation_advise(const char *path);

/* As far as it can. Whatever isn't ours stays, and so then does the generation's folder. */
void kvi_generation_remove(const char *path);

struct marker {
	char name[64];
};

/* Returns a descriptor of the draft's folder. -EXDEV if there is no such draft here. */
int kvi_draft_open(const struct draft *draft, struct marker *marker);
