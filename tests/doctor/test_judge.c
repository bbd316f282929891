/* The doctor's judgment of made-up machines. Each test spoils a healthy one in its own way. */
#include "doctor/cluster.h"
#include "doctor/judge.h"
#include "findings.h"

static struct host_facts host;
static struct rdma_facts rdma;
static struct port_facts *const port = &rdma.ports[0], *const second = &rdma.ports[1];
static struct report report;

static const struct port_facts roce = {
	.device = "mlx5_1",
	.number = 1,
	.fabric = FABRIC_ROCE,
	.has_device_file = true,
	.state = IBV_PORT_ACTIVE,
	.mtu = 4096,
	.max_mtu = 4096,
	.interface = "eth2",
	.interface_up = true,
	.interface_mtu = 9000,
	.address = "10.2.0.7",
	.gid = "::ffff:10.2.0.7",
	.gid_index = 3,
	.roce_versions = ROCE_V1 | ROCE_V2,
	.megabits = 200000,
	.reachable = true,
	.allowed = true,
	.near_nodes = 2,
};

/* Two sockets, with InfiniBand on the first and RoCE on the second. */
static int make_healthy(void **state)
{
	(void)state;
	host = (struct host_facts){
		.best_isa = ISA_AVX512,
		.isa = ISA_AVX512,
		.has_simd_variants = true,
		.nodes = {{0, 32, 32, 256 * GiB}, {8, 32, 32, 256 * GiB}},
		.node_count = 2,
		.addresses = {"ib0 10.1.0.7"},
		.memlock = {UNLIMITED, UNLIMITED},
		.descriptors = {65536, 65536},
		.token = {.source = TOKEN_FILE, .path = "/home/train/token", .mode = 0600},
	};
	rdma = (struct rdma_facts){
		.ports[1] = roce, .port_count = 2, .traffic_class = 106, .uses_cm = true};
	*port = (struct port_facts){
		.device = "mlx5_0",
		.number = 1,
		.fabric = FABRIC_INFINIBAND,
		.has_device_file = true,
		.state = IBV_PORT_ACTIVE,
		.mtu = 4096,
		.max_mtu = 4096,
		.megabits = 200000,
		.driver = "mlx5_core 24.10",
		.firmware = "28.39.1002",
		.pcie = {"0000:3b:00", .current = {16, 16000}, .best = {16, 16000}},
		.interface = "ib0",
		.interface_up = true,
		.address = "10.1.0.7",
		.gid = "fe80::2:c903:1:7",
		.reachable = true,
		.allowed = true,
		.near_nodes = 1,
	};
	return 0;
}

static int forget_report(void **state)
{
	(void)state;
	json_decref(report.findings);
	report = (struct report){0};
	return 0;
}

static enum grade judge(void)
{
	forget_report(NULL);
	judge_host(&report, &host);
	judge_rdma(&report, &host, &rdma);
	assert_all_have_remedies(&report);
	return report_worst(&report);
}

static void leave_one_unusable_port(void)
{
	rdma.port_count = 1;
	port->reachable = port->allowed = false;
}

TEST(a_healthy_machine_is_described)
{
	assert_int_equal(judge(), GRADE_OK);
	assert_finding(&report, "port", "ok", "mlx5_0 port 1", "InfiniBand", "200 Gb/s",
		       "mlx5_core 24.10", "28.39.1002");
	assert_finding(&report, "pcie", "ok", "x16 at 16 GT/s (252 Gb/s)", "enough");
	assert_finding(&report, "roce", "ok", "v1 and v2", "use v2");
	assert_finding(&report, "class", "ok", "106 (DSCP 26)");
	assert_finding(&report, "ipoib", "ok", "fe80::2:c903:1:7", "10.1.0.7", "ib0");
	assert_finding(&report, "gid", "ok", "GID 3", "::ffff:10.2.0.7", "eth2");
	assert_finding(&report, "locality", "ok", "mlx5_1 is on NUMA node 8");
	assert_finding(&report, "numa", "ok", "node 8 has 32 CPUs and 256 GiB");
}

TEST(infiniband_needs_neither_ipoib_nor_rdma_cm)
{
	port->address[0] = port->interface[0] = '\0';
	rdma.cm_error = ENODEV;
	rdma.uses_cm = false;
	assert_int_equal(judge(), GRADE_OK);
	assert_finding(&report, "ipoib", "ok", "no IPoIB address", "service_level");
	assert_finding(&report, "rdma_cm", "ok", "No such device", "do without");
}

