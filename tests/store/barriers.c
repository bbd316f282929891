/* Barriers over sets of roles. */
#include "store.h"

enum { TURNS = 3 };

static void meet_in_turns(struct process *self, uint32_t roles, int nodes)
{
	for (int turn = 1; turn <= TURNS; turn++) {
		job_post(self->job, formatted("arrivals %#x", roles));
		CHECK_OK(kvl_barrier_among(self->node, roles));
		CHECK_BETWEEN(job_count(self->job, formatted("arrivals %#x", roles)), nodes * turn,
			      nodes * turn + nodes - 1);
	}
}

static void meet_in_every_set(struct process *self)
{
	uint32_t mine = role_set(self->plan.role);

	CHECK_EQ(kvl_barrier_among(self->node, 0), -EINVAL);
	CHECK_EQ(kvl_barrier_among(self->node, mine | 1), -EINVAL);
	CHECK(kvl_barrier_among(self->node, EVERY_ROLE & ~mine) < 0);
	for (uint32_t roles = KVL_WORKERS; roles <= EVERY_ROLE; roles += KVL_WORKERS)
		if (roles & mine)
			meet_in_turns(self, roles,
				      (roles & KVL_WORKERS ? 3 : 0) +
					      (roles & KVL_SERVERS ? 2 : 0) +
					      (roles & KVL_SCHEDULER ? 1 : 0));
}

TEST_ON(ON_HOST, a_barrier_waits_for_just_the_roles_that_it_names)
{
	run_on_every_node(JOB(.workers = 3, .servers = 2, .body = meet_in_every_set));
}

static void meet_jointly(struct process *self)
{
	meet_in_turns(self, EVERY_ROLE, 3);
	if (self->rank == 0)
		meet_in_turns(self, KVL_SERVERS | KVL_SCHEDULER, 1);
	meet_in_turns(self, KVL_WORKERS | KVL_SERVERS, 3);
}

TEST_ON(ON_HOST, a_node_of_several_roles_enters_a_barrier_once)
{
	run_job(JOB(.workers = 3, .body = meet_jointly));
}

static void meet_unless_worker_1(struct process *self)
{
	if (!is_node(self, KVL_ROLE_WORKER, 1))
		meet_in_turns(self, EVERY_ROLE, 3);
}

TEST_ON(ON_HOST, a_barrier_of_all_roles_goes_on_without_a_worker_that_has_closed)
{
	run_on_every_node(JOB(.workers = 2, .servers = 1, .body = meet_unless_worker_1));
}
