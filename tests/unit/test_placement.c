/* Where lanes go, and their shares of the data, on machines that hwloc makes up. */
#include "unit.h"

#include "base/text.h"
#include "cluster/shares.h"
#include "link/devices.h"
#include "mem/placement.h"

#define TWO_SOCKETS "pack:2 [numa] core:4 pu:2" /* CPUs 0-7 and 8-15 */
#define LARGE_HOST "pack:2 [numa] core:48 pu:1" /* CPUs 0-47 and 48-95 */
#define FOUR(...)                                                                                  \
	{__VA_ARGS__}, {__VA_ARGS__}, {__VA_ARGS__},                                               \
	{                                                                                          \
		__VA_ARGS__                                                                        \
	}
#define EIGHT_CARDS .shape = LARGE_HOST, .nics = {FOUR("0-47", 400), FOUR("48-95", 400)}

struct machine {
	const char *shape;   /* NULL: TWO_SOCKETS */
	const char *allowed; /* NULL: every CPU */
	struct {
		const char *cpus;
		double gigabits;
	} nics[MAX_DEVICES];
	unsigned lanes, server, alike, shm_workers, servers, free_tcp_ports, affordable_lanes;
	unsigned alike_before, unlike_between;
	bool elastic, fixed_tcp_ports;
	enum binding bind;
};

struct planned {
	hwloc_topology_t topology;
	hwloc_cpuset_t allowed;
	struct nic nics[MAX_DEVICES];
	unsigned nic_count;
	struct plan plan;
	int status;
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

static void make_plan(const struct machine *machine, struct planned *made)
{
	*made = (struct planned){0};
	hwloc_topology_init(&made->topology);
	assert_int_equal(hwloc_topology_set_synthetic(
				 made->topology, machine->shape ? machine->shape : TWO_SOCKETS),
			 0);
	assert_int_equal(hwloc_topology_load(made->topology), 0);
	for (unsigned i = 0; i < MAX_DEVICES && machine->nics[i].cpus; i++)
		made->nics[made->nic_count++] =
			(struct nic){cpus_of(machine->nics[i].cpus),
				     (unsigned)(machine->nics[i].gigabits * 1000)};
	made->allowed =
		machine->allowed
			? cpus_of(machine->allowed)
			: hwloc_bitmap_dup(hwloc_topology_get_allowed_cpuset(made->topology));

	const struct plan_request request = {
		.lanes = machine->lanes,
		.bind = machine->bind,
		.server = machine->server,
		.alike = machine->alike,
		.alike_before = machine->alike_before,
		.allowed = made->allowed,
		.nics = made->nics,
		.nic_count = made->nic_count,
		.shm_workers = machine->shm_workers,
		.servers = machine->servers,
		.elastic = machine->elastic,
		.fixed_tcp_ports = machine->fixed_tcp_ports,
		.free_tcp_ports = machine->free_tcp_ports,
		.affordable_lanes = machine->affordable_lanes,
	};

	made->status = kvi_plan_make(made->topology, &request, &made->plan);
}

static void free_plan(struct planned *made)
{
	kvi_plan_destroy(&made->plan);
	while (made->nic_count)
		hwloc_bitmap_free(made->nics[--made->nic_count].cpus);
	hwloc_bitmap_free(made->allowed);
	hwloc_topology_destroy(made->topology);
}

/* "node0:0-7:nic1 node1:8-15:nic0", or the error. */
static struct phrase plan_for(struct machine machine)
{
	struct phrase phrase = {""};
	struct planned made;