TEST(roce_needs_an_interface_with_an_address_and_its_gid)
{
	*port = roce;
	leave_one_unusable_port();
	judge();
	assert_finding(&report, "device", "warning", "only so many ports");
	port->gid[0] = '\0';
	judge();
	assert_finding(&report, "gid", "warning", "no GID", "10.2.0.7");
	port->address[0] = '\0';
	assert_int_equal(judge(), GRADE_WARNING);
	assert_finding(&report, "gid", "warning", "no IP address", "dev eth2");
	port->interface_up = false;
	judge();
	assert_finding(&report, "gid", "warning", "ip link set eth2 up");
	port->interface[0] = '\0';
	judge();
	assert_finding(&report, "gid", "warning", "no network interface", "--network host");
	assert_finding(&report, "rdma", "warning", "no RDMA port is usable", "TCP");
}

TEST(a_spare_port_is_shown_and_judged_no_further)
{
	second->spare = true;
	second->mtu = 1024;
	second->roce_versions = ROCE_V1;
	assert_int_equal(judge(), GRADE_NOTE);
	assert_finding(&report, "spare", "note", "mlx5_1 port 1", "no lanes", "device option");
	assert_finding(&report, "mtu", NULL, "port 1");
	assert_no_finding(&report, "class");
}

TEST(a_port_that_is_not_active_gets_the_remedy_for_its_cause)
{
	leave_one_unusable_port();
	port->state = IBV_PORT_INIT;
	judge();
	assert_finding(&report, "port", "warning", "has a link", "subnet manager");
	port->state = IBV_PORT_DOWN;
	judge();
	assert_finding(&report, "port", "warning", "is down", "cable");
	assert_no_finding(&report, "ipoib");
	assert_no_finding(&report, "mtu");
	port->physical_state = PHYSICAL_DISABLED;
	judge();
	assert_finding(&report, "port", "warning", "ibportstate");
	port->fabric = FABRIC_ROCE;
	port->interface_up = false;
	judge();
	assert_finding(&report, "port", "warning", "ip link set ib0 up");
}

TEST(another_port_that_is_down_is_only_noted)
{
	second->state = IBV_PORT_DOWN;
	second->reachable = second->allowed = false;
	assert_int_equal(judge(), GRADE_NOTE);
	assert_finding(&report, "port", "note", "mlx5_1 port 1", "is down");
	assert_no_finding(&report, "rdma");
}

TEST(no_rdma_fails_only_if_it_was_asked_for)
{
	rdma.port_count = 0;
	host.memlock = (struct limit){8 * MiB, 8 * MiB};
	assert_int_equal(judge(), GRADE_NOTE);
	assert_finding(&report, "rdma", "note", "no RDMA device");
	host.transport = TRANSPORT_RDMA;
	assert_int_equal(judge(), GRADE_FAILURE);
	assert_finding(&report, "rdma", "failure", "transport is rdma");
}

TEST(a_missing_library_is_named)
{
	strcpy(rdma.no_cm_library, "install librdmacm");
	assert_int_equal(judge(), GRADE_WARNING);
	assert_finding(&report, "rdma_cm", "warning", "do without", "install librdmacm");
	leave_one_unusable_port();
	port->fabric = FABRIC_UNKNOWN;
	strcpy(rdma.no_verbs_library, "install libibverbs");
	assert_int_equal(judge(), GRADE_WARNING);
	assert_finding(&report, "rdma", "warning", "no RDMA port is usable", "install libibverbs");
}

TEST(a_device_that_verbs_cannot_use_is_explained)
{
	leave_one_unusable_port();
	port->fabric = FABRIC_OTHER;
	judge();
	assert_finding(&report, "device", "note", "neither InfiniBand nor RoCE");
	port->fabric = FABRIC_UNKNOWN;
	judge();
	assert_finding(&report, "device", "warning", "ibverbs-providers");
	port->open_error = EACCES;
	judge();
	assert_finding(&report, "device", "warning", "Permission denied");
	port->has_device_file = false;
	judge();
	assert_finding(&report, "device", "warning", "--device /dev/infiniband");
}

