/*
 * What every command shares with the library: errors, text, the clock, the options, element types,
 * growing arrays, threads and the reader of text files. The helpers below are the commands' own.
 */
#pragma once

#include <stdio.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/file.h"
#include "base/options.h"
#include "base/text.h"
#include "base/thread.h"

/* Cuts what doesn't fit. */
struct phrase phrase_of(const char *format, ...) PRINTF_LIKE(1, 2);
/* "" or "s" */
const char *plural(uint64_t count);
/* "worker 2" or "scheduler"; with a rank below 0, "worker". */
struct phrase node_name(enum kvl_role role, int rank);
struct phrase own_host_name(void);
/* The text of a short file in /sys or /proc, trimmed; empty if there is none. */
struct phrase read_kernel_file(const char *format, ...) PRINTF_LIKE(1, 2);

/*
 * Prints the text from that column on, in lines that are indented and end by `width`. They break at
 * spaces, but not within `a command`, which must survive being copied.
 */
void print_wrapped(const char *text, int column, int indent, int width);

/* The list is NULL, or ends in NULL. */
bool is_listed(const char *const *list, const char *word);

/* Unless the status is 0 or something has failed before, keeps it with kvl_error(). */
void keep_failure(struct failure *failure, int status);

/* Harmless on -1, which it leaves. */
void close_fd(int *fd);
