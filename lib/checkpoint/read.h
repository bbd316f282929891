/* What committing, loading and exporting need of reading, beyond checkpoint.h. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/io.h"

/* Checks each file's size and header against the manifest, and fills in the shards' offsets. */
int kvi_checkpoint_locate(struct checkpoint *checkpoint);

/* Keeps the last file open, for runs of small reads. One thread's. */
struct reader {
	const struct checkpoint *checkpoint;
	size_t file;
	struct input input;
	char *block; /* for kvi_reader_gather */
	char *ahead; /* for kvi_reader_read_ahead: these bytes of the open file */
	struct span ahead_span;
};

void kvi_reader_open(struct reader *reader, const struct checkpoint *checkpoint);
/* `first` counts units from the shard's start. */
int kvi_reader_read(struct reader *reader, const struct saved_key *key,
		    const struct saved_shard *shard, enum plane plane, uint64_t first,
		    uint64_t units, void *to);

/* A unit to read, and the caller's name for it. */
struct pick {
	uint64_t place, tag;
};

/* Some units of one shard, by rising place. */
struct picks {
	const struct saved_shard *shard;
	const struct pick *list;
	size_t count;
	uint64_t origin; /* the place of the shard's first unit */
	void *(*destination)(void *context, uint64_t tag);
	void *context;
};

/* Reads neighbours in one go, and skips the larger gaps. A plane that the shard lacks is zeros. */
int kvi_reader_gather(struct reader *reader, const struct saved_key *key, enum plane plane,
		      const struct picks *picks);

/* Bytes that the file has. A short read also fetches those that follow, for the next. */
int kvi_reader_read_ahead(struct reader *reader, size_t file, uint64_t offset, uint64_t bytes,
			  void *to);
/* Returns -EBADMSG: the file is damaged, as this thread's error says. */
int kvi_reader_blame(struct reader *reader, size_t file);

int kvi_reader_read_blob(struct reader *reader, uint64_t offset, uint64_t bytes, void *to);
void kvi_reader_close(struct reader *reader);
