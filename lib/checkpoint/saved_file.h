/* What is known of a checkpoint's file. */
#pragma once

#include <sys/types.h>
#include <time.h>

#include "base/util.h"

/* BLAKE2b-512 in lower-case hex, as b2sum prints it. */
enum { CHECKSUM_DIGITS = 128 };

struct checksum {
	char hex[CHECKSUM_DIGITS + 1];
};

/* Tells a file from any other, and from itself before a write. Zeros match none. */
struct file_version {
	dev_t device;
	ino_t inode;
	struct timespec modified;
};

/* In the order of a manifest. A server has at most one of each but the blob. */
enum file_kind { FILE_KEYS, FILE_BASE, FILE_OBJECTS, FILE_BLOB };

/* As a manifest lists it. */
struct saved_file {
	char name[32];
	uint64_t bytes;
	struct checksum checksum;
	unsigned server;
	enum file_kind kind;
	uint64_t data_bytes; /* of a base: of all its arrays, which the manifest doesn't list */
};
