/* A node that wakes to find the job gone blames its own stop, not those that gave it up. */
#include "elastic.h"

enum { FLOOD_BYTES = 1 << 20, SENDERS = 4 };

static void answer(void *node, struct kvl_message *request)
{
	kvl_reply(node, request, NULL, 0);
}

/* The messages fill the sleeper's socket, so the scheduler's farewell can't get in behind them. */
static void flood_the_sleeper(struct process *self)
{
	static char flood[FLOOD_BYTES];

	CHECK_OK(kvl_on_message(self->node, answer, self->node));
	CHECK_OK(kvl_barrier(self->node)); /* so that the sleeper has begun to keep time */
	job_post(self->job, "open");
	job_await(self->job, "stopped", 1);
	if (self->rank)
		kvl_send(self->node,
			 KVL_ENVELOPE(.roles = KVL_WORKERS, .part_count = 1,
				      .parts = &(struct kvl_part){flood, sizeof(flood)}),
			 NULL);
	CHECK_EQ(kvl_barrier(self->node), -ETIMEDOUT);
}

static void wake_after_the_end(enum kvl_role role)
{
	struct job *job =
		job_start(JOB(.workers = 1 + SENDERS, .servers = 1, .end_status = -ETIMEDOUT,
			      .options = "peer_timeout=4", .body = flood_the_sleeper));
	struct process *sleeper = job_process(job, role, 0);

	job_await(job, "open", 1 + SENDERS);
	process_stop(sleeper);
	job_post(job, "stopped");
	for (int i = 0; i < job->process_count; i++)
		if (&job->processes[i] != sleeper)
			process_finish(&job->processes[i]);
	process_continue(sleeper);
	process_finish(sleeper);
	CHECK_EQ(times_logged(sleeper, "died"), 0);
}

TEST_ON(ON_TCP, a_worker_that_wakes_too_late_blames_itself)
{
	wake_after_the_end(KVL_ROLE_WORKER);
}

TEST_ON(ON_TCP, a_scheduler_that_wakes_too_late_blames_itself)
{
	wake_after_the_end(KVL_ROLE_SCHEDULER);
}