TEST(options_that_rule_out_every_port_are_blamed)
{
	port->allowed = second->allowed = false;
	assert_int_equal(judge(), GRADE_WARNING);
	assert_finding(&report, "rdma", "warning", "device or interface option");
}

TEST(a_rate_is_not_rounded)
{
	port->megabits = 2500;
	judge();
	assert_finding(&report, "port", "ok", "at 2.5 Gb/s");
}

TEST(roce_v1_is_pointed_out_whoever_chose_it)
{
	second->cm_roce_version = 1;
	assert_int_equal(judge(), GRADE_NOTE);
	assert_finding(&report, "roce", "note", "default_roce_mode is v1", "KVLANE_ROCE_VERSION=1");
	rdma.roce_version = 2;
	assert_int_equal(judge(), GRADE_OK);
	rdma.roce_version = 1;
	judge();
	assert_finding(&report, "roce", "note", "roce_version chooses v1");
	second->roce_versions = ROCE_V2;
	judge();
	assert_finding(&report, "roce", "warning", "v2 only, but roce_version is 1");
	rdma.roce_version = 0;
	second->roce_versions = ROCE_V1;
	judge();
	assert_finding(&report, "roce", "warning", "v1 only", "router");
}

TEST(the_traffic_class_is_traced_to_its_source)
{
	rdma.traffic_class = 0;
	assert_int_equal(judge(), GRADE_OK);
	rdma.traffic_class = -1;
	assert_int_equal(judge(), GRADE_NOTE);
	assert_finding(&report, "class", "note", "class 0", "PFC", "KVLANE_TRAFFIC_CLASS=106");
	second->cm_traffic_class = 162;
	judge();
	assert_finding(&report, "class", "ok", "162 (DSCP 40)", "default_roce_tos");
	rdma.uses_cm = false;
	judge();
	assert_finding(&report, "class", "warning", "class 0", "KVLANE_TRAFFIC_CLASS=162");
	second->forced_traffic_class = 96;
	rdma.traffic_class = 106;
	judge();
	assert_finding(&report, "class", "note", "class 96", "whatever traffic_class says");
	*port = roce;
	judge();
	assert_finding(&report, "class", "warning", "uses traffic class 106, but", "uses 96");
}

TEST(infiniband_has_no_traffic_class_to_miss)
{
	rdma.traffic_class = -1;
	rdma.port_count = 1;
	judge();
	assert_no_finding(&report, "class");
}

/* Each host has one RoCE port, given as JSON, or none. */
static void compare_hosts(const char *const *ports)
{
	struct contact contacts[4] = {0};
	json_t *profiles[ARRAY_SIZE(contacts)];
	struct cluster cluster = {&report, .contacts = contacts, .profiles = profiles};

	for (size_t i = 0; ports[i]; cluster.count = ++i) {
		snprintf(contacts[i].name.text, sizeof(contacts[i].name.text), "gpu%zu", i);
		profiles[i] = json_loads(
			phrase_of("{\"ready\": true, \"roce\": [%s]}", ports[i]).text, 0, NULL);
	}
	forget_report(NULL);
	compare_roce(&cluster);
	assert_all_have_remedies(&report);
	for (size_t i = 0; i < cluster.count; i++)
		json_decref(profiles[i]);
}

TEST(hosts_that_differ_in_class_or_version_are_named)
{
	const char *usual = "{\"class\": 106, \"version\": 2}";

	compare_hosts(STRINGS("", usual, usual));
	assert_int_equal(report_worst(&report), GRADE_OK);
	assert_finding(&report, "class", "ok", "2 hosts use traffic class 106");
	compare_hosts(STRINGS(usual, "{\"class\": 0, \"version\": 2}", usual,
			      "{\"class\": 106, \"version\": 1}"));
	assert_finding(&report, "class", "warning", "106 on gpu0, gpu2, gpu3", "0, on gpu1");
	assert_finding(&report, "roce", "warning", "v1 on gpu3");
}

TEST(a_pcie_link_is_held_against_the_cards_best_and_the_ports_rate)
{
	port->pcie.current.width = 8;
	assert_int_equal(judge(), GRADE_WARNING);
	assert_finding(&report, "pcie", "warning", "x8 at 16 GT/s (126 Gb/s)",
		       "too little for the 200 Gb/s", "can do x16", "lspci -vv -s 0000:3b:00");
	port->megabits = 100000;
	assert_int_equal(judge(), GRADE_NOTE);
	assert_finding(&report, "pcie", "note", "enough for the 100 Gb/s", "can do x16");
}

