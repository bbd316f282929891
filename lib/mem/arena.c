#include "mem/arena.h"

#include "base/array.h"
#include "base/error.h"
#include "base/text.h"

#define MAX_SCRATCH_ZONE_BYTES (64 * MiB)
enum { MAX_DOUBLINGS = 7 };

struct extent {
	size_t offset, bytes;
};

struct zone {
	struct region region;
	struct list node;
	size_t block_count;
	struct extent *gaps; /* by offset; no two touch */
	size_t gap_count, gap_capacity;
};

void kvi_arena_init(struct arena *arena)
{
	list_init(&arena->zones);
}

static void retire_zone(struct arena *arena, struct zone *zone)
{
	arena->hooks->retiring(arena->owner, &zone->region);
	kvi_region_discard(&zone->region);
	kvi_region_unmap(&zone->region);
	list_remove(&zone->node);
	arena->zone_count--;
	free(zone->gaps);
	free(zone);
}

void kvi_arena_destroy(struct arena *arena)
{
	list_drain(struct zone, zone, &arena->zones, node)
		retire_zone(arena, zone);
}

static int add_zone(struct arena *arena, size_t bytes, struct zone **added)
{
	size_t usual = FIRST_ZONE_BYTES << min_u64(arena->zone_count / 2, MAX_DOUBLINGS);
	struct zone *zone = calloc(1, sizeof(*zone));

	if (!zone || !array_reserve(zone->gaps, zone->gap_capacity, 2)) {
		free(zone);
		return kvi_fail_memory(arena->what);
	}

	while (arena->scratch && usual < bytes && bytes <= MAX_SCRATCH_ZONE_BYTES)
		usual *= 2;

	int status =
		kvi_region_map(&zone->region, max_u64(usual, bytes), arena->shareable, arena->what);

	if (status) {
		free(zone->gaps);
		free(zone);
		return status;
	}
	zone->region.id = ++arena->last_id;
	zone->gaps[zone->gap_count++] = (struct extent){0, zone->region.size};
	list_append(&arena->zones, &zone->node);
	arena->zone_count++;
	arena->hooks->created(arena->owner, &zone->region);
	*added = zone;
	return 0;
}

static void remove_gap(struct zone *zone, size_t index)
{
	zone->gap_count--;
	memmove(&zone->gaps[index], &zone->gaps[index + 1],
		(zone->gap_count - index) * sizeof(struct extent));
}

static int carve(struct zone *zone, size_t index, size_t bytes, struct block *block)
{
	/* Room for a gap beside every block, so that freeing can't fail. */
	if (!array_reserve(zone->gaps, zone->gap_capacity, zone->block_count + 2))
		return kvi_fail_memory("a list of blocks");

	struct extent *gap = &zone->gaps[index];

	*block = (struct block){&zone->region, zone->region.base + gap->offset, bytes};
	gap->offset += bytes;
	gap->bytes -= bytes;
	if (!gap->bytes)
		remove_gap(zone, index);
	zone->block_count++;
	return 0;
}

int kvi_arena_alloc(struct arena *arena, size_t bytes, struct block *block)
{
	if (bytes > SIZE_MAX / 2)
		return kvi_fail(-ENOMEM, "%s for %s is more than any host has",
				kvi_bytes_text(bytes).text, arena->what);
	bytes = round_up(bytes, CACHE_LINE);
	list_for_each(struct zone, zone, &arena->zones, node)
		for (size_t i = 0; i < zone->gap_count; i++)
			if (zone->gaps[i].bytes >= bytes)
				return carve(zone, i, bytes, block);

	struct zone *zone;
	int status = add_zone(arena, bytes, &zone);

	return status ? status : carve(zone, 0, bytes, block);
}

static void add_gap(struct zone *zone, struct extent gap)
{
	size_t at = zone->gap_count;

	while (at > 0 && zone->gaps[at - 1].offset > gap.offset)
		at--;
	if (at < zone->gap_count && gap.offset + gap.bytes == zone->gaps[at].offset) {
		gap.bytes += zone->gaps[at].bytes;
		remove_gap(zone, at);
	}
	if (at > 0 && zone->gaps[at - 1].offset + zone->gaps[at - 1].bytes == gap.offset) {
		zone->gaps[at - 1].bytes += gap.bytes;
		return;
	}
	memmove(&zone->gaps[at + 1], &zone->gaps[at], (zone->gap_count++ - at) * sizeof(gap));
	zone->gaps[at] = gap;
}

void kvi_arena_free(struct arena *arena, const struct block *block)
{
	struct zone *zone = container_of(block->region, struct zone, region);
	/* The first small zone stays, or a loop of alloc and free would register on every turn. */
	bool stays = &zone->node == arena->zones.next && zone->region.size == FIRST_ZONE_BYTES;

	stays |= arena->scratch && zone->region.size <= MAX_SCRATCH_ZONE_BYTES;
	if (!--zone->block_count && !stays) {
		retire_zone(arena, zone);
		return;
	}
	if (arena->zeroed)
		memset(block->start, 0, block->bytes);
	add_gap(zone, (struct extent){(size_t)(block->start - zone->region.base), block->bytes});
}
