/*
 * How links reach memory: a poll group's registry, with made-up NICs, and an shm lane's mappings.
 */
#include "unit.h"

#include "link/driver.h"

extern const struct link_ops kvi_shm_ops;

static struct poll_group group;
static struct region regions[3];
static const struct region *read_only, *too_large;
static int live_mrs;

static int register_region(struct link_nic *nic, struct region *region, unsigned access)
{
	if (region == too_large)
		return kvi_fail(-ENOMEM, "no room");
	if (region == read_only && access & REGION_LOCAL_WRITE)
		return kvi_fail(-EFAULT, "not writable");
	assert_null(region->mrs[nic->index].mr);
	region->mrs[nic->index] = (struct region_mr){.mr = nic, .rkey = access};
	live_mrs++;
	return 0;
}

static void deregister_region(struct link_nic *nic, struct region *region)
{
	assert_ptr_equal(region->mrs[nic->index].mr, nic);
	region->mrs[nic->index].mr = NULL;
	live_mrs--;
}

static const struct link_ops nic_ops = {.register_region = register_region,
					.deregister_region = deregister_region};
static struct link_nic nics[2];

static void open_nic(struct link_nic *nic)
{
	*nic = (struct link_nic){.ops = &nic_ops};
	kvi_poll_group_add_nic(&group, nic);
	kvi_poll_group_catch_up(&group, nic);
}

static int set_up(void **state)
{
	static const struct logger quiet = {LOG_OFF, ""};

	(void)state;
	read_only = too_large = NULL;
	memset(regions, 0, sizeof(regions));
	group = (struct poll_group){.logger = &quiet};
	return kvi_poll_group_open(&group);
}

static int tear_down(void **state)
{
	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(regions); i++)
		kvi_poll_group_deregister(&group, &regions[i]);
	kvi_poll_group_close(&group);
	return live_mrs;
}

TEST(a_region_is_registered_with_earlier_and_later_nics_until_it_is_deregistered)
{
	assert_int_equal(kvi_poll_group_register(&group, &regions[0], REGION_REMOTE_READ), 0);
	assert_int_equal(kvi_poll_group_register(&group, &regions[1], REGION_ALL_ACCESS), 0);
	open_nic(&nics[0]);
	assert_int_equal(live_mrs, 2);
	kvi_poll_group_deregister(&group, &regions[1]);
	assert_int_equal(kvi_poll_group_register(&group, &regions[2], REGION_LOCAL_WRITE), 0);
	open_nic(&nics[1]);
	assert_int_equal(live_mrs, 4);
	for (size_t i = 0; i < ARRAY_SIZE(nics); i++) {
		assert_int_equal(regions[0].mrs[i].rkey, REGION_REMOTE_READ);
		assert_int_equal(regions[2].mrs[i].rkey, REGION_LOCAL_WRITE);
	}
}

TEST(a_later_nic_takes_what_it_can_and_only_reads_what_is_read_only)
{
	too_large = &regions[0];
	read_only = &regions[1];
	for (size_t i = 0; i < ARRAY_SIZE(regions); i++)
		assert_int_equal(kvi_poll_group_register(&group, &regions[i], REGION_ALL_ACCESS),
				 0);
	open_nic(&nics[0]);
	assert_null(regions[0].mrs[0].mr);
	assert_int_equal(regions[1].access, REGION_REMOTE_READ);
	assert_int_equal(regions[1].mrs[0].rkey, REGION_REMOTE_READ);
	assert_int_equal(regions[2].mrs[0].rkey, REGION_ALL_ACCESS);
}

TEST(a_nic_locks_no_memory_until_a_link_of_it_has_worked)
{
	nics[0] = (struct link_nic){.ops = &nic_ops};
	assert_int_equal(kvi_poll_group_register(&group, &regions[0], REGION_REMOTE_READ), 0);
	kvi_poll_group_add_nic(&group, &nics[0]);
	assert_int_equal(kvi_poll_group_register(&group, &regions[1], REGION_REMOTE_READ), 0);
	assert_int_equal(live_mrs, 0);
	kvi_poll_group_catch_up(&group, &nics[0]);
	assert_int_equal(live_mrs, 2);
}

