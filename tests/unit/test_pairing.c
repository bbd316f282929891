/* Which ports a host uses, and which of them its workers join, on hosts that we don't have. */
#include "unit.h"

#include <arpa/inet.h>

#include "base/clock.h"
#include "link/pairing.h"

enum { CARDS = 8, CPUS_PER_SOCKET = 32, ANY_SOCKET = -1, NO_PORT = -1 };
#define PATIENCE (75 * SECOND)
#define TIMEOUT (9 * SECOND)

static struct link_device *add_port(struct link_devices *host, unsigned gigabits, int socket)
{
	static uint8_t serial;
	struct link_device *device = &host->items[host->count++];

	*device = (struct link_device){
		.port = 1,
		.megabits = gigabits * 1000,
		.offered = {.layer = LINK_LAYER_INFINIBAND, .gid = {0xfe, 0x80, [15] = ++serial}}};
	snprintf(device->offered.name, sizeof(device->offered.name), "mlx5_%u:1", host->count - 1);
	for (int cpu = 0; socket != ANY_SOCKET && cpu < CPUS_PER_SOCKET; cpu++)
		CPU_SET(socket * CPUS_PER_SOCKET + cpu, &device->cpus);
	return device;
}

/* Makes it a RoCE port, with one more address. */
static void add_address(struct link_device *device, const char *text, unsigned prefix_bits)
{
	struct link_port *port = &device->offered;
	struct port_address *address = &port->addresses[port->address_count++];
	char mapped[64];

	snprintf(mapped, sizeof(mapped), "%s%s", strchr(text, ':') ? "" : "::ffff:", text);
	assert_int_equal(inet_pton(AF_INET6, mapped, &address->ip), 1);
	address->prefix_bits = prefix_bits + (strchr(text, ':') ? 0 : 96);
	address->roce_version = 2;
	port->layer = LINK_LAYER_ETHERNET;
	memcpy(port->gid, &port->addresses[0].ip, GID_BYTES);
}

static void bind_to(struct link_devices *host, int socket)
{
	cpu_set_t allowed;

	CPU_ZERO(&allowed);
	for (int cpu = 0; cpu < 2 * CPUS_PER_SOCKET; cpu++)
		if (socket == ANY_SOCKET || cpu / CPUS_PER_SOCKET == socket)
			CPU_SET(cpu, &allowed);
	kvi_link_devices_rank(host, false, &allowed);
}

/* Card i has the address 10.(a + i * step_a).b.(c + i * step_c), or with no prefix, none. */
struct numbering {
	unsigned a, step_a, b, c, step_c, prefix_bits;
};

static void make_host(struct link_devices *host, struct numbering plan)
{
	*host = (struct link_devices){0};
	for (unsigned i = 0; i < CARDS; i++) {
		struct link_device *device = add_port(host, 400, (int)(i / (CARDS / 2)));
		char text[32];

		snprintf(text, sizeof(text), "10.%u.%u.%u", plan.a + i * plan.step_a, plan.b,
			 plan.c + i * plan.step_c);
		if (plan.prefix_bits)
			add_address(device, text, plan.prefix_bits);
	}
	bind_to(host, ANY_SOCKET);
}

/* A worker, a server, and the fabric between them. */
static struct scene {
	struct link_devices own, peer;
	struct pairing pairing;
	uint32_t dead_own, dead_peer; /* a bit for each port */
	bool has_only_rails;
	unsigned failures_to_come;
	uint64_t now;
	unsigned attempts;
	struct port_pair pair; /* the last; `peer` is an index of the server's */
} scene;

static void set_scene(struct numbering own, struct numbering peer)
{
	scene = (struct scene){.pairing.limits = {PATIENCE, MAX_DEVICES, 0}};
	make_host(&scene.own, own);
	make_host(&scene.peer, peer);
}

static bool gets_through(const struct port_pair *pair)
{
	if (scene.failures_to_come) {
		scene.failures_to_come--;
		return false;
	}
	return !(scene.dead_own >> pair->own & 1) && !(scene.dead_peer >> pair->peer & 1) &&
	       (!scene.has_only_rails || pair->own == pair->peer);
}

