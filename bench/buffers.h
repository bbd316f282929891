/* The kinds of memory that a benchmark's buffers can be in. */
#pragma once

#include "support/base.h"

enum memory { MEMORY_ALLOC, MEMORY_REGISTERED, MEMORY_PLAIN };

/* The choices of --memory, in that order. */
extern const char *const memory_names[];

/* Call memory_free even after an error. */
int memory_acquire(kvl_node *node, enum memory kind, size_t bytes, char **buffer);
/* Ends the library's part in it. After an error kvl_close does that. */
int memory_give_back(kvl_node *node, enum memory kind, char *buffer);
void memory_free(enum memory kind, char *buffer);
