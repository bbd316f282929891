/* The manifest, and the reports from which it is made: both list files and keys. */
#pragma once

#include "checkpoint/io.h"
#include "checkpoint/key.h"

#define MANIFEST_NAME "manifest.json"
#define BLOB_NAME "blob.bin"
/* How the manifest of every version begins. */
#define MANIFEST_OPENING "{\"blake2b\":\""

/* A checkpoint's files are those of its servers, by rank, and then the blob. */
struct saved_file {
	char name[32];
	uint64_t bytes;
	struct checksum checksum;
};

static inline size_t checkpoint_servers(const struct checkpoint *checkpoint)
{
	return checkpoint->file_count - 1;
}

/* Has only its name. */
struct saved_file kvi_server_file(unsigned server);
/* Whether it is the name of a server's file, and of which. */
bool kvi_server_file_parse(const char *name, unsigned *server);

/* Reads the manifest at checkpoint->path into it. -ENOTSUP for a later version. */
int kvi_manifest_read(struct checkpoint *checkpoint);
/* That the files and keys make a whole checkpoint. The message doesn't name the manifest. */
int kvi_manifest_check(const struct checkpoint *checkpoint);
/* Durably, into a file that exists. */
int kvi_manifest_write(const struct checkpoint *checkpoint, int folder_fd, const char *name);

/* A report has one file, and a key for each shard in it. */
void kvi_report_open(struct document *report, const struct draft *draft,
		     const struct saved_file *file);
void kvi_report_add(struct document *report, size_t index, const struct saved_key *key);
int kvi_report_close(struct document *report);
/* Appends their files and keys to the checkpoint's, as they come. */
int kvi_reports_read(const struct draft *draft, const struct kvl_part *reports, size_t count,
		     struct checkpoint *checkpoint);