/* Links to a lane on that port of the server. Returns the worker's port, or NO_PORT. */
static int link_to(unsigned lane_port, unsigned turn)
{
	struct link_port ports[MAX_DEVICES];
	unsigned count = scene.peer.count;

	for (unsigned i = 0; i < count; i++)
		ports[i] = scene.peer.items[(lane_port + i) % count].offered;
	if (!count || kvi_pairing_is_hopeless(&scene.pairing, scene.now))
		return NO_PORT;
	kvi_pairing_begin(&scene.pairing, turn, scene.now);
	do {
		const struct port_pair *pair =
			kvi_pairing_choose(&scene.pairing, &scene.own, ports, count);

		if (!pair)
			continue;
		scene.attempts++;
		scene.pair = *pair;
		scene.pair.peer = (lane_port + pair->peer) % count;
		if (gets_through(&scene.pair)) {
			kvi_pairing_succeeded(&scene.pairing);
			return (int)pair->own;
		}
		scene.now += TIMEOUT;
	} while (kvi_pairing_failed(&scene.pairing, TIMEOUT, scene.now));
	return NO_PORT;
}

static const struct numbering subnet_1 = {.c = 1, .step_c = 1, .prefix_bits = 24};
static const struct numbering subnet_9 = {.c = 9, .step_c = 1, .prefix_bits = 24};
static const struct numbering subnet_17 = {.c = 17, .step_c = 1, .prefix_bits = 24};
static const struct numbering other_subnet = {.b = 2, .c = 1, .step_c = 1, .prefix_bits = 24};
static const struct numbering rails_1 = {.step_a = 1, .c = 1, .prefix_bits = 24};
static const struct numbering rails_2 = {.step_a = 1, .c = 2, .prefix_bits = 24};
static const struct numbering routed_1 = {.step_a = 1, .b = 1, .c = 1, .prefix_bits = 31};
static const struct numbering routed_2 = {.step_a = 1, .b = 2, .c = 1, .prefix_bits = 31};
static const struct numbering bare_infiniband;

static void assert_even(const unsigned links[CARDS], unsigned each)
{
	for (unsigned i = 0; i < CARDS; i++)
		assert_int_equal(links[i], each);
}

TEST(a_workers_links_spread_over_its_cards_however_they_are_numbered)
{
	const struct numbering hosts[][2] = {
		{subnet_1, subnet_17}, {subnet_1, subnet_9}, {subnet_1, other_subnet},
		{rails_1, rails_2},    {routed_1, routed_2}, {bare_infiniband, bare_infiniband}};

	for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
		unsigned links[CARDS] = {0};

		set_scene(hosts[i][0], hosts[i][1]);
		for (unsigned lane = 0; lane < 4 * CARDS; lane++) {
			links[link_to(lane % CARDS, lane)]++;
			assert_int_equal(scene.pair.peer, lane % CARDS);
		}
		assert_even(links, 4);
		assert_int_equal(scene.attempts, 4 * CARDS);
	}
}

TEST(links_stay_on_their_rail_whether_or_not_it_is_routed)
{
	for (unsigned turn = 0; turn < 2 * CARDS; turn++) {
		set_scene(turn % 2 ? rails_1 : routed_1, turn % 2 ? rails_2 : routed_2);
		bind_to(&scene.own, 1);
		assert_int_equal(link_to(2, turn), 2);
	}
}

TEST(bound_workers_take_the_cards_of_their_socket)
{
	unsigned links[CARDS] = {0};

	for (unsigned worker = 0; worker < CARDS; worker++) {
		set_scene(subnet_1, subnet_17);
		bind_to(&scene.own, (int)worker / 4);

		int card = link_to(0, worker);

		assert_int_equal(card / 4, worker / 4);
		assert_int_equal(kvi_link_devices_take_turn(&scene.own, worker), card);
		links[card]++;
	}
	assert_even(links, 1);
}

TEST(within_a_host_a_link_stays_on_one_port)
{
	set_scene(subnet_1, subnet_1);
	for (unsigned turn = 0; turn < CARDS; turn++)
		assert_int_equal(link_to(5, turn), 5);
}

TEST(a_worker_with_one_card_reaches_every_lane_on_its_own_rail)
{
	set_scene(rails_1, rails_2);
	scene.own.items[0] = scene.own.items[3];
	scene.own.count = scene.own.in_use = 1;
	for (unsigned lane = 0; lane < CARDS; lane++) {
		assert_int_equal(link_to(lane, lane), 0);
		assert_int_equal(scene.pair.peer, 3);
	}
	assert_int_equal(scene.attempts, CARDS);
}

TEST(separate_infiniband_fabrics_are_told_apart_by_their_managers)
{
	set_scene(bare_infiniband, bare_infiniband);
	scene.own.items[6].offered.manager_lid = scene.peer.items[1].offered.manager_lid = 7;
	for (unsigned turn = 0; turn < CARDS; turn++) {
		assert_int_equal(link_to(1, turn), 6);
		assert_int_not_equal(link_to(2, turn), 6);
	}
}

