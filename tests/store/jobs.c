/* Jobs whose servers run code of their own. */
#include "store.h"

static struct job *start(const struct job_plan *plan, process_function *scheduler_body,
			 struct process_plan server)
{
	struct job *job = job_create(plan);

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .body = scheduler_body,
			       .end_status = plan->end_status));
	server.role = KVL_ROLE_SERVER;
	server.end_status = plan->end_status;
	for (server.rank = 0; server.rank < plan->servers; server.rank++)
		job_spawn(job, &server);
	for (int rank = 0; rank < plan->workers; rank++)
		job_spawn(job, PROCESS(.rank = rank));
	return job;
}

struct job *start_with_servers(const struct job_plan *plan, const struct process_plan *server)
{
	return start(plan, NULL, *server);
}

struct job *run_with_drift(const struct job_plan *plan)
{
	struct job *job = start_with_servers(plan, PROCESS(.body = register_drift));

	job_finish(job);
	return job;
}

struct job *run_on_every_node(const struct job_plan *plan)
{
	struct job *job = start(plan, plan->body, *PROCESS(.body = plan->body));

	job_finish(job);
	return job;
}

uint32_t role_set(uint32_t role)
{
	if (role == KVL_ROLE_SCHEDULER)
		return KVL_SCHEDULER;
	return role == KVL_ROLE_SERVER ? KVL_SERVERS : KVL_WORKERS;
}

bool is_node(const struct process *self, enum kvl_role role, int rank)
{
	return self->plan.role == role && self->rank == rank;
}

float *alloc_floats(kvl_node *node, size_t count, float value)
{
	void *memory;

	CHECK_OK(kvl_alloc(node, count * sizeof(float), &memory));
	for (size_t i = 0; i < count; i++)
		((float *)memory)[i] = value;
	return memory;
}

void check_floats(const char *file, int line, const float *array, size_t count, float value)
{
	for (size_t i = 0; i < count; i++)
		if (array[i] != value)
			check_failed(file, line, "element %zu of %zu is %.9g, not %.9g", i, count,
				     array[i], value);
}
