/* A saved key: its record in a manifest or a report, and the rules that it must keep. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/cursor.h"

static inline bool has_plane(unsigned planes, enum plane plane)
{
	return planes >> plane & 1;
}

static inline bool holds_rows(const struct saved_shard *shard)
{
	return shard->scope.holds == HOLDS_ROWS;
}

/* "state0" */
const char *kvi_plane_name(enum plane plane);
/* PLANE_COUNT if there is none of that name. */
enum plane kvi_plane_named(const char *name);

/* These give NULL when memory runs out. */
json_t *kvi_saved_key_to_json(const struct saved_key *key);
json_t *kvi_saved_updater_to_json(const struct updater *updater);

/*
 * Checks what kvi_saved_key_check does. A table of a version before 3 gets the updater's step, and
 * has no steps of its rows. The caller frees the shards, also on failure.
 */
int kvi_saved_key_from_json(json_t *record, unsigned version, struct saved_key *key);

/* The key and each shard alone, as one server can. -EBADMSG. */
int kvi_saved_key_check(const struct saved_key *key);
/* That the shards together make a whole key. */
int kvi_saved_key_check_whole(const struct saved_key *key);

/* NULL if there is none. */
struct saved_key *kvi_saved_key_find(const struct checkpoint *checkpoint, const char *name);
