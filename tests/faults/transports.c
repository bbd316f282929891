/* A transport that can't be had. No card is behind loopback or a veth, even where there is one. */
#include "support.h"

TEST_ON(ON_TCP | ON_RDMA, rdma_without_a_device_names_the_interface_and_the_devices)
{
	struct job *job = job_create(JOB(.workers = 1, .servers = 1, .options = "transport=rdma"));
	struct process *worker =
		job_spawn(job, PROCESS(.options = "interface=lo", .open_status = -ENODEV));
	struct process *server =
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .options = "device=nonesuch",
				       .open_status = -ENODEV));

	job_finish(job);
	CHECK_LOGGED(worker, "behind the interface lo");
	CHECK_LOGGED(worker, "this host's devices: ");
	CHECK_LOGGED(server, "no active RDMA device named nonesuch");
}

static void sum_over_shm_and_tcp(struct process *self)
{
	CHECK_EQ(kvl_num_servers(self->node), 2);
	for (int server = 0; server < 2; server++)
		CHECK_CONTAINS(kvl_transport(self->node, server),
			       server == kvl_rank(self->node) ? "shm" : "tcp");
	sum_once(self);
}

TEST_ON(ON_TCP, auto_falls_back_to_tcp_and_says_why_once)
{
	NEED_TWO_HOSTS();

	struct job *job = job_create(
		JOB(.workers = 2, .body = sum_over_shm_and_tcp,
		    .options = "-rank transport=auto lanes=2 scheduler=" FIRST_HOST ":9000"));

	job_spawn(job, PROCESS(.rank = 0, .before_open = on_first_host));
	job_spawn(job, PROCESS(.rank = 1, .before_open = on_second_host));
	job_finish(job);
	for (int rank = 0; rank < 2; rank++) {
		CHECK_EQ(times_logged(&job->processes[rank], "falls back"), 1);
		CHECK_LOGGED(&job->processes[rank], "from rdma to tcp");
		CHECK_LOGGED(&job->processes[rank], "no active RDMA device is usable");
	}
}

TEST_ON(ON_SHM, shm_between_hosts_fails_the_start_for_all)
{
	NEED_TWO_HOSTS();

	struct job *job = job_create(
		JOB(.workers = 1, .servers = 1, .options = "scheduler=" FIRST_HOST ":9000"));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .before_open = on_first_host,
			       .open_status = -ECONNRESET));
	job_spawn(job, PROCESS(.before_open = on_second_host, .open_status = -ENODEV));

	struct process *server =
		job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .before_open = on_first_host,
				       .open_status = -ECONNRESET));

	job_finish(job);
	for (int i = 0; i < job->process_count; i++) {
		CHECK_LOGGED(&job->processes[i],
			     formatted("%s can't be reached over shm", name_of(server)));
		CHECK_LOGGED(&job->processes[i], "transport=auto");
	}
}
