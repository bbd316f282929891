/* The manifest, and the reports from which it is made: both list files and keys. */
#pragma once

#include "checkpoint/io.h"
#include "checkpoint/key.h"

#define MANIFEST_NAME "manifest.json"
#define BLOB_NAME "blob.bin"
/* How the manifest of every version begins. */
#define MANIFEST_OPENING "{\"blake2b\":\""

static inline size_t blob_file(const struct checkpoint *checkpoint)
{
	return checkpoint->file_count - 1;
}

/* Has only its name, its server and its kind. */
struct saved_file kvi_server_file(unsigned server, enum file_kind kind);
/* Whether it is the name of one of a server's files. It gets what kvi_server_file gives. */
bool kvi_server_file_parse(const char *name, struct saved_file *file);
/* For qsort: the order of a manifest. */
int kvi_server_files_compare(const void *left, const void *right);

/* Reads the manifest at checkpoint->path into it. -ENOTSUP for a later version. */
int kvi_manifest_read(struct checkpoint *checkpoint);
/*
 * That the files and keys make a whole checkpoint; and tells each shard its file. The message
 * doesn't name the manifest.
 */
int kvi_manifest_check(struct checkpoint *checkpoint);
/* Durably, into a file that exists. */
int kvi_manifest_write(const struct checkpoint *checkpoint, int folder_fd, const char *name);

/* A report has a server's files, and a key for each shard in them. */
void kvi_report_open(struct document *report, const struct draft *draft,
		     const struct saved_file *files, size_t count);
void kvi_report_add(struct document *report, size_t index, const struct saved_key *key);
int kvi_report_close(struct document *report);
/* Appends their files and keys to the checkpoint's, as they come. */
int kvi_reports_read(const struct draft *draft, const struct kvl_part *reports, size_t count,
		     struct checkpoint *checkpoint);
