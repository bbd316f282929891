/* The heap, the slab and the arena, each driven at random beside a plain model. */
#include "unit.h"

#include <malloc.h>

#include "base/buffer_cache.h"
#include "base/heap.h"
#include "base/slab.h"
#include "base/tree.h"
#include "mem/arena.h"

enum { ITEMS = 300, STEPS = 20000 };

TEST(the_heap_gives_high_priorities_first_and_equals_in_order)
{
	static const int32_t priorities[] = {INT32_MIN, -1, 0, 1, INT32_MAX};
	struct heap_entry entries[ITEMS];
	struct heap_entry *sorted[ITEMS]; /* the next to come out is last */
	bool queued[ITEMS] = {0};
	struct heap heap = {0};
	uint64_t seed = 1;
	size_t count = 0;

	for (uint64_t step = 0; step < STEPS || count; step++) {
		size_t item = random_below(&seed, ITEMS);

		if (step >= STEPS || queued[item]) {
			assert_ptr_equal(kvi_heap_pop(&heap), sorted[--count]);
			queued[sorted[count] - entries] = false;
			continue;
		}

		int32_t priority = priorities[random_below(&seed, ARRAY_SIZE(priorities))];
		size_t place = count++;

		entries[item] = (struct heap_entry){.sequence = step, .priority = priority};
		kvi_heap_push(&heap, &entries[item]);
		queued[item] = true;
		for (; place > 0 && sorted[place - 1]->priority >= priority; place--)
			sorted[place] = sorted[place - 1];
		sorted[place] = &entries[item];
	}
	assert_null(heap.top);
}

TEST(a_slab_finds_live_handles_and_no_others)
{
	uint64_t *objects[ITEMS] = {0};
	uint64_t handles[ITEMS] = {0};
	uint64_t seed = 2;
	uint32_t live = 0;
	struct slab slab;

	kvi_slab_init(&slab, 3 * sizeof(uint64_t));
	for (int step = 0; step < STEPS; step++) {
		size_t item = random_below(&seed, ITEMS);

		assert_ptr_equal(slab_find(&slab, handles[item]), objects[item]);
		if (objects[item]) {
			assert_int_equal(objects[item][0], handles[item]);
			assert_int_equal(objects[item][2], item);
			slab_give(&slab, objects[item]);
			objects[item] = NULL;
			live--;
		} else {
			objects[item] = slab_take(&slab);
			assert_int_equal((uintptr_t)objects[item] % 16, 0);
			objects[item][0] = handles[item] = slab_handle(objects[item]);
			objects[item][2] = item;
			live++;
		}
		assert_int_equal(slab.used, live);
	}
	assert_in_range(slab.capacity, live, 2 * ITEMS);
	assert_null(slab_find(&slab, UINT64_MAX));
	assert_null(slab_find(&slab, slab.capacity));
	kvi_slab_destroy(&slab);
}

/* No path of an AVL tree is longer than 1.44 times the logarithm of its size. */
static void assert_balanced(const struct tree_node *node)
{
	unsigned left = node->children[0] ? node->children[0]->height : 0;
	unsigned right = node->children[1] ? node->children[1]->height : 0;

	assert_in_range(node->height - left, 1, 2);
	assert_in_range(node->height - right, 1, 2);
	assert_int_equal(node->height, 1 + max_u64(left, right));
}

TEST(a_tree_finds_the_least_key_and_stays_balanced)
{
	struct tree_node nodes[200] = {0};
	bool present[ARRAY_SIZE(nodes)] = {0};
	struct tree tree = {0};
	uint64_t seed = 5;

	for (size_t step = 0; step < STEPS / 4; step++) {
		bool in_order = step < ARRAY_SIZE(nodes);
		size_t index = in_order ? step : random_below(&seed, ARRAY_SIZE(nodes));
		uint64_t wanted = random_below(&seed, 210), least = UINT64_MAX;

		if (present[index]) {
			kvi_tree_remove(&tree, &nodes[index]);
		} else {
			nodes[index].key = in_order ? step : random_below(&seed, 200);
			kvi_tree_insert(&tree, &nodes[index]);
		}
		present[index] = !present[index];
		for (size_t i = 0; i < ARRAY_SIZE(nodes); i++) {
			if (present[i])
				assert_balanced(&nodes[i]);
			if (present[i] && nodes[i].key >= wanted)
				least = min_u64(least, nodes[i].key);
		}

		const struct tree_node *found = tree_at_least(&tree, wanted);

		assert_int_equal(found ? found->key : UINT64_MAX, least);
	}
}

struct region_counts {
	unsigned created, retired;
};

static void count_created(void *owner, struct region *region)
{
	assert_int_equal(region->id, ++((struct region_counts *)owner)->created);
}

static void count_retired(void *owner, struct region *region)
{
	assert_non_null(region->base);
	((struct region_counts *)owner)->retired++;
}

static void open_arena(struct arena *arena, struct region_counts *counts)
{
	static const struct arena_hooks hooks = {count_created, count_retired};

	*arena = (struct arena){.hooks = &hooks, .owner = counts, .what = "a test", .zeroed = true};
	kvi_arena_init(arena);
}

