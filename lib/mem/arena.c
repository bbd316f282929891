#include "mem/arena.h"

#include "base/error.h"
#include "base/text.h"
#include "base/tree.h"

#define MAX_SCRATCH_ZONE_BYTES (64 * MiB)
enum { MAX_DOUBLINGS = 7 };

/* A block, or a gap between blocks. No two gaps touch. */
struct extent {
	struct list node;
	struct tree_node by_size; /* of a gap */
	size_t offset, bytes;
	bool is_gap;
};

struct zone {
	struct region region;
	struct list node;
	size_t block_count;
	struct list extents; /* by offset; they cover the region */
	struct tree gaps;
};

void kvi_arena_init(struct arena *arena)
{
	list_init(&arena->zones);
	list_init(&arena->retired);
	kvi_slab_init(&arena->extents, sizeof(struct extent));
}

static void retire_zone(struct arena *arena, struct zone *zone)
{
	list_remove(&zone->node);
	list_append(&arena->retired, &zone->node);
	arena->zone_count--;
	list_drain(struct extent, extent, &zone->extents, node)
		slab_give(&arena->extents, extent);
}

void kvi_arena_retire_huge(struct arena *arena)
{
	list_for_each(struct zone, zone, &arena->zones, node)
		if (!zone->block_count && zone->region.size > MAX_SCRATCH_ZONE_BYTES)
			retire_zone(arena, zone);
}

void kvi_arena_retire_all(struct arena *arena)
{
	list_drain(struct zone, zone, &arena->zones, node)
		retire_zone(arena, zone);
}

struct region *kvi_arena_next_retired(struct arena *arena)
{
	if (list_empty(&arena->retired))
		return NULL;
	return &container_of(list_shift(&arena->retired), struct zone, node)->region;
}

void kvi_arena_unmap(struct region *region)
{
	kvi_region_discard(region);
	kvi_region_unmap(region);
	free(container_of(region, struct zone, region));
}

static void unmap_retired(struct arena *arena)
{
	for (struct region *region; (region = kvi_arena_next_retired(arena));) {
		arena->hooks->retiring(arena->owner, region);
		kvi_arena_unmap(region);
	}
}

void kvi_arena_destroy(struct arena *arena)
{
	kvi_arena_retire_all(arena);
	unmap_retired(arena);
	kvi_slab_destroy(&arena->extents);
}

static void add_gap(struct zone *zone, struct extent *gap)
{
	gap->is_gap = true;
	gap->by_size.key = gap->bytes;
	kvi_tree_insert(&zone->gaps, &gap->by_size);
}

int kvi_arena_map(struct arena *arena, size_t bytes, struct region **region)
{
	size_t size = FIRST_ZONE_BYTES << min_u64(arena->zone_count / 2, MAX_DOUBLINGS);
	struct zone *zone = calloc(1, sizeof(*zone));

	if (!zone)
		return kvi_fail_memory(arena->what);
	while (arena->scratch && size < bytes && bytes <= MAX_SCRATCH_ZONE_BYTES)
		size *= 2;
	size = max_u64(size, round_up(bytes, CACHE_LINE));

	int status = kvi_region_map(&zone->region, size,
				    arena->shareable && size <= kvi_shareable_limit(), arena->what);

	if (status) {
		free(zone);
		return status;
	}
	zone->region.id = ++arena->last_id;
	*region = &zone->region;
	return 0;
}

/* Makes `taken` the start of the smallest gap that fits. False if none does. */
static bool carve(struct arena *arena, struct zone *zone, struct extent *taken, struct block *block)
{
	struct tree_node *fit = tree_at_least(&zone->gaps, taken->bytes);

	if (!fit)
		return false;

	struct extent *gap = container_of(fit, struct extent, by_size);

	kvi_tree_remove(&zone->gaps, fit);
	taken->offset = gap->offset;
	list_append(&gap->node, &taken->node); /* which is to say, before it */
	gap->offset += taken->bytes;
	gap->bytes -= taken->bytes;
	if (gap->bytes) {
		add_gap(zone, gap);
	} else {
		list_remove(&gap->node);
		slab_give(&arena->extents, gap);
	}
	zone->block_count++;
	*block = (struct block){&zone->region, zone->region.base + taken->offset, taken->bytes,
				taken};
	return true;
}