TEST(the_ports_of_one_card_share_its_pcie_link)
{
	second->pcie = port->pcie;
	assert_int_equal(judge(), GRADE_NOTE);
	assert_finding(&report, "pcie", NULL, "mlx5_");
	assert_finding(&report, "pcie", "note", "the most that the card can do", "400 Gb/s");
	second->allowed = false;
	judge();
	assert_finding(&report, "pcie", "ok", "200 Gb/s");
}

TEST(a_slow_bridge_is_noted)
{
	strcpy(port->pcie.bridge, "0000:3a:00.0");
	port->pcie.at_bridge = port->pcie.current;
	assert_int_equal(judge(), GRADE_OK);
	port->pcie.at_bridge.megatransfers = 8000;
	judge();
	assert_finding(&report, "pcie", "note", "0000:3a:00.0", "126 Gb/s", "virtual machine");
}

TEST(a_bond_should_have_all_its_members_active_and_on_one_card)
{
	second->bond = (struct bond_facts){"bond0", "802.3ad", .members = 2, .active = 2};
	assert_int_equal(judge(), GRADE_OK);
	assert_finding(&report, "bond", "ok", "bond0 (802.3ad)", "2 of 2");
	second->bond.active = 1;
	judge();
	assert_finding(&report, "bond", "warning", "1 of 2", "LACP");
	strcpy(second->bond.mode, "active-backup");
	assert_int_equal(judge(), GRADE_OK);
	strcpy(second->bond.down, "eth3");
	second->bond.spans_cards = true;
	judge();
	assert_finding(&report, "bond", "warning", "eth3 has no link");
	assert_finding(&report, "bond", "warning", "different cards", "fails over");
}

/* test_ip.c holds the rules against the kernel's. This is a host too large to make there. */
TEST(eight_rails_are_judged_in_few_findings)
{
	rdma.port_count = rdma.ip_count = 8;
	for (unsigned i = 0; i < rdma.port_count; i++) {
		struct ip_facts *ip = &rdma.ips[i];

		rdma.ports[i] = roce;
		*ip = (struct ip_facts){.index = i + 2, .prefix = 24, .has_own_route = i == 0};
		ip->address.s_addr = htonl(0x0a000001 + i);
		ip->has_gateway = i != 5;
		snprintf(ip->interface, sizeof(ip->interface), "enp%us0f0np0", 150 + i);
		memcpy(rdma.ports[i].interface, ip->interface, sizeof(ip->interface));
		snprintf(rdma.ports[i].address, sizeof(roce.address), "10.0.0.%u", 1 + i);
	}
	judge();
	assert_int_equal(count_findings(&report, "arp", NULL, NULL), 3);
	assert_finding(&report, "arp", "warning", "and enp157s0f0np0 may answer",
		       "enp157s0f0np0.arp_ignore=1`");
	assert_finding(&report, "route", "warning", "enp155s0f0np0", "from 10.0.0.6 table 1007");
	for (unsigned i = 0; i < rdma.ip_count; i++)
		rdma.ips[i].vrf = 100 + i;
	judge();
	assert_no_finding(&report, "arp");
	assert_finding(&report, "route", "warning", "VRF");
}

TEST(a_small_mtu_is_noted)
{
	port->mtu = 2048;
	second->mtu = 1024;
	second->interface_mtu = 1500;
	assert_int_equal(judge(), GRADE_NOTE);
	assert_finding(&report, "mtu", "note", "mlx5_0", "2048", "switch's port");
	assert_finding(&report, "mtu", "note", "mlx5_1", "1500", "ip link set eth2 mtu");
}

TEST(a_far_card_warns_if_the_process_cannot_get_near)
{
	rdma.port_count = 1;
	assert_int_equal(judge(), GRADE_OK); /* lanes go to the card's node by themselves */
	host.nodes[0].allowed_cpus = 0;
	assert_int_equal(judge(), GRADE_WARNING);
	assert_finding(&report, "locality", "warning", "near NUMA node 8", "CPUs of node 0");
	port->near_nodes = 0; /* hwloc shows no node that is outside the cgroup */
	host.nodes[0] = host.nodes[1];
	host.node_count = 1;
	assert_int_equal(judge(), GRADE_WARNING);
	assert_finding(&report, "locality", "warning", "near NUMA node 8", "cpuset");
}

