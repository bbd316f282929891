/* Where lanes go, on machines that hwloc makes up. */
#include "unit.h"

#include "base/text.h"
#include "mem/placement.h"

#define TWO_SOCKETS "pack:2 [numa] core:4 pu:2" /* CPUs 0-7 and 8-15 */

struct machine {
	const char *shape;   /* NULL: TWO_SOCKETS */
	const char *allowed; /* NULL: every CPU */
	struct {
		const char *cpus;
		unsigned gigabits;
	} nics[4];
	unsigned lanes, server, shm_workers, servers;
	enum binding bind;
};

static hwloc_cpuset_t cpus_of(const char *list)
{
	hwloc_cpuset_t cpus = hwloc_bitmap_alloc();

	assert_int_equal(hwloc_bitmap_list_sscanf(cpus, list), 0);
	return cpus;
}

static void describe(const struct place *place, struct phrase *phrase)
{
	char cpus[32] = "any";

	if (place->cpus)
		hwloc_bitmap_list_snprintf(cpus, sizeof(cpus), place->cpus);
	kvi_text_append(phrase->text, sizeof(phrase->text), "%snode%u:%s", *phrase->text ? " " : "",
			place->numa->os_index, cpus);
	if (place->nic >= 0)
		kvi_text_append(phrase->text, sizeof(phrase->text), ":nic%d", place->nic);
}

/* "node0:0-7:nic1 node1:8-15:nic0", or the error. */
static struct phrase plan_for(struct machine machine)
{
	struct phrase phrase = {""};
	struct nic nics[ARRAY_SIZE(machine.nics)];
	hwloc_topology_t topology;
	struct plan plan;
	unsigned count = 0;

	hwloc_topology_init(&topology);
	assert_int_equal(
		hwloc_topology_set_synthetic(topology, machine.shape ? machine.shape : TWO_SOCKETS),
		0);
	assert_int_equal(hwloc_topology_load(topology), 0);
	for (; count < ARRAY_SIZE(nics) && machine.nics[count].cpus; count++)
		nics[count] = (struct nic){cpus_of(machine.nics[count].cpus),
					   machine.nics[count].gigabits};

	hwloc_cpuset_t allowed =
		machine.allowed ? cpus_of(machine.allowed)
				: hwloc_bitmap_dup(hwloc_topology_get_allowed_cpuset(topology));
	const struct plan_request request = {
		machine.lanes, machine.bind, machine.server,      allowed,
		nics,          count,        machine.shm_workers, machine.servers};

	if (kvi_plan_make(topology, &request, &plan))
		kvi_text_copy(phrase.text, sizeof(phrase.text), kvl_error());
	for (unsigned lane = 0; lane < plan.count; lane++)
		describe(&plan.places[lane], &phrase);
	kvi_plan_destroy(&plan);
	while (count)
		hwloc_bitmap_free(nics[--count].cpus);
	hwloc_bitmap_free(allowed);
	hwloc_topology_destroy(topology);
	return phrase;
}

#define assert_plan(expected, ...)                                                                 \
	assert_string_equal(plan_for((struct machine){__VA_ARGS__}).text, expected)

TEST(each_node_with_cpus_of_its_own_gets_a_lane)
{
	assert_plan("node0:0-3", .shape = "pack:1 [numa] core:4 pu:1");
	assert_plan("node0:0-7 node1:8-15", .shape = TWO_SOCKETS);
	assert_plan("node0:0-1 node2:2-3", .shape = "pack:2 [numa] [numa] core:2 pu:1");
	assert_plan("node0:any node1:any", .bind = BIND_NONE);
}

TEST(lanes_stay_in_the_allowed_cpus)
{
	assert_plan("node1:10-11", .allowed = "10-11");
	assert_plan("node0:7 node1:8", .allowed = "7-8");
	assert_plan("node1:9 node1:9", .allowed = "9", .lanes = 2);
	assert_plan("hwloc finds no NUMA node with a CPU that we may use", .allowed = "99");
}