	make_plan(&machine, &made);
	if (made.status)
		kvi_text_copy(phrase.text, sizeof(phrase.text), kvl_error());
	for (unsigned lane = 0; lane < made.plan.count; lane++)
		describe(&made.plan.places[lane], &phrase);
	free_plan(&made);
	return phrase;
}

#define assert_plan(expected, ...)                                                                 \
	assert_string_equal(plan_for((struct machine){__VA_ARGS__}).text, expected)

enum { MAX_HOSTS = 3, MAX_PORTS = MAX_HOSTS * MAX_DEVICES };

/* The lanes of several servers, as the scheduler knows them. A lane's `nic` indexes the ports. */
struct cluster {
	struct lane_entry lanes[MAX_STRIPES];
	unsigned lane_count;
	double gigabits[MAX_PORTS];
	unsigned lanes_on[MAX_PORTS];
	unsigned far_lanes;    /* with a CPU that isn't near their port */
	unsigned shared_cores; /* lanes with a CPU of another's, among servers that are alike */
};

/* With `alike`, all of those servers. */
static void add_host(struct cluster *cluster, unsigned host, struct machine machine)
{
	hwloc_cpuset_t taken = hwloc_bitmap_alloc();

	for (unsigned i = 0; i < max_u64(machine.alike, 1);
	     i++, machine.alike_before++, machine.server += 1 + machine.unlike_between) {
		struct planned made;

		make_plan(&machine, &made);
		assert_int_equal(made.status, 0);
		assert_in_range(cluster->lane_count + made.plan.count, 1, MAX_STRIPES);
		for (unsigned index = 0; index < made.plan.count; index++) {
			const struct place *place = &made.plan.places[index];
			unsigned port = host * MAX_DEVICES + (unsigned)place->nic;

			assert_in_range(place->nic, 0, made.nic_count - 1);
			assert_false(hwloc_bitmap_iszero(place->cpus));
			assert_true(hwloc_bitmap_isincluded(place->cpus, made.allowed));
			cluster->lanes[cluster->lane_count++] = (struct lane_entry){
				.index = index, .megabits = place->megabits, .nic = port};
			cluster->gigabits[port] = machine.nics[place->nic].gigabits;
			cluster->lanes_on[port]++;
			cluster->far_lanes +=
				!hwloc_bitmap_isincluded(place->cpus, made.nics[place->nic].cpus);
			cluster->shared_cores += hwloc_bitmap_intersects(place->cpus, taken);
			hwloc_bitmap_or(taken, taken, place->cpus);
		}
		free_plan(&made);
	}
	hwloc_bitmap_free(taken);
	assert_true(kvi_shares_weigh(cluster->lanes, cluster->lane_count));
}

/* As the scheduler does. A table's hashes count as bytes. Returns how many there are. */
static uint64_t declare(struct cluster *cluster, struct spec spec)
{
	unsigned count = kvi_shares_count_stripes(&spec, cluster->lane_count);
	uint32_t lanes[MAX_STRIPES], weights[MAX_STRIPES];
	struct span spans[MAX_STRIPES];
	bool has_stripe[MAX_STRIPES] = {false};
	uint64_t end = 0;

	kvi_shares_choose(cluster->lanes, cluster->lane_count, &spec, lanes, weights);
	assert_true(kvi_stripes_valid(&spec, weights, count));
	kvi_stripes_cut(&spec, weights, count, spans);
	for (unsigned i = 0; i < count; i++) {
		assert_false(has_stripe[lanes[i]]);
		assert_int_equal(spans[i].offset, end);
		assert_int_equal(spans[i].offset % (4 * KiB), 0);
		assert_true(spans[i].bytes);
		has_stripe[lanes[i]] = true;
		cluster->lanes[lanes[i]].load += spans[i].bytes;
		end += spans[i].bytes;
	}
	assert_int_equal(end, spec_is_table(&spec) ? ROW_HASHES : spec_bytes(&spec));
	return end;
}

#define VALUE(bytes) ((struct spec){.dtype = KVL_U8, .count = (bytes)})
#define TABLE ((struct spec){.dtype = KVL_U8, .count = 8, .flags = KVL_KEY_TABLE})

/* The Gb/s of a round of so many such keys, which waits for its slowest port. */
static unsigned ceiling(struct cluster cluster, struct spec spec, unsigned keys)
{
	double seconds[MAX_PORTS] = {0}, slowest = 0, bytes = 0;

	while (keys--)
		bytes += (double)declare(&cluster, spec);
	for (const struct lane_entry *lane = cluster.lanes;
	     lane < cluster.lanes + cluster.lane_count; lane++) {
		seconds[lane->nic] += (double)lane->load / cluster.gigabits[lane->nic];
		if (seconds[lane->nic] > slowest)
			slowest = seconds[lane->nic];
	}
	return (unsigned)(bytes / slowest);
}

/* For a large key, a table, and many keys too small to have a stripe on every lane. */
static void check_ceiling(const struct cluster *cluster, unsigned gigabits)
{
	assert_in_range(ceiling(*cluster, VALUE(GiB), 1), gigabits * 0.99, gigabits);
	assert_in_range(ceiling(*cluster, TABLE, 1), gigabits * 0.99, gigabits);
	assert_in_range(ceiling(*cluster, VALUE(MiB), 1000), gigabits * 0.95, gigabits);
	assert_in_range(ceiling(*cluster, VALUE(4 * KiB), 4000), gigabits * 0.95, gigabits);
}

/* "8 8 0 4": the lanes on each of the first host's ports. */
static struct phrase lanes_by_port(const struct cluster *cluster, const struct machine *machine)
{
	struct phrase phrase = {""};

