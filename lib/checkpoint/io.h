/* Reading and writing large files, with their checksums. */
#pragma once

#include <sodium.h>

#include "base/error.h"
#include "base/options.h"
#include "checkpoint/saved_file.h"

struct checksum kvi_checksum_of(const void *data, size_t bytes);

/* Room for a folder of PATH_BYTES and any name in it. */
struct path {
	char text[PATH_BYTES + 256];
};

struct path kvi_path_join(const char *folder, const char *name);
/* Gives the last name in a path that doesn't end in a slash, and the folder that holds it. */
const char *kvi_path_split(const char *path, struct path *folder);

/* Returns a descriptor. */
int kvi_folder_open(const char *path);
/* Makes the folder's list of names durable. */
int kvi_folder_sync(const char *path);

bool kvi_file_versions_match(const struct file_version *a, const struct file_version *b);
/* Whether both exist, and are links to one file. */
bool kvi_paths_are_one_file(const char *a, const char *b);

struct input {
	int fd; /* -1 when closed */
	uint64_t bytes;
	struct file_version version;
	struct path path;
};

/* For files that must exist: one that is missing, or ends early, is -EBADMSG. */
int kvi_input_open(struct input *input, const char *folder, const char *name);
int kvi_input_read(const struct input *input, uint64_t offset, uint64_t bytes, void *to);
/* The same, into memory that the caller frees, also on failure. */
int kvi_input_load(const struct input *input, uint64_t offset, uint64_t bytes, char **text);
int kvi_input_checksum(const struct input *input, struct checksum *checksum);
void kvi_input_close(struct input *input);

/* Buffered. After a failure it does nothing, so only kvi_output_close needs checking. */
struct output {
	crypto_generichash_state hash;
	bool hashed;
	int fd;
	uint64_t offset; /* of the buffer in the file */
	char *buffer;
	size_t buffered;
	struct path path;
	struct failure failure;
};

enum output_flags {
	OUTPUT_HASHED = 1,   /* and so never seeks */
	OUTPUT_EXISTING = 2, /* the file must exist, where otherwise it must not */
};

/* `folder` names folder_fd in messages. */
void kvi_output_open(struct output *output, int folder_fd, const char *folder, const char *name,
		     unsigned flags);
/* For a file that the caller has opened. If that failed, `fd` is -1 and errno says why. */
void kvi_output_adopt(struct output *output, int fd, struct path path, unsigned flags);
void kvi_output_write(struct output *output, const void *data, size_t bytes);
void kvi_output_seek(struct output *output, uint64_t offset);
/* 0 if all of it is durable. `checksum` is NULL unless the output is hashed. */
int kvi_output_close(struct output *output, struct checksum *checksum);
