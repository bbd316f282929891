/* A key's rounds, while workers declare and undeclare it. */
#include "support.h"

static void join_a_pending_round(struct process *self)
{
	const struct kvl_key_spec *spec = INT_KEY("twice", 4);
	int32_t *value = alloc_ints(self->node, 4, self->rank + 1);
	kvl_request request;

	if (self->rank == 1)
		CHECK_OK(kvl_barrier(self->node));

	kvl_key *key = declare(self->node, spec);

	CHECK_OK(kvl_pushpull(key, value, value, 4, &request));
	if (self->rank == 0) {
		CHECK(declare(self->node, spec) == key);
		CHECK_OK(kvl_undeclare(key));
		CHECK_OK(kvl_barrier(self->node)); /* the scheduler has seen that by now */
	}
	CHECK_OK(kvl_wait(self->node, request, -1));
	CHECK_INTS(value, 4, 3);
}

TEST(undoing_one_of_two_declarations_leaves_the_round_open)
{
	run_job(JOB(.workers = 2, .servers = 1, .body = join_a_pending_round, .hang_seconds = 30));
}
