/* What the two ends of a link agree on, on each kind of fabric and card. */
#include <fcntl.h>
#include <ifaddrs.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

#include "cluster.h"

enum { SITE_PARTITION = 0x0123, OTHER_PARTITION = 0x0456, SITE_LEVEL = 5 };

static const struct port_plan roce = {0}, ipoib = {.is_infiniband = true, .mtu = 4096},
			      bare_infiniband = {.is_infiniband = true, .address = NO_ADDRESS};

static struct port_plan *port_of(unsigned machine)
{
	return &verbs_model_profile()->machines[machine].ports[0];
}

static void run_at_first_attempt(const struct cluster *cluster)
{
	CHECK(!strstr(worker_log(run_cluster(cluster)), "again"));
}

static void check_fallback(const struct cluster *cluster, const char *reason)
{
	struct cluster falling = *cluster;

	falling.falls_back = true;
	CHECK_CONTAINS(strstr(worker_log(run_cluster(&falling)), "falls back from rdma"), reason);
}

#define DEFAULTS CLUSTER(.lanes = 1)

/* ---- InfiniBand ----------------------------------------------------------------------------- */

/* All are limited members of the default partition, so that it carries nothing. */
static struct profile *start_with_site_rules(struct port_plan port)
{
	port.pkeys[0] = DEFAULT_PARTITION;
	port.pkeys[1] = FULL_MEMBER | OTHER_PARTITION;
	port.pkeys[2] = FULL_MEMBER | SITE_PARTITION;
	port.ipoib_partition = SITE_PARTITION;

	struct profile *profile = start_with_ports(1, port);

	profile->network.path_level = SITE_LEVEL;
	profile->network.dropped_levels = 1 << 0;
	return profile;
}

TEST_ON(ON_RDMA, infiniband_takes_its_level_partition_and_mtu_from_the_path)
{
	start_with_site_rules(ipoib)->network.switch_mtu = 2048;
	run_at_first_attempt(DEFAULTS);
	CHECK_ENDS(service_level, SITE_LEVEL);
	CHECK_ENDS(partition, SITE_PARTITION);
	CHECK_ENDS(mtu, 2048);
	CHECK_ENDS(has_grh, false);
}

TEST_ON(ON_RDMA, the_workers_options_decide_the_level_and_the_partition_at_both_ends)
{
	for (int has_ipoib = 0; has_ipoib <= 1; has_ipoib++) {
		start_with_site_rules(has_ipoib ? ipoib : bare_infiniband);
		run_at_first_attempt(CLUSTER(.worker_options = "service_level=3 partition=0x456"));
		CHECK_ENDS(service_level, 3);
		CHECK_ENDS(partition, OTHER_PARTITION);
	}
}

TEST_ON(ON_RDMA, an_ipoib_interface_picks_its_port_and_its_partition_without_rdma_cm)
{
	struct machine_plan *worker = &start_with_site_rules(ipoib)->machines[WORKER_MACHINE];

	worker->ports[worker->port_count++] = worker->ports[0];
	run_at_first_attempt(
		CLUSTER(.lanes = 2,
			.worker_options = "interface=lo,modelnet1 rdma_cm=off service_level=1"));
	CHECK_ENDS(partition, SITE_PARTITION);
	CHECK_EQ(verbs_model_counters()->port_bytes[WORKER_MACHINE][0], 0);
}

TEST_ON(ON_RDMA, infiniband_needs_no_ipoib_at_either_end)
{
	for (unsigned machine = SERVER_MACHINE; machine <= WORKER_MACHINE; machine++) {
		start_with_ports(1, bare_infiniband);
		*port_of(machine) = ipoib;
		run_at_first_attempt(DEFAULTS);
		CHECK_EQ(verbs_model_counters()->path_queries, 0);
		CHECK_ENDS(partition, DEFAULT_PARTITION);
		CHECK_ENDS(mtu, 1024);
	}
}

TEST_ON(ON_RDMA, neither_link_layer_needs_rdma_cm)
{
	for (int is_infiniband = 0; is_infiniband <= 1; is_infiniband++) {
		struct profile *profile = start_with_ports(1, is_infiniband ? ipoib : roce);

		run_at_first_attempt(CLUSTER(.options = "rdma_cm=off"));
		profile->machines[SERVER_MACHINE].lacks_rdma_cm = true;
		profile->machines[WORKER_MACHINE].lacks_rdma_cm = true;
		run_at_first_attempt(DEFAULTS);
		CHECK_EQ(verbs_model_counters()->path_queries, 0);
	}
}

TEST_ON(ON_RDMA, a_silent_subnet_manager_is_asked_only_once)
{
	start_with_ports(1, ipoib)->network.manager_is_silent = true;
	CHECK_CONTAINS(worker_log(run_cluster(CLUSTER(.lanes = 4))), "without the subnet manager");
	CHECK_EQ(verbs_model_counters()->path_queries, 1);
}

