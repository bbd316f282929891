#include "guests.h"

int own_guest(void)
{
	const char *guest = getenv("SOFT_ROCE_GUEST");

	CHECK(guest);
	return strcmp(guest, "0") != 0;
}

struct job *create_job_of_guests(const struct job_plan *plan)
{
	static int port = 9000;
	static char options[256];
	struct job_plan own = *plan;

	snprintf(options, sizeof(options), "scheduler=192.0.2.1:%d token=two-guests %s", port++,
		 plan->options ? plan->options : "");
	own.options = options;
	return job_create(&own);
}

struct job *run_in_guests(const struct job_plan *plan)
{
	struct job *job = create_job_of_guests(plan);
	int half = plan->workers / 2;

	if (own_guest() == 0 && plan->servers)
		job_spawn_services(job);
	for (int rank = 0; rank < plan->workers; rank++)
		if ((rank >= half) == own_guest())
			job_spawn(job, PROCESS(.rank = rank));
	job_finish(job);
	return job;
}

void sum_over_rdma(struct process *self)
{
	CHECK_EQ(kvl_num_servers(self->node), 2);
	CHECK_CONTAINS(kvl_transport(self->node, self->rank), "shm");
	CHECK_CONTAINS(kvl_transport(self->node, !self->rank), "rdma");
	sum_bytes(self, 2 * MIB);
}

static void add_rule(const char *interface, const char *selectors, const char *action)
{
	static int priority;

	shell(formatted("tc qdisc replace dev %s clsact && tc filter add dev %s ingress prio %d "
			"protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff %s "
			"action %s",
			interface, interface, ++priority, selectors, action));
}

void drop_roce(const char *interface, const char *selectors)
{
	add_rule(interface, selectors, "drop");
}

void pass_roce(const char *interface, const char *selectors)
{
	add_rule(interface, selectors, "pass");
}

void heal_interface(const char *interface)
{
	shell(formatted("tc qdisc delete dev %s clsact", interface));
}
