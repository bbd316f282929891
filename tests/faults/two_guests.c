/* For soft-roce/run --guests 2: each guest runs one worker of the same joint job. */
#include "support.h"

static void sum_over_rdma(struct process *self)
{
	CHECK_EQ(kvl_num_servers(self->node), 2);
	CHECK_CONTAINS(kvl_transport(self->node, self->rank), "shm");
	CHECK_CONTAINS(kvl_transport(self->node, !self->rank), "rdma");
	sum_bytes(self, 8 * MIB);
}

TEST(between_hosts_auto_chooses_rdma)
{
	const char *guest = getenv("SOFT_ROCE_GUEST");

	CHECK(guest);

	struct job *job = job_create(
		JOB(.workers = 2, .body = sum_over_rdma,
		    .options = "transport=auto scheduler=192.0.2.1:9000 token=two-guests"));

	job_spawn(job, PROCESS(.rank = strcmp(guest, "0") != 0));
	job_finish(job);
}