static struct network_plan *start_with_two_subnets(struct port_plan port)
{
	struct network_plan *network = &start_with_ports(1, port)->network;

	port.subnet = port.prefix = port.manager = 1;
	*port_of(WORKER_MACHINE) = port;
	network->has_routers = true;
	return network;
}

TEST_ON(ON_RDMA, infiniband_crosses_subnets_by_a_router_or_a_floating_lid)
{
	start_with_two_subnets(ipoib);
	run_at_first_attempt(DEFAULTS);
	CHECK_ENDS(has_grh, true);
	start_with_two_subnets(bare_infiniband)->has_floating_lids = true;
	run_at_first_attempt(DEFAULTS);
	CHECK_ENDS(has_grh, true);
	start_with_two_subnets(bare_infiniband);
	check_fallback(DEFAULTS, "another InfiniBand subnet");
}

TEST_ON(ON_RDMA, both_ends_send_a_grh_if_either_port_requires_one)
{
	for (unsigned machine = SERVER_MACHINE; machine <= WORKER_MACHINE; machine++) {
		start_with_ports(1, bare_infiniband);
		port_of(machine)->needs_grh = true;
		run_at_first_attempt(DEFAULTS);
		CHECK_ENDS(has_grh, true);
	}
}

TEST_ON(ON_RDMA, a_port_that_is_both_kinds_of_member_reaches_a_limited_one)
{
	start_with_ports(1, bare_infiniband);
	port_of(SERVER_MACHINE)->pkeys[0] = port_of(WORKER_MACHINE)->pkeys[0] = SITE_PARTITION;
	port_of(SERVER_MACHINE)->pkeys[1] = FULL_MEMBER | SITE_PARTITION;
	run_at_first_attempt(DEFAULTS);
	CHECK_ENDS(partition, SITE_PARTITION);
}

TEST_ON(ON_RDMA, a_partition_that_either_end_lacks_is_named)
{
	for (unsigned machine = SERVER_MACHINE; machine <= WORKER_MACHINE; machine++) {
		start_with_site_rules(bare_infiniband);
		port_of(machine)->pkeys[2] = 0;
		check_fallback(CLUSTER(.options = "partition=0x8123"), "isn't in partition 0x8123");
	}
}

TEST_ON(ON_RDMA, two_limited_members_are_told_of_their_partition)
{
	start_with_site_rules(bare_infiniband);
	check_fallback(CLUSTER(.options = "service_level=1"), "full member of the partition");
}

TEST_ON(ON_RDMA, service_level_gets_past_a_level_that_the_fabric_drops)
{
	start_with_ports(1, bare_infiniband)->network.dropped_levels = 1 << 0;
	check_fallback(DEFAULTS, "service_level");
	run_at_first_attempt(CLUSTER(.options = "service_level=1"));
}

/* ---- RoCE ----------------------------------------------------------------------------------- */

TEST_ON(ON_RDMA, roce_takes_a_v2_gid_of_the_ports_address_which_routers_pass)
{
	for (enum address_kind address = IPV4; address <= IPV6; address++) {
		start_with_two_subnets((struct port_plan){.address = address});
		run_at_first_attempt(DEFAULTS);
		CHECK_ENDS(roce_version, 2);
		CHECK_ENDS(is_link_local, false);
	}
}

TEST_ON(ON_RDMA, the_gids_of_other_containers_are_passed_over)
{
	for (int order = 0; order < 4; order++) { /* of the tables, which each start draws anew */
		start_with_ports(1, (struct port_plan){.has_foreign_gids = true});
		run_at_first_attempt(DEFAULTS);
	}
}

TEST_ON(ON_RDMA, roce_v1_is_used_if_either_end_has_or_wants_no_other)
{
	for (unsigned machine = SERVER_MACHINE; machine <= WORKER_MACHINE; machine++) {
		start_with_ports(1, roce);
		port_of(machine)->only_roce_version = 1;
		run_at_first_attempt(DEFAULTS);
		CHECK_ENDS(roce_version, 1);
	}
	start_with_ports(1, roce);
	run_at_first_attempt(CLUSTER(.worker_options = "roce_version=1"));
	CHECK_ENDS(roce_version, 1);
}

TEST_ON(ON_RDMA, ends_with_no_version_of_roce_in_common_say_so)
{
	start_with_ports(1, (struct port_plan){.only_roce_version = 2});
	port_of(WORKER_MACHINE)->only_roce_version = 1;
	check_fallback(DEFAULTS, "roce_version");
}

TEST_ON(ON_RDMA, both_ends_take_the_smaller_mtu)
{
	for (unsigned machine = SERVER_MACHINE; machine <= WORKER_MACHINE; machine++) {
		start_with_ports(1, (struct port_plan){.mtu = 2048});
		port_of(machine)->mtu = 4096;
		run_at_first_attempt(DEFAULTS);
		CHECK_ENDS(mtu, 2048);
	}
}

