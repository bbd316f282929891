/* What the kernel has really mapped when a NIC comes to pin a region. The NIC is made up. */
#include "unit.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include "link/driver.h"
#include "mem/arena.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

static struct poll_group group;
static struct link_nic nic;
static size_t pinned_bytes;
static uint64_t huge_bytes;

/* The sum of the numbers after each of these words, in the lines up to the first that has `end`. */
static uint64_t sum_fields(FILE *file, const char *const *names, const char *end)
{
	uint64_t sum = 0;

	for (char line[512]; fgets(line, sizeof(line), file) && !(end && strstr(line, end));)
		for (const char *const *name = names; *name; name++)
			if (strncmp(line, *name, strlen(*name)) == 0)
				sum += strtoull(line + strlen(*name), NULL, 10);
	fclose(file);
	return sum;
}

/* In the mapping that starts there. The zero page isn't counted. */
static uint64_t huge_bytes_at(const void *base)
{
	FILE *smaps = fopen("/proc/self/smaps", "re");
	char line[512], *end = line;

	assert_non_null(smaps);
	do
		assert_non_null(fgets(line, sizeof(line), smaps));
	while (strtoull(line, &end, 16) != (uintptr_t)base || *end != '-');
	return KiB * sum_fields(smaps, STRINGS("AnonHugePages:", "ShmemPmdMapped:"), "VmFlags");
}

/* How often the kernel has had no huge page to give, to any process. */
static uint64_t count_shortages(void)
{
	FILE *vmstat = fopen("/proc/vmstat", "re");

	return vmstat ? sum_fields(vmstat, STRINGS("thp_collapse_alloc_failed "), NULL) : 0;
}

/* As Linux 6.12 pins for reading: it faults every page in by a read. */
static int pin(struct link_nic *base, struct region *region, unsigned access)
{
	(void)access;
	for (size_t at = 0; at < region->size; at += kvi_page_size())
		(void)*(volatile char *)(region->base + at);
	region->mrs[base->index].mr = base;
	pinned_bytes = region->size;
	huge_bytes = huge_bytes_at(region->base);
	return 0;
}

static void unpin(struct link_nic *base, struct region *region)
{
	region->mrs[base->index].mr = NULL;
}

static void open_nic(void)
{
	static const struct link_ops ops = {.register_region = pin, .deregister_region = unpin};

	nic = (struct link_nic){.ops = &ops};
	kvi_poll_group_add_nic(&group, &nic);
	kvi_poll_group_catch_up(&group, &nic);
}

static void register_zone(void *owner, struct region *region)
{
	(void)owner;
	assert_int_equal(kvi_poll_group_register(&group, region, REGION_REMOTE_READ), 0);
}

static void deregister_zone(void *owner, struct region *region)
{
	(void)owner;
	kvi_poll_group_deregister(&group, region);
}

static uint64_t shortages;

static int set_up(void **state)
{
	static const struct logger quiet = {LOG_OFF, ""};

	(void)state;
	shortages = count_shortages();
	group = (struct poll_group){.logger = &quiet};
	return kvi_poll_group_open(&group);
}

static int tear_down(void **state)
{
	(void)state;
	kvi_poll_group_close(&group);
	return 0;
}

static void skip_unless_kernel_gives_huge_pages(bool shareable)
{
	struct region region;

	assert_int_equal(kvi_region_map(&region, HUGE_PAGE_BYTES, shareable, "a trial"), 0);
	region.base[0] = 1;

	bool gives = madvise(region.base, HUGE_PAGE_BYTES, MADV_COLLAPSE) == 0 &&
		     huge_bytes_at(region.base) == HUGE_PAGE_BYTES;

	kvi_region_unmap(&region);
	if (gives && kvi_memlock_limit() >= 3 * HUGE_PAGE_BYTES)
		return;
	print_message("# it takes huge pages of 2 MiB, Linux 6.1, and a memlock limit of 6 MiB\n");
	skip();
}

static void check_pinned(size_t bytes)
{
	assert_int_equal(pinned_bytes, round_up(bytes, kvi_page_size()));
	if (huge_bytes < bytes && count_shortages() != shortages) {
		print_message("# the kernel ran out of huge pages\n");
		skip();
	}
	assert_int_equal(huge_bytes, round_up(bytes, HUGE_PAGE_BYTES));
}

static void check_zone(size_t bytes, bool shareable)
{
	static const struct arena_hooks hooks = {register_zone, deregister_zone};
	struct arena arena = {&hooks, .what = "a block", .shareable = shareable};
	struct block block;

	skip_unless_kernel_gives_huge_pages(shareable);
	open_nic();
	kvi_arena_init(&arena);
	assert_int_equal(kvi_arena_alloc(&arena, bytes, &block), 0);
	kvi_arena_destroy(&arena);
	check_pinned(max_u64(bytes, FIRST_ZONE_BYTES));
}

TEST(a_value_with_a_ragged_tail_is_all_huge_pages_and_locks_no_more_than_it_needs)
{
	check_zone(4 * MiB + CACHE_LINE, false);
}

TEST(so_is_a_shared_buffer)
{
	check_zone(4 * MiB + CACHE_LINE, true);
}

TEST(so_is_the_first_small_zone_once_it_is_pinned)
{
	check_zone(8, true);
}

TEST(a_late_nic_gets_huge_pages_for_a_region_in_use_and_the_data_stays)
{
	struct region region;

	skip_unless_kernel_gives_huge_pages(false);
	assert_int_equal(kvi_region_map(&region, 3 * MiB, false, "a pool"), 0);
	register_zone(NULL, &region);
	assert_int_equal(huge_bytes_at(region.base), 0);
	assert_int_equal(*(volatile char *)region.base, 0);
	region.base[0] = 'x';
	open_nic();
	assert_int_equal(region.base[0], 'x');
	deregister_zone(NULL, &region);
	kvi_region_unmap(&region);
	check_pinned(3 * MiB);
}

static size_t mapped_bytes(size_t size, bool shareable)
{
	struct region region;

	assert_int_equal(kvi_region_map(&region, size, shareable, "a trial"), 0);
	size = region_mapped_bytes(&region);
	kvi_region_unmap(&region);
	return size;
}

TEST(padding_spares_small_regions_and_keeps_to_the_limit_on_files)
{
	struct rlimit before;

	assert_int_equal(mapped_bytes(MiB + 64 * KiB, false), MiB + 64 * KiB);
	assert_int_equal(getrlimit(RLIMIT_FSIZE, &before), 0);
	assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){3 * MiB, before.rlim_max}), 0);

	size_t shared = mapped_bytes(3 * MiB, true);

	assert_int_equal(setrlimit(RLIMIT_FSIZE, &before), 0);
	assert_int_equal(shared, 3 * MiB);
}

#define WITH_GROUP(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_GROUP(
			a_value_with_a_ragged_tail_is_all_huge_pages_and_locks_no_more_than_it_needs),
		WITH_GROUP(so_is_a_shared_buffer),
		WITH_GROUP(so_is_the_first_small_zone_once_it_is_pinned),
		WITH_GROUP(a_late_nic_gets_huge_pages_for_a_region_in_use_and_the_data_stays),
		cmocka_unit_test(padding_spares_small_regions_and_keeps_to_the_limit_on_files),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
