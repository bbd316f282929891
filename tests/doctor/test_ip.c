/*
 * The doctor's view of ARP and routes, against the kernel's behaviour. Each test has a network
 * namespace, whose veth interfaces are said to be RoCE ports, and runs the remedies as printed.
 */
#include <arpa/inet.h>
#include <linux/if_packet.h>
#include <netinet/if_ether.h>
#include <sched.h>

#include "doctor/judge.h"
#include "findings.h"

enum { RAILS = 2, TRIALS = 60 };

/* sysctl spells a name with a dot in its own way. */
static const char *const rails[RAILS] = {"rail0", "rail1.7"};
static struct rdma_facts rdma;
static struct report report;

static void run(const char *command)
{
	char line[2 * JSON_TEXT_MAX];

	snprintf(line, sizeof(line), "PATH=$PATH:/usr/sbin:/sbin; set -e; { %s; } >/dev/null",
		 command);
	if (system(line) != 0)
		fail_msg("this failed: %s", command);
}

static bool write_file(const char *path, const char *text)
{
	FILE *file = fopen(path, "we");

	return file && (fputs(text, file) >= 0) + (fclose(file) == 0) == 2;
}

static void set(const char *interface, enum ip_setting which, unsigned value)
{
	assert_true(write_file(
		phrase_of("/proc/sys/net/ipv4/conf/%s/%s", interface, ip_setting_names[which]).text,
		phrase_of("%u", value).text));
}

/* Rail N is cabled to wireN, which stands for the switch. */
static void make_host(const char *const addresses[RAILS], unsigned prefix)
{
	if (unshare(CLONE_NEWNET) < 0) {
		print_message("this user may not make a network namespace\n");
		skip();
	}
	for (enum ip_setting which = 0; which < IP_SETTING_COUNT; which++) {
		set("all", which, 0);
		set("default", which, 0);
	}
	rdma = (struct rdma_facts){.port_count = RAILS};
	for (unsigned i = 0; i < RAILS; i++) {
		struct port_facts *port = &rdma.ports[i];

		*port = (struct port_facts){.number = 1, .fabric = FABRIC_ROCE, .allowed = true};
		snprintf(port->device, sizeof(port->device), "mlx5_%u", i);
		kvi_text_copy(port->interface, sizeof(port->interface), rails[i]);
		kvi_text_copy(port->address, sizeof(port->address), addresses[i]);
		run(phrase_of("ip link add wire%u up type veth peer name %s", i, rails[i]).text);
		run(phrase_of("ip link set %s up; ip address add %s/%u dev %s", rails[i],
			      addresses[i], prefix, rails[i])
			    .text);
	}
}

static int forget_report(void **state)
{
	(void)state;
	json_decref(report.findings);
	report = (struct report){0};
	return 0;
}

static enum grade judge(void (*check)(struct report *, const struct rdma_facts *))
{
	forget_report(NULL);
	gather_ips("", &rdma);
	check(&report, &rdma);
	assert_all_have_remedies(&report);
	return report_worst(&report);
}

static void follow_remedies(void)
{
	const json_t *finding;

	for_each_item(finding, report.findings)
		for (const char *at = text_at(finding, "remedy"); (at = strchr(at, '`'));) {
			char command[JSON_TEXT_MAX];
			int length = (int)strcspn(++at, "`");

			snprintf(command, sizeof(command), "%.*s", length, at);
			run(command);
			at += length + 1;
		}
}

/* ---- What the kernel does ------------------------------------------------------------------- */

static void send_request(int wire, struct sockaddr_ll to, const char *sender, const char *target)
{
	struct ether_arp request = {
		{htons(ARPHRD_ETHER), htons(ETH_P_IP), ETH_ALEN, 4, htons(ARPOP_REQUEST)},
		.arp_sha = {2, 0, 0, 0, 0, 1},
	};

	inet_pton(AF_INET, sender, request.arp_spa);
	inet_pton(AF_INET, target, request.arp_tpa);
	assert_int_equal(sendto(wire, &request, sizeof(request), 0, (void *)&to, sizeof(to)),
			 sizeof(request));
}