TEST_ON(ON_RDMA, the_probe_finds_a_switch_that_drops_full_packets)
{
	start_with_ports(1, (struct port_plan){.mtu = 4096})->network.switch_mtu = 2048;
	check_fallback(DEFAULTS, "MTU");
}

TEST_ON(ON_RDMA, the_workers_traffic_class_holds_at_both_ends)
{
	start_with_ports(1, roce)->traffic_class = 106;
	run_at_first_attempt(CLUSTER(.worker_options = "traffic_class=106"));
	run_at_first_attempt(CLUSTER(.worker_options = "traffic_class=106 rdma_cm=off"));
	CHECK_ENDS(traffic_class, 106);
}

TEST_ON(ON_RDMA, unlike_link_layers_fall_back_and_name_both)
{
	start_with_ports(1, roce);
	*port_of(SERVER_MACHINE) = ipoib;
	check_fallback(DEFAULTS, "is InfiniBand, and ours, model0:1, is RoCE");
	CHECK_EQ(verbs_model_counters()->timeouts, 0);
}

/* ---- Cards ---------------------------------------------------------------------------------- */

TEST_ON(ON_RDMA, both_ends_get_the_ece_options_that_their_cards_share)
{
	static const struct {
		uint32_t worker_vendor, at_server, at_worker, agreed;
	} cases[] = {{MELLANOX, 0x1e, 0x0f, 0x0e},
		     {MELLANOX, 0, 0x0f, 0},
		     {MELLANOX, 0x1e, 0, 0},
		     {INTEL, 0x1e, 0x0f, 0}};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct machine_plan *machines = start_with_ports(1, roce)->machines;

		machines[SERVER_MACHINE].ece_options = cases[i].at_server;
		machines[WORKER_MACHINE].ece_options = cases[i].at_worker;
		machines[WORKER_MACHINE].vendor = cases[i].worker_vendor;
		run_at_first_attempt(DEFAULTS);
		CHECK_ENDS(ece_options, cases[i].agreed);
	}
}

static void run_on_cards(uint32_t vendor, int inline_limit)
{
	struct machine_plan *machines = start_with_ports(1, roce)->machines;

	machines[SERVER_MACHINE].vendor = vendor;
	machines[SERVER_MACHINE].inline_limit = inline_limit;
	machines[WORKER_MACHINE] = machines[SERVER_MACHINE];
	run_at_first_attempt(DEFAULTS);
}

TEST_ON(ON_RDMA, nothing_goes_inline_on_broadcoms_cards)
{
	run_on_cards(BROADCOM, 96);
	CHECK_EQ(verbs_model_counters()->inline_sends, 0);
}

/* Frames are multiples of 8 bytes, so 101 holds no more than 96 does. */
TEST_ON(ON_RDMA, an_inline_limit_that_is_no_power_of_two_is_used_in_full)
{
	for (int limit = 96; limit <= 101; limit += 5) {
		run_on_cards(INTEL, limit);
		CHECK_ENDS(inline_limit, 96);
		CHECK(verbs_model_counters()->inline_sends);
	}
}

TEST_ON(ON_RDMA, ordering_is_relaxed_unless_it_is_switched_off)
{
	start_with_ports(1, roce);
	run_at_first_attempt(CLUSTER(.options = "relaxed_ordering=off"));
	CHECK_EQ(verbs_model_counters()->relaxed_regions, 0);
	CHECK_EQ(verbs_model_counters()->writes_out_of_order, 0);
	run_at_first_attempt(DEFAULTS);
	CHECK(verbs_model_counters()->relaxed_regions);
}

/* As another library gets it, which the whole process then shares. */
static struct ibv_context *context_of_librdmacm(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct ifaddrs *interfaces;
	struct rdma_cm_id *id;

	CHECK(channel);
	CHECK_OK(getifaddrs(&interfaces));
	CHECK_OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	CHECK_OK(rdma_bind_addr(id, interfaces->ifa_next->ifa_addr));

	struct ibv_context *context = id->verbs;

	CHECK_OK(rdma_destroy_id(id));
	rdma_destroy_event_channel(channel);
	freeifaddrs(interfaces);
	return context;
}

static void share_the_card(struct process *self)
{
	struct pollfd theirs = {context_of_librdmacm()->async_fd, POLLIN, 0};
	kvl_key *key = declare(self->node, INT_KEY("small", KiB));
	int32_t *value = alloc_ints(self->node, KiB, 0);

	verbs_model_flap_ports();
	while (!job_count(self->job, "logged"))
		CHECK_OK(kvl_pushpull(key, value, value, KiB, NULL));
	CHECK_EQ(poll(&theirs, 1, 0), 1);
	CHECK(!(fcntl(theirs.fd, F_GETFL) & O_NONBLOCK));
}

TEST_ON(ON_RDMA, another_librarys_events_stay_with_it)
{
	start_with_ports(1, roce);

	struct job *job = start_cluster(CLUSTER(.body = share_the_card));

	job_await_log(job, "PORT_ERR");
	job_post(job, "logged");
	job_finish(job);
}