static void assert_in_use(struct link_devices *host, const char *names)
{
	char found[256] = "";

	bind_to(host, ANY_SOCKET);
	for (unsigned i = 0; i < host->count; i++) {
		assert_int_equal(host->items[i].offered.spare, i >= host->in_use);
		if (i < host->in_use)
			kvi_text_append(found, sizeof(found), "%s",
					host->items[i].offered.name + 4);
	}
	assert_string_equal(found, names);
}

TEST(slow_ports_the_lesser_link_layer_and_software_are_spare)
{
	static struct link_devices host;
	cpu_set_t none;

	add_address(add_port(&host, 25, 1), "192.0.2.1", 24);
	add_address(add_port(&host, 400, 0), "10.0.0.1", 24);
	assert_in_use(&host, "_1:1");
	add_address(add_port(&host, 2 * 100, 1), "10.0.0.2", 24); /* a bond */
	add_address(add_port(&host, 100, 1), "10.9.0.1", 24);
	assert_in_use(&host, "_1:1_2:1");
	add_port(&host, 400, 0);
	add_port(&host, 400, 1);
	assert_in_use(&host, "_4:1_5:1");
	add_port(&host, 400, 1)->emulated = true;
	assert_in_use(&host, "_4:1_5:1");

	for (unsigned i = 0; i < host.count; i++)
		host.items[i].spare = false;
	CPU_ZERO(&none);
	kvi_link_devices_rank(&host, true, &none);
	assert_int_equal(host.in_use, host.count);
}

TEST(of_too_many_ports_the_fastest_are_kept)
{
	static struct link_devices host;

	for (unsigned i = 0; i < 3 * MAX_DEVICES; i++)
		kvi_link_devices_add(&host,
				     &(struct link_device){.megabits = i % 3 == 1 ? 400 : 25});
	assert_int_equal(host.count, MAX_DEVICES);
	for (unsigned i = 0; i < MAX_DEVICES; i++)
		assert_int_equal(host.items[i].megabits, 400);
}

TEST(turns_go_in_proportion_to_speed)
{
	uint64_t seed = 14;

	for (int trial = 0; trial < 200; trial++) {
		unsigned count = 1 + random_below(&seed, MAX_DEVICES), turns[MAX_DEVICES] = {0};
		uint32_t megabits[MAX_DEVICES] = {400000};
		unsigned shares = 4;

		for (unsigned i = 1; i < count; i++) {
			megabits[i] = 100000 * random_below(&seed, 5);
			shares += megabits[i] / 100000;
		}
		for (unsigned turn = 0; turn < shares; turn++)
			turns[kvi_take_turn(megabits, count, trial * shares + turn)]++;
		for (unsigned i = 0; i < count; i++)
			assert_int_equal(turns[i], megabits[i] / 100000);
	}
}

TEST(a_management_port_is_the_last_resort)
{
	scene = (struct scene){.pairing.limits = {PATIENCE, MAX_DEVICES, 0}};
	add_address(add_port(&scene.own, 25, 0), "192.0.2.1", 24);
	add_address(add_port(&scene.own, 400, 1), "10.0.1.1", 31);
	add_address(add_port(&scene.peer, 25, 0), "192.0.2.2", 24);
	add_address(add_port(&scene.peer, 400, 1), "10.0.2.1", 31);
	bind_to(&scene.own, 0);
	bind_to(&scene.peer, ANY_SOCKET);
	for (unsigned turn = 0; turn < 20; turn++)
		assert_int_equal(scene.own.items[link_to(0, turn)].megabits, 400000);
	scene.dead_own = 1;
	scene.has_only_rails = true;
	assert_int_equal(scene.own.items[link_to(0, 0)].megabits, 25000);
	assert_int_equal(scene.peer.items[scene.pair.peer].megabits, 25000);
}

