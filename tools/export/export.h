/* Merges a checkpoint into one safetensors file, whose bytes don't depend on how it was sharded. */
#pragma once

#include "checkpoint/read.h"
#include "support/base.h"

/* The arrays of one key in the merged file. */
struct merged_key {
	const struct saved_key *saved;
	uint64_t units;
	unsigned planes;
	uint64_t offsets[PLANE_COUNT]; /* from the header's end */
};

struct merger {
	struct output output;
	struct reader reader;
	uint64_t data_start;
	char *block; /* of EXPORT_BLOCK_BYTES, for any step's own use */
};

#define EXPORT_BLOCK_BYTES MiB

/* Replaces `path` only if all went well. */
int export_checkpoint(const struct checkpoint *checkpoint, const char *path, bool values_only);

/* Reads as kvi_checkpoint_read does, with zeros for a plane that the shard lacks. */
int export_read(struct merger *merger, const struct saved_key *key, const struct saved_shard *shard,
		enum plane plane, uint64_t first, uint64_t units, void *to);

/* Writes each plane of a table, in the order of the ids. */
int export_table(struct merger *merger, const struct merged_key *key);
