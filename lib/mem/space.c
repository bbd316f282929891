#include "mem/space.h"

#include "base/error.h"

#define MAX_SHARED_BLOCK (MAX_SHARED_ZONE / 4)
#define SMALL_ZONE_UNIT (64 * KiB)

/* A spare stays for the longer time if the space has as much in use, and the budget as much left.
 */
enum { SHORT_SPARE_TICKS = 2, LONG_SPARE_TICKS = 60 };

#define for_each_zone(item, list) list_for_each(struct space_zone, item, list, node)
#define for_each_block(item, zone) list_for_each(struct space_block, item, &(zone)->head.node, node)

void kvi_space_init(struct space *space, struct budget *budget)
{
	*space = (struct space){.budget = budget};
	list_init(&space->zones);
	list_init(&space->spares);
	list_init(&space->retired);
}

/* ---- Gaps ----------------------------------------------------------------------------------- */

static void set_gap(struct space *space, struct space_block *block, uint64_t bytes)
{
	if (block->zone->is_open && block->gap.key)
		kvi_tree_remove(&space->gaps, &block->gap);
	block->gap.key = bytes;
	if (block->zone->is_open && bytes)
		kvi_tree_insert(&space->gaps, &block->gap);
}

static void set_open(struct space *space, struct space_zone *zone, bool is_open)
{
	struct space_block *block = &zone->head;

	if (zone->is_open == is_open)
		return;
	zone->is_open = is_open;
	do {
		if (block->gap.key)
			(is_open ? kvi_tree_insert : kvi_tree_remove)(&space->gaps, &block->gap);
		block = container_of(block->node.next, struct space_block, node);
	} while (block != &zone->head);
}

static void link_block(struct space *space, struct space_block *block, struct space_block *before)
{
	uint64_t rest = before->gap.key - block->bytes;

	block->zone = before->zone;
	block->start = before->start + before->bytes;
	block->gap.key = 0;
	list_append(before->node.next, &block->node);
	set_gap(space, before, 0);
	set_gap(space, block, rest);
	block->zone->used += block->bytes;
}

static void unlink_block(struct space *space, struct space_block *block)
{
	struct space_block *before = container_of(block->node.prev, struct space_block, node);
	struct space_zone *zone = block->zone;

	set_gap(space, before, before->gap.key + block->bytes + block->gap.key);
	set_gap(space, block, 0);
	zone->is_scattered |= block->node.next != &zone->head.node;
	zone->used -= block->bytes;
	list_remove(&block->node);
}

/* The block before the smallest gap that is large enough, or NULL. */
static struct space_block *find_gap(const struct space *space, uint64_t bytes)
{
	struct tree_node *gap = tree_at_least(&space->gaps, bytes);

	return gap ? container_of(gap, struct space_block, gap) : NULL;
}

/* ---- Zones ---------------------------------------------------------------------------------- */

static void make_spare(struct space *space, struct space_zone *zone)
{
	set_open(space, zone, false);
	zone->idle_ticks = 0;
	zone->is_scattered = false;
	list_remove(&zone->node);
	list_append(&space->spares, &zone->node);
	space->spare_bytes += zone->region.size;
}

static void retire(struct space *space, struct space_zone *zone)
{
	list_remove(&zone->node);
	list_append(&space->retired, &zone->node);
	space->size -= zone->region.size;
	kvi_budget_give(space->budget, zone->region.size);
}

static void retire_spare(struct space *space, struct space_zone *zone)
{
	space->spare_bytes -= zone->region.size;
	retire(space, zone);
}

static bool suits(const struct space_zone *zone, uint64_t bytes)
{
	if (zone->region.size < bytes || zone->is_dedicated != (bytes > MAX_SHARED_BLOCK))
		return false;
	return !zone->is_dedicated || zone->region.size - bytes <= bytes / 8;
}

static struct space_block *use_spare(struct space *space, uint64_t bytes)
{
	for_each_zone(zone, &space->spares)
	{
		if (!suits(zone, bytes))
			continue;
		space->spare_bytes -= zone->region.size;
		list_remove(&zone->node);
		list_append(&space->zones, &zone->node);
		set_open(space, zone, !zone->is_dedicated);
		return &zone->head;
	}
	return NULL;
}

/* A larger region is backed by huge pages to its end. */
static uint64_t whole_pages(uint64_t bytes)
{
	return round_up(bytes, bytes > MiB ? HUGE_PAGE_BYTES : SMALL_ZONE_UNIT);
}

/* Zones grow with the space, and shrink again near the limit, which other lanes share. */
static uint64_t choose_zone_bytes(const struct budget *budget, uint64_t space_size, uint64_t bytes)
{
	uint64_t usual =
		clamp_u64(max_u64(space_size / 4, 2 * bytes), HUGE_PAGE_BYTES, MAX_SHARED_ZONE);

	if (bytes > MAX_SHARED_BLOCK)
		return whole_pages(bytes);
	return whole_pages(max_u64(max_u64(bytes, 1), min_u64(usual, kvi_budget_left(budget) / 4)));
}

int kvi_space_map_zone(struct budget *budget, uint64_t space_size, uint64_t block_bytes,
		       struct space_zone **made)
{
	uint64_t bytes = choose_zone_bytes(budget, space_size, block_bytes);
	int status = kvi_budget_take(budget, bytes, "objects");

	if (status)
		return status;

	struct space_zone *zone = *made = calloc(1, sizeof(*zone));

