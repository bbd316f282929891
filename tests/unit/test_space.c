/* A space under random takes, gives, pins and compaction, against a list of its blocks. */
#include "unit.h"

#include "mem/space.h"

enum { SEEDS = 24, STEPS = 4000, ITEMS = 300, MARK_BYTES = 64 };

struct item {
	struct space_block block;
	bool is_live;
	uint64_t bytes;
	unsigned char mark; /* fills its first and last bytes */
	char *pinned_at;
};

static struct rig {
	uint64_t seed, passes, moves;
	struct budget budget;
	struct space space;
	struct item items[ITEMS];
} rig;

static void unmap_retired(void)
{
	list_drain(struct space_zone, zone, &rig.space.retired, node)
		kvi_space_unmap_zone(zone);
}

static void check_item(const struct item *item)
{
	const unsigned char *start = (unsigned char *)item->block.start;

	assert_true(!item->pinned_at || item->pinned_at == item->block.start);
	assert_int_equal((uintptr_t)start % CACHE_LINE, 0);
	for (size_t i = 0; i < min_u64(item->bytes, MARK_BYTES); i++)
		assert_true(start[i] == item->mark && start[item->bytes - 1 - i] == item->mark);
}

static size_t count_nodes(const struct tree_node *node)
{
	return node ? 1 + count_nodes(node->children[0]) + count_nodes(node->children[1]) : 0;
}

/* Blocks and gaps tile each zone, so none overlap. Returns the smallest gap that holds `bytes`. */
static uint64_t check_zones(uint64_t bytes)
{
	uint64_t size = rig.space.spare_bytes, used = 0, gaps = 0, best = UINT64_MAX;

	list_for_each(struct space_zone, zone, &rig.space.zones, node) {
		const struct space_block *block = &zone->head;
		const char *at = zone->region.base;
		uint64_t pins = 0, before = used;

		do {
			assert_true(block->start == at && block->zone == zone);
			at += block->bytes + block->gap.key;
			used += block->bytes;
			pins += block->pins;
			gaps += block->gap.key && !zone->is_dedicated;
			if (block->gap.key >= bytes && !zone->is_dedicated)
				best = min_u64(best, block->gap.key);
			block = container_of(block->node.next, struct space_block, node);
		} while (block != &zone->head);
		assert_ptr_equal(at, zone->region.base + zone->region.size);
		assert_true(zone->used && zone->used == used - before && zone->pins == pins);
		size += zone->region.size;
	}
	for (const struct item *item = rig.items; item < rig.items + ITEMS; item++)
		used -= item->is_live ? round_up(item->bytes, CACHE_LINE) : 0;
	assert_int_equal(used, 0);
	assert_int_equal(count_nodes(rig.space.gaps.root), gaps);
	assert_true(rig.space.size == size && rig.budget.held == size);
	return best;
}

/* As a server does it. */
static bool make_room_and_take(struct item *item)
{
	struct space_zone *zone;

	rig.passes++;
	while (!kvi_space_take(&rig.space, &item->block, item->bytes)) {
		if (kvi_space_map_zone(&rig.budget, rig.space.size, item->bytes, &zone) == 0) {
			kvi_space_add_zone(&rig.space, zone);
			assert_true(kvi_space_take(&rig.space, &item->block, item->bytes));
			break;
		}
		if (kvi_space_retire_spares(&rig.space))
			continue;
		if (!kvi_space_compact(&rig.space, rig.passes))
			return false;
		rig.moves++;
	}
	return true;
}

/* After a refusal, no zone that could be closed up has the room. */
static void check_refusal(uint64_t bytes)
{
	list_for_each(const struct space_zone, zone, &rig.space.zones, node)
		if (!zone->pins && !zone->is_dedicated && bytes <= 16 * MiB)
			assert_true(zone->region.size - zone->used < round_up(bytes, CACHE_LINE));
}

static void take(struct item *item)
{
	uint64_t most = random_below(&rig.seed, 200) ? UINT64_C(64) << random_below(&rig.seed, 15)
						     : 20 * MiB;

	*item = (struct item){.bytes = random_below(&rig.seed, most),
			      .mark = (unsigned char)(1 + random_below(&rig.seed, 255))};

	uint64_t best = check_zones(round_up(item->bytes, CACHE_LINE));

	item->is_live = make_room_and_take(item);
	if (!item->is_live)
		check_refusal(item->bytes);
	if (!item->is_live || !item->bytes)
		return;
	if (best != UINT64_MAX && item->bytes <= 16 * MiB)
		assert_int_equal(item->block.bytes + item->block.gap.key, best);

	size_t marked = min_u64(item->bytes, MARK_BYTES);

	memset(item->block.start, item->mark, marked);
	memset(item->block.start + item->bytes - marked, item->mark, marked);
}

static void give(struct item *item)
{
	check_item(item);
	if (item->block.pins)
		space_unpin(&item->block);
	kvi_space_give(&rig.space, &item->block);
	item->is_live = false;
}

static void take_a_step(bool pins)
{
	struct item *item = &rig.items[random_below(&rig.seed, ITEMS)];

	if (!item->is_live) {
		take(item);
	} else if (pins && !item->block.pins && !random_below(&rig.seed, 16)) {
		space_pin(&item->block);
		item->pinned_at = item->block.start;
	} else {
		give(item);
	}
	if (!random_below(&rig.seed, 64))
		kvi_space_tick(&rig.space);
	unmap_retired();
}

TEST(blocks_keep_their_bytes_and_the_accounts_add_up)
{
	const char *wanted = getenv("SPACE_SEEDS");
	uint64_t seeds = wanted ? strtoull(wanted, NULL, 10) : SEEDS, moves = 0;

	for (uint64_t seed = 1; seed <= seeds; seed++) {
		rig = (struct rig){.seed = seed};
		kvi_budget_init(
			&rig.budget,
			(struct memory_limit){(4 << seed % 4) * MiB, "its", MEMORY_RESIDENT}, 0);
		kvi_space_init(&rig.space, &rig.budget);
		for (int step = 0; step < STEPS; step++)
			take_a_step(seed % 3);
		for (struct item *item = rig.items; item < rig.items + ITEMS; item++)
			if (item->is_live)
				give(item);
		kvi_space_tick(&rig.space);
		kvi_space_tick(&rig.space);
		unmap_retired();
		assert_int_equal(rig.budget.held, 0);
		moves += rig.moves;
	}
	assert_true(moves > 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(blocks_keep_their_bytes_and_the_accounts_add_up),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
