/* Merges a checkpoint into one safetensors file, whose bytes don't depend on how it was sharded. */
#pragma once

#include "checkpoint/entries.h"
#include "objects.h"
#include "support/base.h"

struct export_options {
	const char *key;    /* NULL for all, the objects and the blob */
	const char *object; /* the file is then just its bytes */
	bool values_only;
	bool has_since; /* of that key, which is a table */
	uint64_t since;
};

/* The arrays of one key in the merged file. */
struct merged_key {
	const struct saved_key *saved;
	uint64_t units;
	unsigned planes;
	uint64_t offsets[PLANE_COUNT]; /* from the header's end */

	uint64_t since;    /* a table's rows are those of later steps */
	uint64_t *deleted; /* with has_since; ascending */
	size_t deleted_count;
	uint64_t deleted_offset;
	uint64_t digest; /* with has_since; of all its rows */
};

struct merger {
	const struct export_options *options;
	struct merged_key *keys;
	size_t key_count;
	struct object_list objects;
	uint64_t blob_bytes;
	struct output output;
	struct reader reader;
	uint64_t data_start;
	char *block; /* of EXPORT_BLOCK_BYTES, for any step's own use */
};

#define EXPORT_BLOCK_BYTES MiB

/* Replaces `path` only if all went well. */
int export_checkpoint(const struct checkpoint *checkpoint, const char *path,
		      const struct export_options *options, size_t *object_count);

/* Fills in what the header needs. The caller frees the deleted ids. */
int export_survey_table(struct merger *merger, struct merged_key *key);
/* Writes each plane of a table, in the order of the ids. */
int export_table(struct merger *merger, const struct merged_key *key);