TEST(addresses_are_of_one_subnet_or_else_one_family_and_the_older_roce_serves)
{
	scene = (struct scene){.pairing.limits = {PATIENCE, MAX_DEVICES, 0}};

	struct link_device *own = add_port(&scene.own, 100, 0),
			   *peer = add_port(&scene.peer, 100, 0);

	scene.own.in_use = 1;
	add_address(own, "2001:db8::1", 64);
	add_address(peer, "10.0.0.2", 24);
	assert_int_equal(link_to(0, 0), NO_PORT);
	assert_message_has(STRINGS("RoCE with IPv4", "RoCE with IPv6", "`device`"));
	add_address(own, "10.5.0.1", 24);
	assert_int_equal(link_to(0, 0), 0);
	assert_true(ip_equal(&scene.pair.own_ip, &own->offered.addresses[1].ip));
	add_address(peer, "2001:db8::2", 64);
	peer->offered.addresses[1].roce_version = 1;
	assert_int_equal(link_to(0, 0), 0);
	assert_true(ip_equal(&scene.pair.own_ip, &own->offered.addresses[0].ip));
	assert_int_equal(scene.pair.roce_version, 1);
	own->offered.layer = LINK_LAYER_INFINIBAND;
	assert_int_equal(link_to(0, 0), NO_PORT);
	assert_message_has(STRINGS("InfiniBand"));
}

static void set_rails_and_a_front_end(struct link_devices *host, const char *address)
{
	make_host(host, host == &scene.own ? rails_1 : rails_2);
	add_address(add_port(host, 100, 0), address, 24);
	bind_to(host, ANY_SOCKET);
}

TEST(a_host_that_has_only_the_front_end_network_is_reached_there_at_once)
{
	for (int gpu_host_serves = 0; gpu_host_serves < 2; gpu_host_serves++) {
		struct link_devices *small = gpu_host_serves ? &scene.own : &scene.peer;

		scene = (struct scene){.pairing.limits = {PATIENCE, MAX_DEVICES, 0}};
		set_rails_and_a_front_end(gpu_host_serves ? &scene.peer : &scene.own, "192.0.2.1");
		add_address(add_port(small, 100, 0), "192.0.2.2", 24);
		bind_to(small, ANY_SOCKET);
		assert_int_equal(link_to(0, 0), gpu_host_serves ? 0 : CARDS);
		assert_int_equal(scene.pair.peer, gpu_host_serves ? CARDS : 0);
	}
}

TEST(the_last_attempt_is_by_a_spare_port_and_the_next_link_goes_straight_there)
{
	set_scene(rails_1, rails_2);
	set_rails_and_a_front_end(&scene.own, "192.0.2.1");
	set_rails_and_a_front_end(&scene.peer, "192.0.2.2");
	scene.has_only_rails = true;
	scene.dead_own = (1U << CARDS) - 1;
	assert_int_equal(link_to(0, 0), CARDS);
	assert_int_equal(scene.attempts, MAX_ATTEMPTS);
	assert_int_equal(link_to(0, 1), CARDS);
	assert_int_equal(scene.attempts, MAX_ATTEMPTS + 1);
}

TEST(fabrics_that_look_like_one_cost_one_links_time_outs)
{
	set_scene(bare_infiniband, bare_infiniband);
	scene.has_only_rails = true;
	for (unsigned lane = 0; lane < 8 * CARDS; lane++)
		assert_int_equal(link_to(lane / CARDS, lane), lane / CARDS);
	assert_int_equal(scene.now, 2 * TIMEOUT);
}

TEST(workers_that_can_lock_little_memory_each_keep_to_ports_of_their_own)
{
	for (unsigned most = 1; most <= 2; most++) {
		unsigned links[CARDS] = {0};

		for (unsigned worker = 0; worker < CARDS; worker++) {
			set_scene(subnet_1, subnet_17);
			scene.pairing.limits = (struct pairing_limits){PATIENCE, most, worker};
			for (unsigned lane = 0; lane < 32; lane++)
				links[link_to(lane % CARDS, worker * 32 + lane)]++;
			assert_int_equal(__builtin_popcount(scene.pairing.have_worked), most);
		}
		assert_even(links, 32);
	}
}

TEST(one_failure_is_tried_again_by_the_same_ports)
{
	set_scene(subnet_1, subnet_17);
	scene.failures_to_come = 1;
	assert_int_equal(link_to(3, 5), 5);
	assert_int_equal(scene.pair.peer, 3);
	assert_int_equal(scene.attempts, 2);
}

TEST(any_one_dead_port_is_gone_round_within_the_patience)
{
	const struct numbering hosts[][2] = {{subnet_1, subnet_17},
					     {rails_1, rails_2},
					     {routed_1, routed_2},
					     {bare_infiniband, bare_infiniband}};

	for (unsigned trial = 0; trial < ARRAY_SIZE(hosts) * 2 * CARDS; trial++) {
		unsigned kind = trial / (2 * CARDS), links[CARDS] = {0}, ports_used = 0;

		set_scene(hosts[kind][0], hosts[kind][1]);
		scene.has_only_rails = kind == 1 || kind == 2;
		*(trial % 2 ? &scene.dead_own : &scene.dead_peer) = 1U << trial / 2 % CARDS;
		for (unsigned lane = 0; lane < 8 * CARDS; lane++) {
			int port = link_to(lane / CARDS, lane);

			assert_int_not_equal(port, NO_PORT);
			ports_used += !links[port]++;
		}
		assert_in_range(ports_used, CARDS - 1, CARDS);
		assert_in_range(scene.now, TIMEOUT, 4 * TIMEOUT);
	}
}

