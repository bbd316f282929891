/* What committing and exporting need of reading, beyond checkpoint.h. */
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
};

void kvi_reader_open(struct reader *reader, const struct checkpoint *checkpoint);
/* As kvi_checkpoint_read. */
int kvi_reader_read(struct reader *reader, const struct saved_key *key,
		    const struct saved_shard *shard, enum plane plane, uint64_t first,
		    uint64_t units, void *to);
int kvi_reader_read_blob(struct reader *reader, uint64_t offset, uint64_t bytes, void *to);
void kvi_reader_close(struct reader *reader);