/*
 * Whether a rail answers a request. A probe for its own address follows, which it always answers:
 * packets from one CPU stay in order, so no answer can come after that one.
 */
static bool answers(int wire, unsigned rail, const char *sender, const char *target)
{
	const struct sockaddr_ll to = {
		AF_PACKET, htons(ETH_P_ARP), (int)if_nametoindex(phrase_of("wire%u", rail).text),
		.sll_halen = ETH_ALEN, .sll_addr = {0xff, 0xff, 0xff, 0xff, 0xff, 0xff}};
	struct ether_arp reply;

	send_request(wire, to, sender, target);
	send_request(wire, to, "0.0.0.0", rdma.ports[rail].address);
	for (bool answered = false;;) {
		assert_int_equal(recv(wire, &reply, sizeof(reply), 0), sizeof(reply));
		if (reply.arp_op != htons(ARPOP_REPLY))
			continue;
		if (!reply.arp_tpa[0])
			return answered;
		answered = true;
	}
}

static bool each_answers_for_itself_alone(int wire)
{
	bool right = true;

	for (unsigned rail = 0; rail < RAILS; rail++)
		for (unsigned target = 0; target < RAILS; target++)
			right &= answers(wire, rail, "10.0.0.99", rdma.ports[target].address) ==
				 (rail == target);
	return right;
}

static bool each_answers_the_other(int wire)
{
	return answers(wire, 0, rdma.ports[1].address, rdma.ports[0].address) &&
	       answers(wire, 1, rdma.ports[0].address, rdma.ports[1].address);
}

/* It sees what arrives on any of the namespace's interfaces. */
static int open_wire(void)
{
	int wire = socket(AF_PACKET, SOCK_DGRAM | SOCK_CLOEXEC, htons(ETH_P_ARP));
	cpu_set_t one;

	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	assert_int_equal(sched_setaffinity(0, sizeof(one), &one), 0);
	assert_true(wire >= 0);
	/* The kernel starts an interface's queue a moment after it sees the carrier. */
	run("until [ $(ip -o link | grep -c 'state UP') = 4 ]; do sleep 0.01; done");
	return wire;
}

/* ---- Tests ---------------------------------------------------------------------------------- */

static void set_at_random(uint64_t *seed)
{
	for (const char *const *name = STRINGS("all", rails[0], rails[1]); *name; name++) {
		set(*name, ARP_IGNORE, random_below(seed, 2) ? 0 : random_below(seed, 4));
		set(*name, ARP_FILTER, random_below(seed, 4) == 0);
		set(*name, RP_FILTER, random_below(seed, 2) ? 0 : 1 + random_below(seed, 2));
		set(*name, ACCEPT_LOCAL, random_below(seed, 2));
	}
}

static void compare_with_the_kernel(void)
{
	int wire = open_wire();
	unsigned healthy = 0;
	uint64_t seed = 1;

	set("all", ARP_ANNOUNCE, 2);
	for (unsigned i = 0; i < TRIALS; i++) {
		set_at_random(&seed);

		enum grade grade = judge(judge_arp);
		bool works = each_answers_for_itself_alone(wire);

		if (works != (grade < GRADE_WARNING) ||
		    (grade == GRADE_OK && !each_answers_the_other(wire)))
			fail_msg("trial %u: the kernel disagrees with %s", i,
				 json_dumps(report.findings, 0));
		healthy += works;
		follow_remedies();
		assert_int_equal(judge(judge_arp), GRADE_OK);
		assert_true(each_answers_for_itself_alone(wire) && each_answers_the_other(wire));
	}
	assert_in_range(healthy, 1, TRIALS - 1);
	close(wire);
}

TEST(on_one_subnet_it_warns_just_when_the_kernel_answers_wrongly)
{
	make_host(STRINGS("10.0.0.1", "10.0.0.2"), 24);
	assert_int_equal(judge(judge_arp), GRADE_WARNING);
	assert_finding(&report, "arp", "warning", "rail0 and rail1.7 may answer",
		       "net.ipv4.conf.rail1/7.arp_ignore=1");
	assert_finding(&report, "arp", "warning", "rail0 may send", "rail0.arp_announce=2");
	compare_with_the_kernel();
}

