/* The seeded sequence of sequence.c, in three kinds of job. */
#include "support.h"

static void follow_sequence(struct process *self)
{
	const struct sequence_plan plan = {.seed = *(const uint64_t *)self->argument,
					   .ops = test_is_on(ON_RDMA) ? 200 : 1000};

	CHECK_OK(run_sequence_of_ops(self, &plan));
}

TEST(random_ops_match_the_model)
{
	run_job(JOB(.workers = 3, .servers = 2, .body = follow_sequence,
		    .argument = &(uint64_t){1}));
}

TEST(random_ops_match_the_model_with_small_rings_and_the_smallest_pool)
{
	run_job(JOB(.workers = 3, .servers = 1, .options = "lanes=2 ring_bytes=16K pool_bytes=1M",
		    .body = follow_sequence, .argument = &(uint64_t){2}));
}

TEST(random_ops_match_the_model_in_a_joint_job)
{
	run_job(JOB(.workers = 2, .options = "lanes=2", .body = follow_sequence,
		    .argument = &(uint64_t){3}));
}
