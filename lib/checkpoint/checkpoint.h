/*
 * Checkpoints on disk; docs/checkpoints.md has the format. A folder holds numbered generations,
 * each with a safetensors file of keys for every server, a file of objects for each that has any,
 * and a manifest whose arrival commits it.
 * A server that saves only changes also links its file of the last full save, its base, into the
 * generation. So no generation needs another. Every failure names the file.
 */
#pragma once

#include "base/options.h"
#include "base/updater.h"
#include "checkpoint/lock.h"
#include "checkpoint/saved_file.h"
#include "wire/spec.h"

/* The arrays that make up a shard. */
enum plane {
	PLANE_VALUE,
	PLANE_MASTER,
	PLANE_STATE0,
	PLANE_STATE1,
	PLANE_ROW_STATE,
	PLANE_IDS,
	PLANE_STEPS,  /* of a row's last write, of a candidate's last push, or of a deletion */
	PLANE_COUNTS, /* of the pushes that have named a candidate */
	PLANE_COUNT,
};
_Static_assert(PLANE_ROW_STATE == PLANE_STATE0 + ROW_STATE, "states and planes are in one order");

/* A unit is an element of a tensor, or an entry of a table. */
static inline size_t plane_unit_bytes(const struct spec *spec, enum plane plane)
{
	size_t elements = spec->flags & KVL_KEY_TABLE && plane != PLANE_ROW_STATE ? spec->count : 1;

	if (plane >= PLANE_IDS)
		return plane == PLANE_COUNTS ? sizeof(uint32_t) : sizeof(uint64_t);
	if (plane == PLANE_VALUE || spec->dtype == KVL_F64)
		return elements * dtype_size(spec->dtype);
	return elements * sizeof(float);
}

/* The entries that a shard of a table has. */
enum holding { HOLDS_ROWS, HOLDS_CANDIDATES, HOLDS_DELETIONS, HOLDING_COUNT };

/* What a shard of a table says of its entries. */
struct scope {
	enum holding holds;
	struct span hashes; /* of their ids */
	bool in_base;       /* they were saved earlier, so later ones may override them */
};

/* A table's steps. */
struct history {
	uint64_t step;
	uint64_t horizon; /* every deletion after this step is kept */
	uint32_t expire_after;
	uint64_t
		lag; /* of the stripe that is furthest behind, having missed a lost worker's push */
};

/* The last that every stripe has taken, so whatever is written later has a later one. */
static inline uint64_t history_common_step(const struct history *history)
{
	return history->step - history->lag;
}

/* One lane's part of a key. */
struct shard {
	const struct spec *spec;
	const struct updater *updater;
	uint64_t step;
	bool written;    /* by any set, push or restore */
	uint64_t first;  /* a tensor's first element; in a table, any number unique to the shard */
	uint64_t units;  /* may be 0 in a table */
	unsigned planes; /* bit i: it has plane i */
	const void *data[PLANE_COUNT];
	/*
	 * In place of `data`: copies the next units of a plane. For each plane the cursor starts as
	 * `cursor_bytes` of zeros.
	 */
	void (*read)(const struct shard *shard, enum plane plane, size_t units, void *cursor,
		     void *to);
	size_t cursor_bytes;
	const void *source;

	struct scope scope;
	struct history history;
};

/* A generation that is being written. It travels between servers as it is. */
struct draft {
	char path[PATH_BYTES];
	char nonce[40];
};

/*
 * On one server, before each save. Moves its claim to this folder, which it makes if need be.
 * -EBUSY if another job still has it at the deadline; -ENOLCK if the file system can't tell.
 */
int kvi_checkpoint_claim(const char *folder, uint64_t deadline, struct file_lock *claim);

/* On that server. Clears what failed saves left, and makes the next generation. */
int kvi_checkpoint_begin(const char *folder, struct draft *draft);

struct base;

/*
 * On every server. If the draft can't be seen from here, it fails with -EXDEV before writing, and
 * says that the servers share no disk. The report is text for kvi_checkpoint_commit; free it.
 * Shards that are in the base, which must be linked, are only reported. If there are none, the new
 * file becomes the base. The file of `objects` is reported too, unless that is NULL or empty.
 */
int kvi_checkpoint_write(const struct draft *draft, unsigned server, const struct shard *shards,
			 size_t count, struct base *base, const struct saved_file *objects,
			 char **report);

/*
 * On the first server again. When this returns 0 the checkpoint is durable. Shards of a key may
 * differ in their steps (the greatest counts), in written (any), and in planes.
 */
int kvi_checkpoint_commit(const struct draft *draft, const struct kvl_part *reports, size_t count,
			  struct kvl_part blob);
/* Removes a draft that won't be committed. */
void kvi_checkpoint_discard(const struct draft *draft);

/*
 * After a commit, the generations before it are verified, newest first, until one is sound. Then
 * the rest are removed; but if that one shares a base with the new one, the newest sound one that
 * doesn't is kept too. The caller does the verifying, so that all servers can share it.
 */
struct pruning {
	char next[PATH_BYTES]; /* the generation to verify; "" at the end */
	char committed[PATH_BYTES], damaged[PATH_BYTES];
	bool first;
};

void kvi_pruning_begin(struct pruning *pruning, const struct draft *committed);
/* `verdict` is the status of verifying `next`. What can't be removed waits for the next save. */
void kvi_pruning_advance(struct pruning *pruning, int verdict);

struct saved_shard {
	uint64_t first, units;
	unsigned planes;
	struct scope scope;
	unsigned server, file;
	uint64_t offsets[PLANE_COUNT]; /* in the file */
};

struct saved_key {
	struct spec spec; /* only name, dtype, count, shape, KVL_KEY_TABLE, seed and init_range */
	struct updater updater;
	uint64_t step;
	bool written;
	struct history history;
	struct saved_shard *shards; /* by `first`; a tensor's cover it exactly once */
	size_t shard_count;
};

struct checkpoint {
	char path[PATH_BYTES];  /* of the generation */
	struct saved_key *keys; /* by name, as strcmp orders them */
	size_t key_count;
	uint64_t blob_bytes;
	struct saved_file *files; /* by kind, and then by rank */
	size_t file_count, server_count;
	unsigned version;
	struct file_lock lock; /* on the manifest */
};

/*
 * Opens the newest committed generation in a folder, or the generation that the path itself names.
 * Checks the manifest, and each file's size and header. -ENOENT only if there is no checkpoint;
 * -EBADMSG for a damaged one, with the path of the one before it if that exists. No save removes
 * the generation until it is closed.
 */
int kvi_checkpoint_open(const char *folder, struct checkpoint **checkpoint);
/* Harmless on NULL. */
void kvi_checkpoint_close(struct checkpoint *checkpoint);

static inline bool checkpoint_has_objects(const struct checkpoint *checkpoint)
{
	return checkpoint->files[checkpoint->file_count - 2].kind == FILE_OBJECTS;
}

/*
 * Checks the checksums of one of `parts` shares of the files, so that servers divide the work. It
 * takes the file `trusted`, if there is one, as sound.
 */
int kvi_checkpoint_verify(const struct checkpoint *checkpoint, unsigned part, unsigned parts,
			  const struct file_version *trusted);

/* blob_bytes of it. */
int kvi_checkpoint_read_blob(const struct checkpoint *checkpoint, void *to);
