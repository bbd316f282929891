/* Which ports carry a job, and how links get round those that fail. */
#include "cluster.h"

enum { CARDS = 8 };
/* Failures are quick on the model. This makes them count as time-outs. */
enum { SLOW_FAILURE_MS = 1100 };

static const struct port_plan roce = {.gigabits = 400}, infiniband = {.is_infiniband = true,
								      .address = NO_ADDRESS,
								      .gigabits = 400};

static uint64_t bytes_through(unsigned machine, unsigned port)
{
	return verbs_model_counters()->port_bytes[machine][port];
}

static void check_even_shares(unsigned machine, unsigned ports)
{
	uint64_t total = 0;

	for (unsigned port = 0; port < ports; port++)
		total += bytes_through(machine, port);
	CHECK(total);
	for (unsigned port = 0; port < ports; port++)
		CHECK_BETWEEN((double)bytes_through(machine, port) * ports / (double)total, 0.8,
			      1.2);
}

TEST_ON(ON_RDMA, eight_workers_of_a_host_spread_over_its_eight_cards)
{
	for (int is_infiniband = 0; is_infiniband <= 1; is_infiniband++) {
		start_with_ports(CARDS, is_infiniband ? infiniband : roce)
			->machines[SERVER_MACHINE]
			.port_count = 1;
		run_cluster(CLUSTER(.workers = CARDS));
		check_even_shares(WORKER_MACHINE, CARDS);
	}
}

TEST_ON(ON_RDMA, all_ports_of_both_hosts_carry_a_share_on_one_subnet_and_on_rails)
{
	for (int variant = 0; variant < 4; variant++) {
		struct profile *profile = start_with_ports(4, variant % 2 ? infiniband : roce);

		profile->machines[WORKER_MACHINE].ports[1].shares_card = true;
		profile->machines[SERVER_MACHINE].ports[3].shares_card = true;
		if (variant / 2)
			make_rails(profile);
		run_cluster(CLUSTER(.lanes = 4));
		check_even_shares(SERVER_MACHINE, 4);
		check_even_shares(WORKER_MACHINE, 4);
		CHECK_EQ(verbs_model_counters()->timeouts, 0);
	}
}

static struct profile *start_with_a_first_port(struct port_plan first, struct port_plan others)
{
	struct profile *profile = start_with_ports(3, others);

	profile->machines[SERVER_MACHINE].ports[0] = profile->machines[WORKER_MACHINE].ports[0] =
		first;
	return profile;
}

TEST_ON(ON_RDMA, a_port_that_is_slow_down_or_of_the_other_link_layer_carries_nothing)
{
	const struct port_plan unfit[] = {
		{.gigabits = 25}, {.gigabits = 400, .health = DOWN}, infiniband};

	for (size_t i = 0; i < ARRAY_SIZE(unfit); i++) {
		start_with_a_first_port(unfit[i], roce);
		run_cluster(CLUSTER(.workers = 2, .lanes = 3));
		for (unsigned machine = SERVER_MACHINE; machine <= WORKER_MACHINE; machine++) {
			CHECK_EQ(bytes_through(machine, 0), 0);
			CHECK(bytes_through(machine, 1) && bytes_through(machine, 2));
		}
		CHECK_EQ(verbs_model_counters()->timeouts, 0);
	}
}

TEST_ON(ON_RDMA, a_spare_port_serves_a_worker_that_has_no_other_way)
{
	start_with_a_first_port((struct port_plan){.gigabits = 25}, infiniband)
		->machines[WORKER_MACHINE]
		.port_count = 1;
	CHECK_CONTAINS(worker_log(run_cluster(CLUSTER(.lanes = 2))), "only by a spare port");
}

TEST_ON(ON_RDMA, a_first_attempt_that_fails_is_made_again_and_stays_on_rdma)
{
	static const struct {
		enum fault fault;
		unsigned turn;
	} failures[] = {
		{FAULT_ADDR_ERROR, 1},
		{FAULT_ROUTE_ERROR, 1},
		{FAULT_CUT_CABLE, 1},
		/* The lane's move to RTR, and the worker's. */
		{FAULT_MODIFY_QP, 3},
		{FAULT_MODIFY_QP, 5},
	};

	for (size_t i = 0; i < ARRAY_SIZE(failures); i++) {
		struct profile *profile = start_with_ports(1, roce);

		profile->fault = failures[i].fault;
		profile->fault_turn = failures[i].turn;
		CHECK_CONTAINS(worker_log(run_cluster(CLUSTER(.lanes = 1))),
			       "again, having failed");
		CHECK_EQ(verbs_model_counters()->faults, 1);
	}
}

static void get_round_a_bad_port(struct profile *profile, unsigned machine, enum port_health health)
{
	profile->machines[machine].ports[0].health = health;
	run_cluster(CLUSTER(.lanes = 2));
	CHECK(verbs_model_counters()->timeouts);
	CHECK_EQ(bytes_through(machine, 0), 0);
}

static void get_round_each_bad_port(bool has_rails)
{
	for (unsigned machine = SERVER_MACHINE; machine <= WORKER_MACHINE; machine++) {
		for (int is_infiniband = 0; is_infiniband <= 1; is_infiniband++) {
			struct profile *profile =
				start_with_ports(CARDS, is_infiniband ? infiniband : roce);

			if (has_rails)
				make_rails(profile);
			get_round_a_bad_port(profile, machine, DEAD);
		}
	}
}

TEST_ON(ON_RDMA, links_get_round_a_dead_port_at_either_end_of_one_subnet)
{
	get_round_each_bad_port(false);
}

TEST_ON(ON_RDMA, links_get_round_a_dead_port_at_either_end_of_a_rail)
{
	get_round_each_bad_port(true);
}

TEST_ON(ON_RDMA, links_get_round_a_lanes_port_that_answers_arp_and_then_times_out)
{
	struct profile *profile = start_with_ports(CARDS, roce);

	profile->retry_ms = SLOW_FAILURE_MS;
	get_round_a_bad_port(profile, SERVER_MACHINE, DROPS_RDMA);
	CHECK_BETWEEN(verbs_model_counters()->timeouts, 1, 3);
}

/* Time-outs may take a quarter of start_timeout, however many lanes and ports there are. */
TEST_ON(ON_RDMA, a_fabric_that_drops_everything_costs_only_a_few_time_outs)
{
	start_with_ports(CARDS, (struct port_plan){.health = DROPS_RDMA})->retry_ms =
		SLOW_FAILURE_MS;

	struct job *job = run_cluster(
		CLUSTER(.lanes = CARDS, .worker_options = "start_timeout=20", .falls_back = true));

	CHECK_CONTAINS(worker_log(job), "stops trying rdma");
	CHECK_BETWEEN(verbs_model_counters()->timeouts, 1, 5);
}
