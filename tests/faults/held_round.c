/* An observer's fence holds a round only for a moment, so this test raises one inside the lane. */
#include "node.h"
#include "server/lane.h"
#include "support.h"

/* The first key that is declared has the number 0. */
static struct stripe *stripe_of(const struct lane *lane)
{
	return find_stripe(&lane->pipeline.ordering, 0);
}

static void raise_fence(struct lane *lane, void *argument)
{
	(void)argument;
	stripe_of(lane)->sequencer.fence = FENCE_RAISED;
}

static void look_for_held_op(struct lane *lane, void *found)
{
	*(bool *)found = !list_empty(&stripe_of(lane)->held);
}

static bool holds_an_op(void *lane)
{
	bool found = false;

	kvi_lane_call(lane, look_for_held_op, &found);
	return found;
}

static void hold_the_round(struct process *self)
{
	struct lane *lane = self->node->server->lanes[0];

	job_await(self->job, "declared", 2);
	kvi_lane_call(lane, raise_fence, NULL);
	job_post(self->job, "fenced");
	job_await_condition(self->job, holds_an_op, lane, "the round");
	job_post(self->job, "held");
}

static void broadcast_from_the_first(struct process *self)
{
	kvl_key *key = declare_words(self, "key", KIB, KVL_MODE_SYNC);
	uint32_t *words = alloc_words(self, KIB, 1);

	job_post(self->job, "declared");
	job_await(self->job, "fenced", 1);
	CHECK_FAILS(kvl_broadcast(key, words, KIB, 0, NULL), -ENOTCONN, "root, worker 0, was lost");
}

TEST_ON(ON_SHM | ON_TCP, a_broadcast_fails_if_its_root_is_lost_behind_a_fence)
{
	struct job *job =
		job_create(JOB(.workers = 2, .servers = 1, .options = "lanes=1 max_workers=2",
			       .body = broadcast_from_the_first));

	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .body = hold_the_round));

	struct process *root = job_spawn(job, PROCESS(.rank = 0));

	job_spawn(job, PROCESS(.rank = 1));
	job_await(job, "held", 1);
	process_kill(root); /* which begins an epoch, with no fence */
	job_finish(job);
}