TEST(the_nics_in_use_have_a_place_only_if_they_agree_on_it)
{
	cpu_set_t cpus;

	assert_false(kvi_poll_group_nic_cpus(&group, &cpus));
	open_nic(&nics[0]);
	assert_false(kvi_poll_group_nic_cpus(&group, &cpus));
	CPU_SET(7, &nics[0].cpus);
	nics[1] = (struct link_nic){.ops = &nic_ops};
	CPU_SET(8, &nics[1].cpus);
	kvi_poll_group_add_nic(&group, &nics[1]);
	assert_true(kvi_poll_group_nic_cpus(&group, &cpus));
	assert_true(CPU_EQUAL(&cpus, &nics[0].cpus));
	kvi_poll_group_catch_up(&group, &nics[1]);
	assert_false(kvi_poll_group_nic_cpus(&group, &cpus));
	nics[1].cpus = nics[0].cpus;
	assert_true(kvi_poll_group_nic_cpus(&group, &cpus));
}

enum misuse { PAST_THE_END, OFFSET_WRAPS, OTHER_KEY, WITHDRAWN, MISUSE_COUNT };

static char *misuse(enum misuse how, struct link *lane, struct link *worker,
		    const struct region *region, struct remote_buffer remote)
{
	if (how == PAST_THE_END)
		return kvi_link_map(lane, remote, region->size - remote.address - 1, 2);
	if (how == OFFSET_WRAPS)
		return kvi_link_map(lane, remote, UINT64_MAX, 1);
	if (how == OTHER_KEY) {
		remote.rkey += RECENT_MAPPINGS;
	} else {
		kvi_link_withdraw(worker, region);
		kvi_reactor_run(&group.reactor, 0);
	}
	return kvi_link_map(lane, remote, 0, 1);
}

static void open_shm_pair(struct link **lane, struct link **worker)
{
	struct link_terms terms = {&kvi_shm_ops, &group, .ring_bytes = MIN_RING_BYTES};
	int sockets[2], fds[MAX_PASSED_FDS];

	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets), 0);
	terms.socket = sockets[0];
	terms.at_lane = true;
	assert_int_equal(kvi_shm_ops.accept(&terms, NULL, fds, lane), 0);
	assert_int_equal(
		kvi_reactor_watch(&group.reactor, sockets[0], EPOLLIN, &(*lane)->socket_poller), 0);
	terms.socket = sockets[1];
	terms.at_lane = false;
	assert_int_equal(kvi_shm_ops.connect(&terms, NULL, fds, worker), 0);
}

TEST(a_region_that_a_lane_has_just_used_is_still_checked)
{
	struct region region;

	assert_int_equal(kvi_region_map(&region, 1, true, "a buffer"), 0);
	region.id = 1;
	region.base[9] = 'x';
	for (enum misuse how = 0; how < MISUSE_COUNT; how++) {
		struct link *lane, *worker;
		struct remote_buffer remote;

		open_shm_pair(&lane, &worker);
		assert_true(kvi_link_expose(worker, &region, region.base + 8, true, &remote));
		for (int use = 0; use < 2; use++)
			assert_memory_equal(kvi_link_map(lane, remote, 1, 1), "x", 1);
		assert_null(misuse(how, lane, worker, &region, remote));
		assert_int_equal(lane->failure.status, -EPROTO);
		kvi_link_close(lane);
		kvi_link_close(worker);
	}
	kvi_region_unmap(&region);
}

#define WITH_GROUP(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_GROUP(
			a_region_is_registered_with_earlier_and_later_nics_until_it_is_deregistered),
		WITH_GROUP(a_later_nic_takes_what_it_can_and_only_reads_what_is_read_only),
		WITH_GROUP(a_nic_locks_no_memory_until_a_link_of_it_has_worked),
		WITH_GROUP(the_nics_in_use_have_a_place_only_if_they_agree_on_it),
		WITH_GROUP(a_region_that_a_lane_has_just_used_is_still_checked),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