	for (unsigned i = 0; i < MAX_DEVICES && machine->nics[i].cpus; i++)
		kvi_text_append(phrase.text, sizeof(phrase.text), "%s%u", i ? " " : "",
				cluster->lanes_on[i]);
	return phrase;
}

static void check_host(const char *lanes, unsigned gigabits, struct machine machine)
{
	struct cluster cluster = {0};

	add_host(&cluster, 0, machine);
	assert_string_equal(lanes_by_port(&cluster, &machine).text, lanes);
	assert_int_equal(cluster.far_lanes, 0);
	if (!gigabits)
		return;
	assert_int_equal(cluster.shared_cores, 0);
	check_ceiling(&cluster, gigabits);
}

#define assert_host(lanes, gigabits, ...) check_host(lanes, gigabits, (struct machine){__VA_ARGS__})
#define assert_lanes(lanes, ...) assert_host(lanes, 0, __VA_ARGS__)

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

TEST(lanes_sit_beside_their_port)
{
	assert_plan("node1:8-15:nic0 node0:0-7:nic1", .nics = {{"8-15", 25}, {"0-7", 25}});
	assert_plan("node1:8-11:nic0 node1:12-15:nic0", .nics = {{"8-15", 100}});
	assert_plan("node0:0-7:nic0 node1:8-15:nic1", .nics = {{"0-", 25}, {"0-", 25}});
	assert_plan("node0:0-7:nic0 node1:8-15:nic0", .nics = {{"0-", 25}});
	assert_plan("node0:0-7:nic1", .allowed = "0-7", .nics = {{"8-15", 25}, {"0-7", 25}});
	assert_plan("node0:0-7:nic0", .allowed = "0-7", .nics = {{"8-15", 25}});
}

TEST(there_is_a_lane_for_about_50_gigabits_while_cpus_last)
{
	assert_lanes("1", .nics = {{"0-7", 56}});
	assert_lanes("2", .nics = {{"0-7", 100}});
	assert_lanes("3", .allowed = "5-15", .nics = {{"0-7", 400}});
	assert_lanes("8 8 8 8 8 8 8 8", .shape = "pack:1 [numa] core:128 pu:1",
		     .nics = {FOUR("0-", 800), FOUR("0-", 800)});
}

TEST(usual_hosts_reach_the_sum_of_their_ports)
{
	assert_host("8 8 8 8 8 8 8 8", 3200, EIGHT_CARDS);
	assert_host("4 4 4 4 4 4 4 4", 1600, .shape = "pack:2 group:4 [numa] core:16 pu:1",
		    .nics = {{"16-31", 200},
			     {"16-31", 200},
			     {"48-63", 200},
			     {"48-63", 200},
			     {"80-95", 200},
			     {"80-95", 200},
			     {"112-127", 200},
			     {"112-127", 200}});
	assert_host("8", 400, .shape = LARGE_HOST, .nics = {{"48-95", 400}});
	/* A bond is one port, with the speed of both its members. */
	assert_host("4", 200, .shape = LARGE_HOST, .nics = {{"0-47", 2 * 100}});
	assert_host("8 4", 600, .shape = LARGE_HOST, .nics = {{"0-47", 400}, {"48-95", 200}});
	/* As when `device` names both. */
	assert_host("1 8", 425, .shape = LARGE_HOST, .nics = {{"48-95", 25}, {"0-47", 400}});
}

/* As a server finds its ports when `device` names none. */
static struct machine without_spares(struct machine all)
{
	struct link_devices devices = {0};
	struct machine machine = all;
	cpu_set_t allowed = {0};

