/* Reading a port's surroundings, from made-up trees that are laid out as the kernel's are. */
#include "../unit/unit.h"
#include "support/facts_json.h"

#define PRELUDE                                                                                    \
	"put() { mkdir -p \"${1%/*}\" && echo \"$2\" >\"$1\"; }; "                                 \
	"link() { mkdir -p \"$2\" \"${1%/*}\" && ln -s \"$PWD/$2\" \"$1\"; }; "                    \
	"pcie() { put $1/$2_link_width $3 && put $1/$2_link_speed \"$4\"; }; "                     \
	"member() { put $net/$1/bonding_slave/mii_status $2 && "                                   \
	"put $net/$1/bonding_slave/state $3 && link $net/$1/device $switch/$4; }; "                \
	"net=sys/class/net; device=sys/class/infiniband/mlx5_0; "                                  \
	"root_port=sys/devices/pci0000:3a/0000:3a:00.0; switch=$root_port/0000:3b:00.0; "          \
	"card=$switch/0000:3c:00.1; set -e; "

/* The script makes the tree, with the words of the prelude. */
static struct port_facts port_after(const char *interface, const char *script)
{
	struct port_facts port = {.device = "mlx5_0", .number = 1, .fabric = FABRIC_ROCE};
	char root[] = "/tmp/kvlane-test.XXXXXX", command[4096];

	kvi_text_copy(port.interface, sizeof(port.interface), interface);
	assert_non_null(mkdtemp(root));
	snprintf(command, sizeof(command), "cd %s || exit; %s%s", root, PRELUDE, script);
	assert_int_equal(system(command), 0);
	gather_port_files(root, &port);
	snprintf(command, sizeof(command), "rm -r %s", root);
	assert_int_equal(system(command), 0);
	return port;
}

TEST(a_cards_link_and_its_slowest_bridge_are_read)
{
	struct port_facts port = port_after(
		"", "link $device/device $card; put $device/fw_ver 28.39.1002; "
		    "pcie $card current 8 '16.0 GT/s PCIe'; pcie $card max 16 '32.0 GT/s PCIe'; "
		    "pcie $switch current 8 '16 GT/s'; pcie $root_port current 16 '2.5 GT/s PCIe'");

	assert_string_equal(port.firmware, "28.39.1002");
	assert_string_equal(port.pcie.card, "0000:3c:00");
	assert_int_equal(pcie_megabits(port.pcie.current), 126030);
	assert_int_equal(pcie_megabits(port.pcie.best), 504123);
	assert_string_equal(port.pcie.bridge, "0000:3a:00.0");
	assert_int_equal(pcie_megabits(port.pcie.at_bridge), 32000);
}

TEST(a_virtual_function_has_its_physical_functions_link_or_none)
{
#define VIRTUAL "link $device/device $switch/0000:3d:01.2; pcie $device/device current 0 Unknown; "
	struct port_facts port = port_after("", VIRTUAL);

	assert_string_equal(port.pcie.card, "");
	port = port_after("", VIRTUAL "link $device/device/physfn $card; "
				      "pcie $card current 16 '8.0 GT/s PCIe'");
	assert_string_equal(port.pcie.card, "0000:3c:00");
	assert_int_equal(port.pcie.current.width, 16);
	assert_string_equal(port_after("", "true").pcie.card, "");
}

#define BOND "put $net/bond0/bonding/mode '802.3ad 4'; put $net/bond0/bonding/slaves 'eth0 eth1'; "

TEST(a_bond_is_found_even_under_a_vlan)
{
	struct port_facts port = port_after("bond0", BOND "member eth0 up active 0000:3c:00.0; "
							  "member eth1 up active 0000:3c:00.1");

	assert_string_equal(port.bond.mode, "802.3ad");
	assert_int_equal(port.bond.members, 2);
	assert_int_equal(port.bond.active, 2);
	assert_string_equal(port.bond.down, "");
	assert_false(port.bond.spans_cards);

	port = port_after("bond0.7", BOND "link $net/bond0.7/lower_bond0 $net/bond0; "
					  "member eth0 up active 0000:3c:00.0; "
					  "member eth1 down backup 0000:5e:00.0");
	assert_string_equal(port.bond.name, "bond0");
	assert_int_equal(port.bond.active, 1);
	assert_string_equal(port.bond.down, "eth1");
	assert_true(port.bond.spans_cards);
	assert_string_equal(port_after("eth2", BOND).bond.name, "");
}

TEST(the_administrators_defaults_are_read)
{
	struct port_facts port = port_after(
		"eth0", "cm=sys/kernel/config/rdma_cm/mlx5_0/ports/1; "
			"put $cm/default_roce_mode 'IB/RoCE v1'; put $cm/default_roce_tos 106; "
			"put $device/tc/1/traffic_class 'Global tclass=162'");

	assert_int_equal(port.cm_roce_version, 1);
	assert_int_equal(port.cm_traffic_class, 106);
	assert_int_equal(port.forced_traffic_class, 162);
	port = port_after("eth0", "put $device/tc/1/traffic_class ''");
	assert_int_equal(port.cm_roce_version + port.cm_traffic_class + port.forced_traffic_class,
			 0);
}

TEST(the_facts_as_json_hold_the_ports_and_not_the_token)
{
	static struct host_facts host = {.token = {.path = "/secret", .key = "secret"},
					 .nodes = {{.index = 4}},
					 .node_count = 1,
					 .memlock.soft = UNLIMITED};
	static struct rdma_facts rdma = {
		.port_count = 1,
		.ips = {{"bond0", .prefix = 24, .settings[RP_FILTER] = 2}},
		.ip_count = 1,
	};

	rdma.ports[0] = port_after("bond0", BOND "link $device/device $card; "
						 "pcie $card current 8 '2.5 GT/s PCIe'");
	rdma.ports[0].near_nodes = 1;

	json_t *facts = facts_json(&host, &rdma);
	char *text = json_dumps(facts, 0);

	assert_non_null(text);
	assert_null(strstr(text, "secret"));
	for (const char *const *part = STRINGS(
		     "\"current\": {\"width\": 8, \"gigatransfers\": 2.5}", "\"members\": 2",
		     "\"numa_nodes\": [4]", "\"rp_filter\": 2", "\"memlock\": \"unlimited\"");
	     *part; part++)
		if (!strstr(text, *part))
			fail_msg("%s is not in %s", *part, text);
	free(text);
	json_decref(facts);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_cards_link_and_its_slowest_bridge_are_read),
		cmocka_unit_test(a_virtual_function_has_its_physical_functions_link_or_none),
		cmocka_unit_test(a_bond_is_found_even_under_a_vlan),
		cmocka_unit_test(the_administrators_defaults_are_read),
		cmocka_unit_test(the_facts_as_json_hold_the_ports_and_not_the_token),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
