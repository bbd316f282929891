/*
 * The generations in a folder. A draft has a marker, a file named for its nonce. The manifest is
 * written into the marker, which is then renamed, and removing a generation starts by renaming it
 * back. So after a crash each generation is a draft, empty, or whole, and one that has neither a
 * marker nor a manifest has been damaged. Readers hold a shared lock on the manifest, and removal
 * needs an exclusive one.
 */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/io.h"

enum generation_state {
	GENERATION_FOREIGN,   /* or empty */
	GENERATION_DRAFT,     /* or what a server wrote into one while it was being removed */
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
/* Whether it is the name of a generation, and of which. */
bool kvi_generation_parse(const char *name, uint64_t *number);
/* For a save. `tidy` gets its path without trailing slashes. */
int kvi_generations_make_folder(const char *folder, char tidy[PATH_BYTES]);
/* The newest comes first. The caller frees the list, also on failure. */
int kvi_generations_list(const char *folder, struct generation **list, size_t *count);

/* Gives the path of what kvi_checkpoint_open should open. */
int kvi_generation_choose(const char *folder, char path[PATH_BYTES]);
/* Keeps it from being removed, where the file system has locks. False if that has begun. */
bool kvi_generation_hold(const char *path, struct file_lock *lock);
/* Whether a generation that was committed has been removed since, or is being removed. */
bool kvi_generation_is_gone(const char *path);
/* Gives the newest saved one that is older, in the same folder. `path` may lie in `earlier`. */
bool kvi_generation_before(const char *path, struct path *earlier);
/* Whether damage to one file would spoil both; true also if it can't tell. */
bool kvi_generations_share_files(const char *path, const char *other);
/* Adds to the error message how to recover from damage to this generation's file of that name. */
void kvi_generation_advise(const char *path, const char *damaged);

/* A committed one, unless it is held. Whatever isn't ours stays, and so then does its folder. */
void kvi_generation_remove(const char *path);

struct marker {
	char name[64];
};

/* Returns a descriptor of the draft's folder. -EXDEV if there is no such draft here. */
int kvi_draft_open(const struct draft *draft, struct marker *marker);
