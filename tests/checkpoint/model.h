/* Keys whose every byte follows from their name and position, to be sharded in any way. */
#pragma once

#include "checkpoint/key.h"
#include "scratch.h"

enum {
	MASTER = 1 << PLANE_MASTER,
	STATE0 = 1 << PLANE_STATE0,
	STEPS = 1 << PLANE_STEPS,
	ROW_INDEX = 1 << PLANE_IDS | STEPS,
	STATES = STATE0 | 1 << PLANE_STATE1,
};

struct model_key {
	struct spec spec;
	struct updater updater; /* zero is assign */
	uint64_t step, rows;
	unsigned extra_planes;
};

struct model {
	const struct model_key *keys;
	size_t count;
	const char *blob;
};

#define MODEL(keys, blob) ((struct model){keys, ARRAY_SIZE(keys), blob})

/* Every type, plane and kind of updater, with awkward names. */
struct model varied_model(void);
/* One tensor and one table, in a few hundred bytes. */
struct model small_model(void);

uint64_t model_units(const struct model_key *key);
unsigned model_planes(const struct model_key *key);
void model_fill(const struct model_key *key, enum plane plane, uint64_t unit, void *to);

/* Begins a draft, and has each server write `lanes` shards of every key. */
struct save {
	struct draft draft;
	struct kvl_part *reports;
	unsigned servers;
};

int model_write(struct model model, const char *folder, unsigned servers, unsigned lanes,
		struct save *save);
/* Adds one server's report. */
int save_shards(struct save *save, const struct shard *shards, size_t count);
/* And prunes. */
int save_commit(const struct save *save, const char *blob);
void save_free(struct save *save);
/* All of the above. A draft that fails is left behind. */
int model_save(struct model model, const char *folder, unsigned servers, unsigned lanes);

int read_units(const struct checkpoint *checkpoint, const struct saved_key *key,
	       const struct saved_shard *shard, enum plane plane, uint64_t first, uint64_t units,
	       void *to);
/* Opens and verifies. */
int load_status(const char *folder);
/* Reads all of it back, in pieces that ignore how it was written. */
void assert_holds(const char *folder, struct model model);