	status = zone ? kvi_region_map(&zone->region, bytes, false, "objects")
		      : kvi_fail_memory("objects");
	if (status) {
		kvi_budget_give(budget, bytes);
		free(zone);
		return status;
	}
	zone->is_dedicated = block_bytes > MAX_SHARED_BLOCK;
	zone->head =
		(struct space_block){.start = zone->region.base, .zone = zone, .gap.key = bytes};
	list_init(&zone->head.node);
	list_init(&zone->node);
	return 0;
}

/* No spare would do, so the oldest goes. Or they would pile up under sizes that keep changing. */
void kvi_space_add_zone(struct space *space, struct space_zone *zone)
{
	if (!list_empty(&space->spares))
		retire_spare(space, list_first(&space->spares, struct space_zone, node));
	space->size += zone->region.size;
	make_spare(space, zone);
}

void kvi_space_unmap_zone(struct space_zone *zone)
{
	kvi_region_unmap(&zone->region);
	free(zone);
}

static void tick_spares(struct space *space)
{
	uint64_t worth_keeping = min_u64(space->used, kvi_budget_left(space->budget));

	for_each_zone(zone, &space->spares)
	{
		/* A dedicated zone may be an eighth larger than its block. */
		bool is_cheap = space->spare_bytes <= worth_keeping + worth_keeping / 4;

		if (++zone->idle_ticks >= (is_cheap ? LONG_SPARE_TICKS : SHORT_SPARE_TICKS))
			retire_spare(space, zone);
	}
}

bool kvi_space_retire_spares(struct space *space)
{
	bool had_any = !list_empty(&space->spares);

	for_each_zone(zone, &space->spares) retire_spare(space, zone);
	return had_any;
}

void kvi_space_close(struct space *space)
{
	kvi_space_retire_spares(space);
	for_each_zone(zone, &space->zones) retire(space, zone);
}

void kvi_space_absorb(struct space *space, struct space *other)
{
	kvi_space_retire_spares(other);
	for (struct tree_node *gap; (gap = other->gaps.root);) {
		kvi_tree_remove(&other->gaps, gap);
		kvi_tree_insert(&space->gaps, gap);
	}
	list_drain(struct space_zone, zone, &other->zones, node)
		list_append(&space->zones, &zone->node);
	space->size += other->size;
	space->used += other->used;
	other->size = other->used = 0;
}

/* ---- Blocks --------------------------------------------------------------------------------- */

bool kvi_space_take(struct space *space, struct space_block *block, uint64_t bytes)
{
	*block = (struct space_block){.bytes = round_up(bytes, CACHE_LINE)};
	if (!bytes)
		return true;

	struct space_block *before =
		bytes > MAX_SHARED_BLOCK ? NULL : find_gap(space, block->bytes);

	if (!before && !(before = use_spare(space, block->bytes)))
		return false;
	link_block(space, block, before);
	space->used += block->bytes;
	return true;
}

void kvi_space_give(struct space *space, struct space_block *block)
{
	if (!block->zone)
		return;
	unlink_block(space, block);
	space->used -= block->bytes;
	if (!block->zone->used)
		make_spare(space, block->zone);
}

/* ---- Compaction ----------------------------------------------------------------------------- */

static uint64_t free_bytes(const struct space_zone *zone)
{
	return zone->region.size - zone->used;
}

/* Moves its blocks into the gaps of other zones, until one finds none. */
static bool evacuate(struct space *space, struct space_zone *zone)
{
	set_open(space, zone, false);
	for_each_block(block, zone)
	{
		struct space_block *before = find_gap(space, block->bytes);
		const char *old = block->start;

		if (!before) {
			set_open(space, zone, true);
			return false;
		}
		unlink_block(space, block);
		link_block(space, block, before);
		memcpy(block->start, old, block->bytes);
		zone->slid_in = 0; /* should some stay, it has new gaps to close */
	}
	retire(space, zone);
	return true;
}

/* Moves its blocks down, so that their gaps become one. */
static void slide(struct space *space, struct space_zone *zone)
{
	set_open(space, zone, false);
	zone->is_scattered = false;
	for_each_block(block, zone)
	{
		struct space_block *before =
			container_of(block->node.prev, struct space_block, node);
		uint64_t gap = before->gap.key;

		zone->is_scattered |= gap && block->pins;
		if (!gap || block->pins)
			continue;
		block->start = memmove(block->start - gap, block->start, block->bytes);
		block->gap.key += gap;
		before->gap.key = 0;
	}
	set_open(space, zone, true);
}

static bool evacuate_emptiest(struct space *space)
{
	struct space_zone *emptiest = NULL;
	uint64_t all_free = 0;

	for_each_zone(zone, &space->zones)
	{
		if (zone->is_dedicated)
			continue;
		all_free += free_bytes(zone);
		if (!zone->pins && (!emptiest || zone->used < emptiest->used))
			emptiest = zone;
	}
	return emptiest && all_free >= emptiest->region.size && evacuate(space, emptiest);
}

bool kvi_space_compact(struct space *space, uint64_t pass)
{
	struct space_zone *to_slide = NULL;

	if (evacuate_emptiest(space))
		return true;
	for_each_zone(zone, &space->zones)
	{
		if (!zone->is_dedicated && zone->is_scattered && zone->slid_in < pass &&
		    (!to_slide || free_bytes(zone) > free_bytes(to_slide)))
			to_slide = zone;
	}
	if (to_slide) {
		to_slide->slid_in = pass;
		slide(space, to_slide);
	}
	return to_slide;
}

void kvi_space_tick(struct space *space)
{
	tick_spares(space);
	if (space_is_wasteful(space))
		evacuate_emptiest(space);
}
