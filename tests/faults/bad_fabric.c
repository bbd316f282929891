/* For soft-roce/run --guests 2 --devices 2: TCP goes by eth0, and eth1 is faulty. */
#include "guests.h"

/* Of 4096 bytes or more, by the length in the IP header. */
#define LONG_PACKETS "match u16 0x1000 0x1000 at 2"

static const char *const with_and_without_rdma_cm[] = {"rdma_cm=on", "rdma_cm=off"};

/*
 * Only the worker names the class. It comes first, so that no late packet of another test counts.
 */
TEST(every_packet_has_the_workers_traffic_class)
{
	pass_roce("eth1", "match ip tos 104 0xfc");
	drop_roce("eth1", "");
	for (int i = 0; i < 2; i++)
		run_in_guests(
			JOB(.workers = 1, .servers = 1, .body = sum_once,
			    .options = formatted("device=rxe1 %s %s", with_and_without_rdma_cm[i],
						 own_guest() ? "traffic_class=104" : "")));
	shell("tc -s filter show dev eth1 ingress | grep -o 'Sent [0-9]*' | xargs | "
	      "grep -Ex 'Sent [1-9][0-9]* Sent 0'");
	heal_interface("eth1");
}

TEST(ports_with_unequal_mtus_use_the_smaller)
{
	shell(formatted("ip link set eth1 mtu %d", own_guest() ? 1500 : 9000));
	drop_roce("eth1", LONG_PACKETS);
	for (int i = 0; i < 2; i++)
		run_in_guests(JOB(.workers = 2, .body = sum_over_rdma,
				  .options = formatted("transport=auto device=rxe1 %s",
						       with_and_without_rdma_cm[i])));
	heal_interface("eth1");
	shell("ip link set eth1 mtu 9000");
}

static void sum_by_the_first_ports(struct process *self)
{
	struct kvl_link_end own = {.size = sizeof(own)}, lane = own;

	for (size_t link = 0; link < 2; link++) {
		CHECK_OK(kvl_link_ends(self->node, link, &own, &lane));
		CHECK_CONTAINS(own.device, "rxe0");
		CHECK_CONTAINS(lane.device, "rxe0");
	}
	sum_bytes(self, MIB);
}

TEST(a_port_that_drops_everything_is_gone_round)
{
	if (own_guest() == 0)
		drop_roce("eth1", "");

	struct job *job =
		run_in_guests(JOB(.workers = 1, .servers = 1, .body = sum_by_the_first_ports,
				  .options = "transport=auto ack_timeout=17 lanes=2"));

	if (own_guest() == 0)
		heal_interface("eth1");
	else
		CHECK_LOGGED(&job->processes[0], "again, having failed, from rxe1:1 to rxe1:1");
}

static void sum_over_tcp(struct process *self)
{
	CHECK_CONTAINS(kvl_transport(self->node, 0), "tcp");
	sum_bytes(self, MIB);
}

/* Returns the worker, in the second guest, and NULL in the first. */
static const struct process *fall_back(int lanes)
{
	struct job *job = run_in_guests(
		JOB(.workers = 1, .servers = 1, .body = sum_over_tcp,
		    .options = formatted(
			    "transport=auto device=rxe1 ack_timeout=16 log=info lanes=%d", lanes)));

	return own_guest() ? &job->processes[0] : NULL;
}

/* Only on the way back, so the lane's echo of the probe must be long too. */
TEST(the_probe_finds_a_switch_with_a_smaller_mtu)
{
	if (own_guest())
		drop_roce("eth1", LONG_PACKETS);

	const struct process *worker = fall_back(1);

	if (!worker)
		return;
	heal_interface("eth1");
	CHECK_LOGGED(worker, "falls back from rdma to tcp");
}

TEST(with_transport_rdma_dropped_data_fails_the_start_for_all)
{
	struct job *job = create_job_of_guests(
		JOB(.workers = 1, .servers = 1, .options = "device=rxe1 ack_timeout=16 lanes=1"));

	drop_roce("eth1", LONG_PACKETS);
	if (own_guest()) {
		job_spawn(job, PROCESS(.open_status = ANY_ERROR));
	} else {
		job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .open_status = ANY_ERROR));
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .open_status = ANY_ERROR));
	}
	job_finish(job);
	heal_interface("eth1");
	for (int i = 0; i < job->process_count; i++) {
		CHECK_LOGGED(&job->processes[i], "server 0 (host guest0");
		CHECK_LOGGED(&job->processes[i], "can't be reached over rdma");
	}
}

/* Not even ARP gets through. The three later lanes are on the same port, and cost no more time. */
TEST(a_pair_of_ports_is_given_up_after_two_timeouts)
{
	if (own_guest())
		shell("tc qdisc add dev eth1 root netem loss 100% && ip neighbour flush dev eth1");

	const struct process *worker = fall_back(4);

	if (!worker)
		return;
	shell("tc qdisc delete dev eth1 root");
	CHECK_EQ(times_logged(worker, "again, having failed"), 1);
}
