/* The doctor's judgment of made-up machines. Each test spoils a healthy one in its own way. */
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
	.gid_type = IBV_GID_TYPE_ROCE_V2,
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
	rdma = (struct rdma_facts){.ports[1] = roce, .port_count = 2};
	*port = (struct port_facts){
		.device = "mlx5_0",
		.number = 1,
		.fabric = FABRIC_INFINIBAND,
		.has_device_file = true,
		.state = IBV_PORT_ACTIVE,
		.mtu = 4096,
		.max_mtu = 4096,
		.gigabits = 200,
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
	assert_finding(&report, "port", "ok", "mlx5_0 port 1", "InfiniBand", "200 Gb/s");
	assert_finding(&report, "ipoib", "ok", "fe80::2:c903:1:7", "10.1.0.7", "ib0");
	assert_finding(&report, "gid", "ok", "GID 3", "::ffff:10.2.0.7", "v2", "eth2");
	assert_finding(&report, "locality", "ok", "mlx5_1 is on NUMA node 8");
	assert_finding(&report, "numa", "ok", "node 8 has 32 CPUs and 256 GiB");
}

TEST(infiniband_needs_ipoib_up_and_with_an_address)
{
	leave_one_unusable_port();
	port->address[0] = '\0';
	assert_int_equal(judge(), GRADE_WARNING);
	assert_finding(&report, "ipoib", "warning", "no IP address", "dev ib0");
	port->interface_up = false;
	judge();
	assert_finding(&report, "ipoib", "warning", "ip link set ib0 up");
	port->interface[0] = '\0';
	judge();
	assert_finding(&report, "ipoib", "warning", "no IPoIB", "modprobe ib_ipoib");
	assert_finding(&report, "rdma", "warning", "no RDMA port is usable", "TCP");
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

TEST(a_spare_port_that_is_down_is_only_noted)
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

TEST(a_device_that_verbs_cannot_use_is_explained)
{
	leave_one_unusable_port();
	rdma.cm_error = ENODEV;
	judge();
	assert_finding(&report, "device", "warning", "modprobe rdma_ucm");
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

TEST(roce_v1_and_a_missing_gid_warn)
{
	second->gid_type = IBV_GID_TYPE_ROCE_V1;
	judge();
	assert_finding(&report, "gid", "warning", "v1 only", "router");
	second->gid[0] = '\0';
	judge();
	assert_finding(&report, "gid", "warning", "no GID", "10.2.0.7");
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
	assert_int_equal(judge(), GRADE_NOTE);
	assert_finding(&report, "locality", "note", "near NUMA node 8", "--cpunodebind=0");
	host.nodes[0].allowed_cpus = 0;
	assert_int_equal(judge(), GRADE_WARNING);
	assert_finding(&report, "locality", "warning", "near NUMA node 8", "--cpunodebind=0");
	port->near_nodes = 0; /* hwloc shows no node that is outside the cgroup */
	host.nodes[0] = host.nodes[1];
	host.node_count = 1;
	assert_int_equal(judge(), GRADE_WARNING);
	assert_finding(&report, "locality", "warning", "near NUMA node 8", "cpuset");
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
		CASE(infiniband_needs_ipoib_up_and_with_an_address),
		CASE(a_port_that_is_not_active_gets_the_remedy_for_its_cause),
		CASE(a_spare_port_that_is_down_is_only_noted),
		CASE(no_rdma_fails_only_if_it_was_asked_for),
		CASE(a_device_that_verbs_cannot_use_is_explained),
		CASE(options_that_rule_out_every_port_are_blamed),
		CASE(roce_v1_and_a_missing_gid_warn),
		CASE(a_small_mtu_is_noted),
		CASE(a_far_card_warns_if_the_process_cannot_get_near),
		CASE(a_card_with_no_place_is_not_far),
		CASE(the_remedy_for_a_limit_depends_on_the_hard_one),
		CASE(a_cpu_without_simd_or_with_one_allowed_core_warns),
		CASE(text_from_the_machine_stays_text),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
