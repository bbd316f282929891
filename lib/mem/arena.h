/*
 * Carves blocks out of a few large regions, since each region costs a registration, a descriptor
 * and a mapping in every peer. What is free is recorded outside them, where no peer can write.
 */
#pragma once

#include <stdatomic.h>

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
	const struct arena_hooks *hooks; /* only for destroy, alloc and free */
	void *owner;
	const char *what; /* for messages */
	bool shareable;   /* as far as ulimit -f allows: a larger region is private */
	bool zeroed;      /* blocks start as zeros */
	bool scratch;     /* blocks come and go all the time, so all but huge regions stay */
	bool keeps_huge;  /* so do those, until kvi_arena_retire_huge */
	struct list zones;
	struct list retired; /* zones that are empty, and still mapped */
	atomic_uint zone_count;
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

/*
 * The same in steps, for an owner that guards the arena with a lock. Only mapping and unmapping are
 * slow, and they need no lock, though only one thread at a time may map.
 */

/* -ENOSPC, with no message, if it takes another region. */
int kvi_arena_take(struct arena *arena, size_t bytes, struct block *block);
int kvi_arena_map(struct arena *arena, size_t bytes, struct region **region);
/* Takes the block from the new region. If that fails the region is retired. */
int kvi_arena_add(struct arena *arena, struct region *region, size_t bytes, struct block *block);

/* May retire the block's region. */
void kvi_arena_put(struct arena *arena, const struct block *block);
/* Retires the huge regions that are empty. */
void kvi_arena_retire_huge(struct arena *arena);
void kvi_arena_retire_all(struct arena *arena);
/* A retired region, which the caller must unmap; NULL if there is none. */
struct region *kvi_arena_next_retired(struct arena *arena);
void kvi_arena_unmap(struct region *region);