TEST(a_fabric_that_drops_everything_is_given_up_and_later_tried_afresh)
{
	set_scene(subnet_1, subnet_17);
	scene.dead_own = UINT32_MAX;
	for (unsigned lane = 0; lane < 1000; lane++)
		assert_int_equal(link_to(lane % CARDS, lane), NO_PORT);
	assert_in_range(scene.now, 2 * TIMEOUT, PATIENCE + TIMEOUT);
	scene.dead_own = 0;
	scene.now += 3600 * SECOND;
	assert_int_equal(link_to(0, 0), 0);
}

TEST(the_time_lost_is_bounded_whatever_fails)
{
	uint64_t seed = 3;

	for (int trial = 0; trial < 100; trial++) {
		set_scene(subnet_1, trial % 2 ? subnet_9 : other_subnet);
		for (unsigned lane = 0; lane < 64; lane++) {
			scene.failures_to_come =
				random_below(&seed, 3) ? 0 : random_below(&seed, 9);
			link_to(random_below(&seed, CARDS), lane);
		}
		assert_in_range(scene.now, 0, 2 * PATIENCE + TIMEOUT);
	}
}

/* Whatever passes the check of a peer's ports must give a pair that exists, or an error. */
TEST(a_peers_ports_may_be_anything)
{
	uint64_t seed = 5;
	unsigned chosen = 0;

	set_scene(subnet_1, subnet_17);
	for (int trial = 0; trial < 3000; trial++) {
		struct link_port ports[2] = {scene.peer.items[0].offered,
					     scene.peer.items[1].offered};

		for (int i = 0; i < 6; i++)
			((uint8_t *)ports)[random_below(&seed, sizeof(ports))] =
				random_below(&seed, 256);
		if (!kvi_link_port_check(&ports[0]) || !kvi_link_port_check(&ports[1]))
			continue;
		kvi_pairing_begin(&scene.pairing, trial, 0);

		const struct port_pair *pair =
			kvi_pairing_choose(&scene.pairing, &scene.own, ports, 2);

		chosen += pair != NULL;
		assert_true(!pair || (pair->own < CARDS && pair->peer < 2 && pair->roce_version));
	}
	assert_in_range(chosen, 1000, 2999);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_workers_links_spread_over_its_cards_however_they_are_numbered),
		cmocka_unit_test(links_stay_on_their_rail_whether_or_not_it_is_routed),
		cmocka_unit_test(bound_workers_take_the_cards_of_their_socket),
		cmocka_unit_test(within_a_host_a_link_stays_on_one_port),
		cmocka_unit_test(a_worker_with_one_card_reaches_every_lane_on_its_own_rail),
		cmocka_unit_test(separate_infiniband_fabrics_are_told_apart_by_their_managers),
		cmocka_unit_test(slow_ports_the_lesser_link_layer_and_software_are_spare),
		cmocka_unit_test(of_too_many_ports_the_fastest_are_kept),
		cmocka_unit_test(turns_go_in_proportion_to_speed),
		cmocka_unit_test(a_management_port_is_the_last_resort),
		cmocka_unit_test(
			addresses_are_of_one_subnet_or_else_one_family_and_the_older_roce_serves),
		cmocka_unit_test(
			a_host_that_has_only_the_front_end_network_is_reached_there_at_once),
		cmocka_unit_test(
			the_last_attempt_is_by_a_spare_port_and_the_next_link_goes_straight_there),
		cmocka_unit_test(fabrics_that_look_like_one_cost_one_links_time_outs),
		cmocka_unit_test(
			workers_that_can_lock_little_memory_each_keep_to_ports_of_their_own),
		cmocka_unit_test(one_failure_is_tried_again_by_the_same_ports),
		cmocka_unit_test(any_one_dead_port_is_gone_round_within_the_patience),
		cmocka_unit_test(a_fabric_that_drops_everything_is_given_up_and_later_tried_afresh),
		cmocka_unit_test(the_time_lost_is_bounded_whatever_fails),
		cmocka_unit_test(a_peers_ports_may_be_anything),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
