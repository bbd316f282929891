/* Pieces of messages. */
#pragma once

#include "base/util.h"

/* A short string that is returned by value: printf("%s", kvi_bytes_text(n).text). */
struct phrase {
	char text[160];
};

/* "64 MiB" */
struct phrase kvi_bytes_text(uint64_t bytes);
/* "worker 2", "workers 0, 3-7" or "no workers": the ranks below `count` that are chosen. */
struct phrase kvi_ranks_text(const char *noun, const bool *chosen, size_t count);

/* These cut what doesn't fit. */
void kvi_text_copy(char *buffer, size_t size, const char *text);
void kvi_text_append(char *buffer, size_t size, const char *format, ...) PRINTF_LIKE(3, 4);

/* The place of `name` in a list that commas or spaces divide, or -1. */
int kvi_list_place(const char *list, const char *name);

/* Copies without surrounding white space or a byte-order mark. False if it doesn't fit. */
bool kvi_text_trim(char *buffer, size_t size, const char *text);
/* Ends a peer's text within its field, and blots out control characters and bad UTF-8. */
void kvi_text_sanitize(char *buffer, size_t size);
/* Whether it ends within `size`, isn't empty, and is UTF-8 with no control characters. */
bool kvi_text_is_name(const char *text, size_t size);
