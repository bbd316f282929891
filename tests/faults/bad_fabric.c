/* For soft-roce/run --guests 2 --devices 2: TCP goes by eth0, and RDMA by an eth1 that is faulty.
 */
#include "support.h"

static bool in_first_guest(void)
{
	const char *guest = getenv("SOFT_ROCE_GUEST");

	CHECK(guest);
	return strcmp(guest, "0") == 0;
}

static void sum_over_tcp(struct process *self)
{
	CHECK_CONTAINS(kvl_transport(self->node, 0), "tcp");
	sum_bytes(self, MIB);
}

/* Returns the worker, in the first guest, and NULL in the second, which has the server. */
static struct process *fall_back(int port, int lanes)
{
	struct job *job = job_create(
		JOB(.workers = 1, .servers = 1, .body = sum_over_tcp,
		    .options = formatted("transport=auto device=rxe1 ack_timeout=16 lanes=%d "
					 "scheduler=192.0.2.2:%d token=bad-fabric",
					 lanes, port)));
	struct process *worker = in_first_guest() ? job_spawn(job, PROCESS(.rank = 0)) : NULL;

	if (!worker)
		job_spawn_services(job);
	job_finish(job);
	return worker;
}

/* The set-up's packets are small enough to pass, and data is not. */
static void mismatch_mtus(void)
{
	if (!in_first_guest())
		shell("ip link set eth1 mtu 1500");
}

TEST(the_probe_finds_an_mtu_mismatch)
{
	mismatch_mtus();

	struct process *worker = fall_back(9001, 1);

	if (worker)
		CHECK_LOGGED(worker, "falls back from rdma to tcp");
}

TEST(with_transport_rdma_dropped_data_fails_the_start_for_all)
{
	struct job *job = job_create(JOB(.workers = 1, .servers = 1,
					 .options = "device=rxe1 ack_timeout=16 lanes=1 "
						    "scheduler=192.0.2.2:9003 token=bad-fabric"));

	mismatch_mtus();
	if (in_first_guest()) {
		job_spawn(job, PROCESS(.open_status = ANY_ERROR));
	} else {
		job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .open_status = ANY_ERROR));
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .open_status = ANY_ERROR));
	}
	job_finish(job);
	for (int i = 0; i < job->process_count; i++) {
		CHECK_LOGGED(&job->processes[i], "server 0 (host guest1");
		CHECK_LOGGED(&job->processes[i], "can't be reached over rdma");
	}
}

TEST(rdma_is_given_up_after_two_timeouts)
{
	if (in_first_guest())
		shell("tc qdisc add dev eth1 root netem loss 100% && ip neighbour flush dev eth1");

	struct process *worker = fall_back(9002, 4);

	if (worker)
		CHECK_EQ(times_logged(worker, "stops trying rdma after 2 time-outs"), 1);
}
