/*
 * Carves blocks out of a few large regions, since each region costs a registration, a descriptor
 * and a mapping in every peer. What is free is recorded outside them, where no peer can write.
 */
#pragma once

#include "base/list.h"
#include "base/slab.h"
#include "mem/region.h"

/* Small at first, so that a small job fits the usual memlock limit of 8 MiB. */
#define FIRST_ZONE_BYTES (2 * MiB)

struct arena_hooks {
	void (*created)(void *owner, struct region *region); /* before any page is touched */
	void (*retiring)(void *owner, struct region *region);
};

struct arena {
	const struct arena_hooks *hooks;
	void *owner;
	const char *what; /* for messages */
	bool shareable;   /* as far as ulimit -f allows: a larger region is private */
	bool zeroed;      /* blocks start as zeros */
	bool scratch;     /* blocks come and go all the time, so all but huge regions stay */
	struct list zones;
	unsigned zone_count;
	uint32_t last_id;
	struct slab extents;
};

struct block {
	struct region *region;
	char *start; /* on a cache line */
	size_t bytes;
	struct extent *extent;
};

/* The caller has set the fields before `zones`, and cleared the rest. */
void kvi_arena_init(struct arena *arena);
void kvi_arena_destroy(struct arena *arena);

int kvi_arena_alloc(struct arena *arena, size_t bytes, struct block *block);
void kvi_arena_free(struct arena *arena, const struct block *block);