TEST(lanes_and_the_servers_of_a_host_take_the_nodes_in_turn)
{
	assert_plan("node0:0-3 node1:8-15 node0:4-7", .lanes = 3);
	assert_plan("node1:8-15", .lanes = 1, .server = 1);
}

TEST(the_lanes_of_a_node_divide_its_cores_if_there_are_enough)
{
	assert_plan("node0:0-1 node0:2-3 node0:4-7", .allowed = "0-7", .lanes = 3);
	assert_plan("node0:1 node0:2-3", .allowed = "1-3", .lanes = 2);
	assert_plan("node0:0-3 node0:0-3 node0:0-3", .allowed = "0-3", .lanes = 3);
	assert_plan("node1:8-11 node0:0-7 node1:12-15", .lanes = 3, .server = 1);
}

TEST(a_lane_takes_the_nearest_device)
{
	assert_plan("node0:0-7:nic1 node1:8-15:nic0", .nics = {{"8-15", 100}, {"0-7", 100}});
	assert_plan("node0:0-7:nic0 node1:8-15:nic0", .nics = {{"8-15", 100}});
	assert_plan("node0:0-7:nic0 node1:8-15:nic1", .nics = {{"0-", 25}, {"0-", 25}});
	assert_plan("node0:0-3:nic0 node1:8-11:nic2 node0:4-7:nic1 node1:12-15:nic3",
		    .nics = {{"0-7", 100}, {"0-7", 100}, {"8-15", 100}, {"8-15", 100}});
}

TEST(there_is_a_lane_for_every_100_gigabits_while_cpus_last)
{
	assert_plan("node0:0-7:nic0", .allowed = "0-7", .nics = {{"0-7", 199}});
	assert_plan("node0:0-3:nic0 node0:4-7:nic0", .allowed = "0-7", .nics = {{"0-7", 200}});
	assert_plan("node0:0-1:nic0 node0:0-1:nic0", .allowed = "0-1", .nics = {{"0-7", 400}});
	assert_plan("node0:0-7:nic0", .lanes = 1, .nics = {{"0-7", 400}});
}

TEST(the_servers_of_a_job_on_shm_share_a_lane_for_each_worker)
{
	assert_plan("node0:0-7", .allowed = "0-7", .shm_workers = 1, .servers = 1);
	assert_plan("node0:0-3 node0:4-7", .allowed = "0-7", .shm_workers = 2, .servers = 1);
	assert_plan("node0:0-3 node0:4-7", .allowed = "0-7", .shm_workers = 64, .servers = 2);
	assert_plan("node0:0-7", .allowed = "0-7", .shm_workers = 4, .servers = 4);
	assert_plan("node0:0-1 node0:0-1", .allowed = "0-1", .shm_workers = 64, .servers = 1);
	assert_plan("node0:0-7", .allowed = "0-7", .shm_workers = 4, .servers = 1, .lanes = 1);
}

TEST(core_binding_gives_each_lane_a_core_from_the_end)
{
	assert_plan("node0:6-7 node1:14-15 node0:4-5", .bind = BIND_CORE, .lanes = 3);
	assert_plan("node0:4-5 node1:12-13", .bind = BIND_CORE, .server = 1);
	assert_plan("node0:2 node0:1 node0:2", .bind = BIND_CORE, .allowed = "1-2", .lanes = 3);
	assert_plan("node0:3", .bind = BIND_CORE, .shape = "pack:1 [numa] pu:4");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_node_with_cpus_of_its_own_gets_a_lane),
		cmocka_unit_test(lanes_stay_in_the_allowed_cpus),
		cmocka_unit_test(lanes_and_the_servers_of_a_host_take_the_nodes_in_turn),
		cmocka_unit_test(the_lanes_of_a_node_divide_its_cores_if_there_are_enough),
		cmocka_unit_test(a_lane_takes_the_nearest_device),
		cmocka_unit_test(there_is_a_lane_for_every_100_gigabits_while_cpus_last),
		cmocka_unit_test(the_servers_of_a_job_on_shm_share_a_lane_for_each_worker),
		cmocka_unit_test(core_binding_gives_each_lane_a_core_from_the_end),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
