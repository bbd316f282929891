/* Small files. */
#pragma once

#include <sys/stat.h>

#include "base/util.h"

/* Reads all of a file as a string, and its metadata. `what` names it in a message. */
int kvi_file_read_text(const char *what, const char *path, char *text, size_t size,
		       struct stat *file);