TEST(and_so_it_does_when_each_port_has_its_own_table)
{
	make_host(STRINGS("10.0.0.1", "10.0.0.2"), 24);
	run("ip route add 10.0.0.0/24 dev rail1.7 table 7; ip rule add from 10.0.0.2 table 7");
	judge(judge_arp);
	assert_int_equal(count_findings(&report, "arp", NULL, STRINGS("arp_announce")), 0);
	compare_with_the_kernel();
}

TEST(an_ordinary_interface_in_a_ports_subnet_counts)
{
	make_host(STRINGS("10.0.0.1", "10.0.0.2"), 24);
	rdma.port_count = 1;
	assert_int_equal(judge(judge_arp), GRADE_WARNING);
	assert_finding(&report, "arp", "warning", "rail1.7 may answer");
	follow_remedies();
	assert_int_equal(judge(judge_arp), GRADE_OK);
	run("ip address flush dev rail1.7; ip address add 10.9.0.2/24 dev rail1.7");
	judge(judge_arp);
	assert_no_finding(&report, "arp");
}

TEST(a_subnet_for_each_rail_needs_little)
{
	make_host(STRINGS("10.0.0.1", "10.1.0.1"), 24);
	assert_int_equal(judge(judge_arp), GRADE_NOTE);
	assert_finding(&report, "arp", "note", "another subnet", "without VLANs");
	set("all", RP_FILTER, 1);
	assert_int_equal(judge(judge_arp), GRADE_OK);
	judge(judge_routes);
	assert_no_finding(&report, "route");
}

TEST(routed_rails_need_a_route_from_each_port)
{
	const struct in_addr peer = {inet_addr("10.1.7.1")};

	make_host(STRINGS("10.0.0.1", "10.1.0.2"), 30);
	run("ip route add default via 10.0.0.2");
	assert_int_equal(judge(judge_routes), GRADE_NOTE);
	assert_finding(&report, "route", "note", "mlx5_1 port 1 reaches only 10.1.0.0/30",
		       "default via 10.1.0.1 dev rail1.7");
	assert_true(has_route(ip_of_port(&rdma, &rdma.ports[0]), peer));
	assert_false(has_route(ip_of_port(&rdma, &rdma.ports[1]), peer));

	forget_report(NULL);
	report_no_route(&report, &rdma, &rdma.ports[1], peer);
	assert_finding(&report, "route", "warning", "10.1.0.2 on rail1.7", "such as 10.1.7.1");
	follow_remedies();
	assert_true(has_route(ip_of_port(&rdma, &rdma.ports[1]), peer));
	assert_int_equal(judge(judge_routes), GRADE_OK);
	assert_finding(&report, "route", "ok", "a gateway of its own");
}

TEST(a_ports_own_subnet_needs_no_route)
{
	make_host(STRINGS("10.0.0.1", "10.1.0.1"), 24);
	run("ip route flush dev rail0");
	gather_ips("", &rdma);
	assert_true(has_route(&rdma.ips[0], (struct in_addr){inet_addr("10.0.0.2")}));
	assert_false(has_route(&rdma.ips[0], (struct in_addr){inet_addr("10.1.0.2")}));
}

/* If this fails, the tests find out whether the user may make namespaces as it is. */
static void become_root(void)
{
	struct phrase user = phrase_of("0 %u 1", geteuid());

	if (geteuid() != 0 && unshare(CLONE_NEWUSER) == 0)
		write_file("/proc/self/uid_map", user.text);
}

#define CASE(test) cmocka_unit_test_teardown(test, forget_report)

int main(void)
{
	const struct CMUnitTest tests[] = {
		CASE(on_one_subnet_it_warns_just_when_the_kernel_answers_wrongly),
		CASE(and_so_it_does_when_each_port_has_its_own_table),
		CASE(an_ordinary_interface_in_a_ports_subnet_counts),
		CASE(a_subnet_for_each_rail_needs_little),
		CASE(routed_rails_need_a_route_from_each_port),
		CASE(a_ports_own_subnet_needs_no_route),
	};

	become_root();
	return cmocka_run_group_tests(tests, NULL, NULL);
}