TEST(a_card_is_near_the_only_numa_node)
{
	host.node_count = 1;
	port->near_nodes = second->near_nodes = 1;
	assert_int_equal(judge(), GRADE_OK);
	assert_no_finding(&report, "locality");
}

TEST(a_card_with_no_place_is_not_far)
{
	rdma.port_count = 1;
	port->near_nodes = 3;
	host.nodes[host.node_count++] = (struct numa_node){9, .bytes = GiB}; /* memory only */
	assert_int_equal(judge(), GRADE_OK);
	assert_finding(&report, "locality", "ok", "as near");
}

TEST(the_remedy_for_a_limit_depends_on_the_hard_one)
{
	host.memlock.soft = 8 * MiB;
	host.descriptors.soft = 1024;
	judge();
	assert_finding(&report, "memlock", "warning", "8 MiB", "ulimit -l unlimited");
	assert_finding(&report, "descriptors", "note", "1024", "ulimit -n 65536");
	host.memlock = (struct limit){16 * GiB, 16 * GiB};
	host.descriptors = (struct limit){64, 64};
	judge();
	assert_finding(&report, "memlock", "note", "16 GiB", "limits.conf");
	assert_finding(&report, "descriptors", "warning", "64", "limits.conf");
}

TEST(a_cpu_without_simd_or_with_one_allowed_core_warns)
{
	host.isa = ISA_PORTABLE;
	judge();
	assert_finding(&report, "cpu", "note", "has avx512");
	host.best_isa = ISA_PORTABLE;
	host.nodes[0].allowed_cpus = 1;
	host.nodes[1].allowed_cpus = 0;
	judge();
	assert_finding(&report, "cpu", "warning", "-cpu host");
	assert_finding(&report, "numa", "warning", "one CPU", "--bind-to none");
	host.has_simd_variants = false;
	judge();
	assert_finding(&report, "cpu", "ok", "portable");
}

TEST(text_from_the_machine_stays_text)
{
	strcpy(host.token.path, "/tmp/\x1b[2J\xff\"%s");
	judge();
	assert_finding(&report, "token", "ok", "/tmp/?[2J?\"%s");
}

#define CASE(test) cmocka_unit_test_setup_teardown(test, make_healthy, forget_report)

int main(void)
{
	const struct CMUnitTest tests[] = {
		CASE(a_healthy_machine_is_described),
		CASE(infiniband_needs_neither_ipoib_nor_rdma_cm),
		CASE(roce_needs_an_interface_with_an_address_and_its_gid),
		CASE(a_spare_port_is_shown_and_judged_no_further),
		CASE(a_port_that_is_not_active_gets_the_remedy_for_its_cause),
		CASE(another_port_that_is_down_is_only_noted),
		CASE(no_rdma_fails_only_if_it_was_asked_for),
		CASE(a_missing_library_is_named),
		CASE(a_device_that_verbs_cannot_use_is_explained),
		CASE(options_that_rule_out_every_port_are_blamed),
		CASE(a_rate_is_not_rounded),
		CASE(roce_v1_is_pointed_out_whoever_chose_it),
		CASE(the_traffic_class_is_traced_to_its_source),
		CASE(infiniband_has_no_traffic_class_to_miss),
		CASE(hosts_that_differ_in_class_or_version_are_named),
		CASE(a_pcie_link_is_held_against_the_cards_best_and_the_ports_rate),
		CASE(the_ports_of_one_card_share_its_pcie_link),
		CASE(a_slow_bridge_is_noted),
		CASE(a_bond_should_have_all_its_members_active_and_on_one_card),
		CASE(eight_rails_are_judged_in_few_findings),
		CASE(a_small_mtu_is_noted),
		CASE(a_far_card_warns_if_the_process_cannot_get_near),
		CASE(a_card_is_near_the_only_numa_node),
		CASE(a_card_with_no_place_is_not_far),
		CASE(the_remedy_for_a_limit_depends_on_the_hard_one),
		CASE(a_cpu_without_simd_or_with_one_allowed_core_warns),
		CASE(text_from_the_machine_stays_text),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