static bool holds_only(const struct block *block, char byte)
{
	return block->start[0] == byte && !memcmp(block->start, block->start + 1, block->bytes - 1);
}

TEST(arena_blocks_are_aligned_zeroed_and_apart)
{
	struct block blocks[100] = {0};
	struct region_counts counts = {0};
	struct arena arena;
	uint64_t seed = 3;

	open_arena(&arena, &counts);
	for (int step = 0; step < STEPS / 4; step++) {
		char mark = (char)(1 + random_below(&seed, ARRAY_SIZE(blocks)));
		struct block *block = &blocks[mark - 1];
		size_t bytes = 1 + random_below(&seed, step % 50 ? 64 * KiB : 3 * MiB);

		if (block->start) {
			assert_true(holds_only(block, mark));
			kvi_arena_free(&arena, block);
			block->start = NULL;
			continue;
		}
		assert_int_equal(kvi_arena_alloc(&arena, bytes, block), 0);
		assert_int_equal((uintptr_t)block->start % CACHE_LINE, 0);
		assert_in_range(block->bytes, bytes, bytes + CACHE_LINE - 1);
		assert_true(range_fits((size_t)(block->start - block->region->base), block->bytes,
				       block->region->size));
		assert_true(holds_only(block, 0));
		memset(block->start, mark, block->bytes);
	}
	kvi_arena_destroy(&arena);
	assert_in_range(counts.created, 2, STEPS);
	assert_int_equal(counts.retired, counts.created);
}

TEST(a_buffer_cache_reuses_buffers_of_any_size_and_keeps_a_bounded_amount)
{
	struct buffer_cache buffer_cache = {0};
	void *large[8];

	for (size_t bytes = 0; bytes <= BUFFER_CACHE_MAX_BYTES; bytes = 2 * bytes + (bytes < 256)) {
		char *buffer = kvi_buffer_cache_take(&buffer_cache, bytes);

		assert_int_equal((uintptr_t)buffer % CACHE_LINE, 0);
		assert_true(malloc_usable_size(buffer) >= bytes);
		kvi_buffer_cache_give(&buffer_cache, buffer, bytes);
		assert_true(buffer_cache.kept_bytes >= bytes);
		assert_ptr_equal(kvi_buffer_cache_take(&buffer_cache, bytes), buffer);
		kvi_buffer_cache_give(&buffer_cache, buffer, bytes);
	}
	for (size_t i = 0; i < ARRAY_SIZE(large); i++)
		large[i] = kvi_buffer_cache_take(&buffer_cache, BUFFER_CACHE_MAX_BYTES + i % 2);
	for (size_t i = 0; i < ARRAY_SIZE(large); i++)
		kvi_buffer_cache_give(&buffer_cache, large[i], BUFFER_CACHE_MAX_BYTES + i % 2);
	assert_in_range(buffer_cache.kept_bytes, BUFFER_CACHE_MAX_BYTES, BUFFER_CACHE_MAX_KEPT);
	kvi_buffer_cache_destroy(&buffer_cache);
	assert_int_equal(buffer_cache.kept_bytes, 0);
}

TEST(freed_neighbours_merge_in_any_order)
{
	struct block blocks[64], whole;
	struct region_counts counts = {0};
	struct arena arena;

	open_arena(&arena, &counts);
	for (size_t stride = 1; stride < ARRAY_SIZE(blocks); stride += 6) {
		for (size_t i = 0; i < ARRAY_SIZE(blocks); i++)
			assert_int_equal(kvi_arena_alloc(&arena, 32 * KiB, &blocks[i]), 0);
		for (size_t i = 0; i < ARRAY_SIZE(blocks); i++)
			kvi_arena_free(&arena, &blocks[i * stride % ARRAY_SIZE(blocks)]);
		assert_int_equal(kvi_arena_alloc(&arena, 2 * MiB, &whole), 0);
		kvi_arena_free(&arena, &whole);
	}
	assert_int_equal(counts.created, 1);
	kvi_arena_destroy(&arena);
}

TEST(an_arena_returns_large_regions_and_refuses_impossible_ones)
{
	struct region_counts counts = {0};
	struct arena arena;
	struct block block;

	open_arena(&arena, &counts);
	assert_refused(kvi_arena_alloc(&arena, SIZE_MAX, &block), -ENOMEM, "a test");
	assert_refused(kvi_arena_alloc(&arena, GiB * GiB, &block), -ENOMEM, "1 EiB", "this host");
	assert_int_equal(kvi_arena_alloc(&arena, 64 * MiB, &block), 0);
	kvi_arena_free(&arena, &block);
	assert_int_equal(counts.retired, 1);
	kvi_arena_destroy(&arena);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_heap_gives_high_priorities_first_and_equals_in_order),
		cmocka_unit_test(a_slab_finds_live_handles_and_no_others),
		cmocka_unit_test(a_tree_finds_the_least_key_and_stays_balanced),
		cmocka_unit_test(arena_blocks_are_aligned_zeroed_and_apart),
		cmocka_unit_test(
			a_buffer_cache_reuses_buffers_of_any_size_and_keeps_a_bounded_amount),
		cmocka_unit_test(freed_neighbours_merge_in_any_order),
		cmocka_unit_test(an_arena_returns_large_regions_and_refuses_impossible_ones),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