int kvi_arena_take(struct arena *arena, size_t bytes, struct block *block)
{
	if (bytes > SIZE_MAX / 2)
		return kvi_fail(-ENOMEM, "%s for %s is more than any host has",
				kvi_bytes_text(bytes).text, arena->what);

	struct extent *taken = slab_take(&arena->extents);

	if (!taken)
		return kvi_fail_memory(arena->what);
	*taken = (struct extent){.bytes = round_up(bytes, CACHE_LINE)};
	/* The oldest first, so that a small block doesn't keep a late and large zone alive. */
	list_for_each(struct zone, zone, &arena->zones, node)
		if (carve(arena, zone, taken, block))
			return 0;
	slab_give(&arena->extents, taken);
	return -ENOSPC;
}

int kvi_arena_add(struct arena *arena, struct region *region, size_t bytes, struct block *block)
{
	struct zone *zone = container_of(region, struct zone, region);
	struct extent *gap = slab_take(&arena->extents);
	struct extent *taken = gap ? slab_take(&arena->extents) : NULL;

	list_init(&zone->extents);
	list_append(&arena->zones, &zone->node);
	arena->zone_count++;
	if (gap) {
		*gap = (struct extent){.bytes = region->size};
		list_append(&zone->extents, &gap->node);
		add_gap(zone, gap);
	}
	if (!taken) {
		retire_zone(arena, zone);
		return kvi_fail_memory(arena->what);
	}
	*taken = (struct extent){.bytes = round_up(bytes, CACHE_LINE)};
	carve(arena, zone, taken, block);
	return 0;
}

int kvi_arena_alloc(struct arena *arena, size_t bytes, struct block *block)
{
	struct region *region;
	int status = kvi_arena_take(arena, bytes, block);

	if (status != -ENOSPC)
		return status;
	status = kvi_arena_map(arena, bytes, &region);
	if (status)
		return status;
	arena->hooks->created(arena->owner, region);
	status = kvi_arena_add(arena, region, bytes, block);
	unmap_retired(arena);
	return status;
}

static void absorb_if_gap(struct arena *arena, struct zone *zone, struct extent *freed,
			  struct list *neighbour)
{
	struct extent *gap = container_of(neighbour, struct extent, node);

	if (neighbour == &zone->extents || !gap->is_gap)
		return;
	freed->offset = min_u64(freed->offset, gap->offset);
	freed->bytes += gap->bytes;
	kvi_tree_remove(&zone->gaps, &gap->by_size);
	list_remove(&gap->node);
	slab_give(&arena->extents, gap);
}

void kvi_arena_put(struct arena *arena, const struct block *block)
{
	struct zone *zone = container_of(block->region, struct zone, region);
	struct extent *freed = block->extent;
	/* The first small zone stays, or a loop of alloc and free would register on every turn. */
	bool stays = &zone->node == arena->zones.next && zone->region.size == FIRST_ZONE_BYTES;

	stays |= arena->keeps_huge ||
		 (arena->scratch && zone->region.size <= MAX_SCRATCH_ZONE_BYTES);
	if (!--zone->block_count && !stays) {
		retire_zone(arena, zone);
		return;
	}
	if (arena->zeroed)
		memset(block->start, 0, block->bytes);
	absorb_if_gap(arena, zone, freed, freed->node.prev);
	absorb_if_gap(arena, zone, freed, freed->node.next);
	add_gap(zone, freed);
}

void kvi_arena_free(struct arena *arena, const struct block *block)
{
	kvi_arena_put(arena, block);
	unmap_retired(arena);
}
