/* An intrusive pairing heap: highest priority first, then lowest sequence. It never allocates. */
#pragma once

#include "base/util.h"

struct heap_entry {
	struct heap_entry *child, *sibling;
	uint64_t sequence;
	int32_t priority;
};

struct heap {
	struct heap_entry *top; /* NULL when empty */
};

static inline bool heap_precedes(const struct heap_entry *a, const struct heap_entry *b)
{
	return a->priority != b->priority ? a->priority > b->priority : a->sequence < b->sequence;
}

void kvi_heap_push(struct heap *heap, struct heap_entry *entry);
/* The heap must not be empty. */
struct heap_entry *kvi_heap_pop(struct heap *heap);
