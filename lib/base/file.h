/* Reading small files, and writing any. */
#pragma once

#include <sys/stat.h>

#include "base/util.h"

/*
 * Reads all of a file as a string, less a byte-order mark. Anything but UTF-8 is refused: no
 * encoding is guessed. `what` names the file in a message. `file` gets its metadata, or is NULL.
 */
int kvi_file_read_text(const char *what, const char *path, char *text, size_t size,
		       struct stat *file);
/* The same, given what open() has just returned, be it -1. It closes the descriptor. */
int kvi_file_take_text(const char *what, const char *path, int fd, char *text, size_t size);

/* pwrite and ftruncate, which past ulimit -f fail with EFBIG and raise no signal. */
ssize_t kvi_file_write_at(int fd, const void *data, size_t bytes, uint64_t offset);
int kvi_file_resize(int fd, uint64_t bytes);