	for (uint8_t i = 0; i < MAX_DEVICES && all.nics[i].cpus; i++)
		kvi_link_devices_add(
			&devices,
			&(struct link_device){.port = i,
					      .megabits = (uint32_t)(all.nics[i].gigabits * 1000),
					      .offered.layer = LINK_LAYER_ETHERNET});
	kvi_link_devices_rank(&devices, false, &allowed);
	memset(machine.nics, 0, sizeof(machine.nics));
	for (unsigned i = 0; i < devices.in_use; i++)
		machine.nics[i] = all.nics[devices.items[i].port];
	return machine;
}

TEST(a_management_or_storage_port_gets_no_lane)
{
	const struct machine far = {LARGE_HOST, .nics = {{"48-95", 25}, {"0-47", 400}}};
	const struct machine near = {LARGE_HOST, .nics = {{"0-47", 25}, {"0-47", 400}}};
	const struct machine storage = {
		LARGE_HOST, .nics = {FOUR("0-47", 400), {"0-47", 100}, FOUR("48-95", 400)}};

	check_host("8", 400, without_spares(far));
	check_host("8", 400, without_spares(near));
	check_host("8 8 8 8 8 8 8 8", 3200, without_spares(storage));
}

TEST(a_given_number_of_lanes_is_dealt_by_speed)
{
	assert_host("4 2", 600, .lanes = 6, .nics = {{"0-7", 400}, {"8-15", 200}});
	assert_host("3 2", 200, .lanes = 5, .nics = {{"0-7", 100}, {"8-15", 100}});
	assert_host("0 1", 400, .lanes = 1, .nics = {{"0-7", 200}, {"8-15", 400}});
	assert_lanes("1 0 0 0 1 0 0 0", EIGHT_CARDS, .lanes = 2);
	assert_lanes("16 8", .lanes = 24, .allowed = "7-8", .nics = {{"0-7", 400}, {"8-15", 200}});
}

TEST(with_more_ports_than_cpus_only_slow_ones_share_a_cpu)
{
	assert_lanes("1 1 0 0 1 1 0 0", EIGHT_CARDS, .allowed = "46-49");
	assert_lanes("1 1 1", .allowed = "0-1", .nics = {{"0-", 2.5}, {"0-", 2.5}, {"0-", 2.5}});
	assert_lanes("1 1 1", .allowed = "0", .nics = {{"0-", 0}, {"0-", 0}, {"0-", 0}});
	assert_lanes("1 1 1", .allowed = "0", .nics = {{"0-", 0}, {"0-", 10}, {"0-", 2.5}});
}

TEST(the_servers_of_a_host_share_its_ports_and_cores)
{
	assert_host("8 8 8 8 8 8 8 8", 3200, EIGHT_CARDS, .alike = 8);
	assert_host("9 8 8 8 9 8 8 8", 3200, EIGHT_CARDS, .alike = 3);
	assert_host("1 1 1 1 1 1 1 1", 3200, EIGHT_CARDS, .alike = 8, .lanes = 1);
	/* As mpirun's --map-by socket starts them. */
	assert_host("0 0 0 0 8 8 8 8", 1600, EIGHT_CARDS, .allowed = "48-95", .server = 1,
		    .alike = 4, .unlike_between = 1);
	assert_host("0 0 0 0 1 1 1 1", 1600, EIGHT_CARDS, .allowed = "48-95", .server = 1,
		    .alike = 4, .unlike_between = 1, .lanes = 1);
	assert_host("4", 100, .nics = {{"0-7", 100}}, .alike = 4);
	assert_lanes("0 1 0 0 0 0 0 0", EIGHT_CARDS, .server = 1, .lanes = 1);
}

TEST(unlike_servers_get_shares_by_their_ports)
{
	struct cluster cluster = {0};

	add_host(&cluster, 0, (struct machine){.nics = {{"0-7", 400}}, .lanes = 5});
	add_host(&cluster, 1, (struct machine){.nics = {{"0-7", 100}}, .lanes = 7});
	add_host(&cluster, 2, (struct machine){.nics = {{"0-7", 25}}});
	check_ceiling(&cluster, 525);
}

TEST(a_lane_weighs_no_more_than_a_core_sums_and_an_unknown_one_least)
{
	struct lane_entry lanes[] = {{.nic = 1, .megabits = 400000},
				     {.nic = 2, .megabits = 100000},
				     {0},
				     {.nic = 2, .megabits = 100000}};
	struct lane_entry unknown[2] = {0};

	assert_true(kvi_shares_weigh(lanes, ARRAY_SIZE(lanes)));
	assert_int_equal(lanes[0].weight, CORE_MEGABITS);
	for (size_t i = 1; i < ARRAY_SIZE(lanes); i++)
		assert_int_equal(lanes[i].weight, 50000);
	assert_true(kvi_shares_weigh(unknown, ARRAY_SIZE(unknown)));
	assert_true(unknown[0].weight && unknown[0].weight == unknown[1].weight);
}

TEST(fixed_tcp_ports_get_more_than_a_lane_for_100_gigabits_only_if_they_have_room)
{
	assert_lanes("4", .nics = {{"0-7", 400}}, .fixed_tcp_ports = true);
	assert_lanes("6", .nics = {{"0-7", 400}}, .fixed_tcp_ports = true, .free_tcp_ports = 6);
	assert_lanes("8", .nics = {{"0-7", 400}}, .fixed_tcp_ports = true, .free_tcp_ports = 99);
	assert_plan("node0:0-7", .allowed = "0-7", .shm_workers = 4, .servers = 1,
		    .fixed_tcp_ports = true);
}

TEST(so_does_a_small_memlock_limit)
{
	assert_lanes("2", .nics = {{"0-7", 200}}, .affordable_lanes = 2);
	assert_lanes("6", .nics = {{"0-7", 400}}, .affordable_lanes = 6);
	assert_lanes("1 1 1", .nics = {{"0-", 25}, {"0-", 25}, {"0-", 25}}, .affordable_lanes = 1);
}

TEST(ports_dont_matter_on_shm_unless_workers_may_come_from_elsewhere)
{
	struct machine machine = {.nics = {{"8-15", 400}, {"8-15", 200}}, .shm_workers = 2};
	struct cluster cluster = {0};

	assert_string_equal(plan_for(machine).text, "node0:0-7:nic0 node1:8-15:nic1");
	add_host(&cluster, 0, machine);
	assert_int_equal(cluster.lanes[0].megabits | cluster.lanes[1].megabits, 0);
	assert_lanes("8", .nics = {{"8-15", 400}}, .shm_workers = 2, .elastic = true);
}

/* Wherever the ports are, each gets its lanes on cores of their own, and carries its share. */
TEST(random_hosts_with_cpus_enough_reach_the_sum_of_their_ports)
{
	static const char *const near[] = {"0-39", "40-79", "80-119", "120-159", "0-79", "0-"};
	static const unsigned speeds[] = {10, 25, 40, 56, 100, 200, 400};
	uint64_t seed = 14;

	for (int trial = 0; trial < 20; trial++) {
		struct cluster cluster = {0};
		unsigned total = 0;

		for (unsigned host = 1 + random_below(&seed, MAX_HOSTS); host--;) {
			struct machine machine = {.shape = "pack:4 [numa] core:40 pu:1",
						  .alike = 1 + random_below(&seed, 3)};
			unsigned ports = 1 + random_below(&seed, 4);

			for (unsigned i = 0; i < ports; i++) {
				unsigned speed = speeds[random_below(&seed, ARRAY_SIZE(speeds))];

				machine.nics[i].cpus = near[random_below(&seed, ARRAY_SIZE(near))];
				machine.nics[i].gigabits = speed;
				total += speed;
			}
			add_host(&cluster, host, machine);
			for (unsigned i = 0; i < ports; i++)
				assert_true(cluster.lanes_on[host * MAX_DEVICES + i] * 75 >=
					    machine.nics[i].gigabits);
		}
		assert_int_equal(cluster.far_lanes + cluster.shared_cores, 0);
		assert_in_range(ceiling(cluster, VALUE(4 * GiB), 1), total * 0.99, total);
		assert_in_range(ceiling(cluster, VALUE(3 * MiB), 1000), total * 0.9, total);
	}
}

/* `declare` checks that the stripes cover the key, whatever the weights. */
TEST(stripes_cover_a_key_however_its_lanes_differ)
{
	uint64_t seed = 14;

	for (int trial = 0; trial < 200; trial++) {
		struct cluster cluster = {.lane_count = 1 + random_below(&seed, MAX_STRIPES)};

		for (unsigned i = 0; i < cluster.lane_count; i++)
			cluster.lanes[i].weight = MAX_WEIGHT >> random_below(&seed, 21);
		declare(&cluster, VALUE(1 + random_below(&seed, 128 * MiB)));
		declare(&cluster, VALUE(MAX_VALUE_BYTES));
		declare(&cluster, TABLE);
	}
}

TEST(impossible_weights_are_refused)
{
	assert_true(kvi_stripes_valid(&VALUE(4 * KiB + 1), (uint32_t[]){1, MAX_WEIGHT}, 2));
	assert_false(kvi_stripes_valid(&VALUE(4 * KiB), (uint32_t[]){1, 1}, 2));
	assert_false(kvi_stripes_valid(&TABLE, (uint32_t[]){1, 0}, 2));
	assert_false(kvi_stripes_valid(&TABLE, (uint32_t[]){MAX_WEIGHT + 1}, 1));
	assert_false(kvi_stripes_valid(&TABLE, NULL, 0));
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
		cmocka_unit_test(lanes_sit_beside_their_port),
		cmocka_unit_test(there_is_a_lane_for_about_50_gigabits_while_cpus_last),
		cmocka_unit_test(usual_hosts_reach_the_sum_of_their_ports),
		cmocka_unit_test(a_management_or_storage_port_gets_no_lane),
		cmocka_unit_test(a_given_number_of_lanes_is_dealt_by_speed),
		cmocka_unit_test(with_more_ports_than_cpus_only_slow_ones_share_a_cpu),
		cmocka_unit_test(the_servers_of_a_host_share_its_ports_and_cores),
		cmocka_unit_test(unlike_servers_get_shares_by_their_ports),
		cmocka_unit_test(a_lane_weighs_no_more_than_a_core_sums_and_an_unknown_one_least),
		cmocka_unit_test(
			fixed_tcp_ports_get_more_than_a_lane_for_100_gigabits_only_if_they_have_room),
		cmocka_unit_test(so_does_a_small_memlock_limit),
		cmocka_unit_test(ports_dont_matter_on_shm_unless_workers_may_come_from_elsewhere),
		cmocka_unit_test(random_hosts_with_cpus_enough_reach_the_sum_of_their_ports),
		cmocka_unit_test(stripes_cover_a_key_however_its_lanes_differ),
		cmocka_unit_test(impossible_weights_are_refused),
		cmocka_unit_test(the_servers_of_a_job_on_shm_share_a_lane_for_each_worker),
		cmocka_unit_test(core_binding_gives_each_lane_a_core_from_the_end),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
