/* Faults that need a certain job or moment, which few seeds would give them. */
#include <limits.h>

#include "scenario.h"
#include "wire/frame.h"

static enum outcome run_with(enum fault fault, unsigned turn, struct scenario scenario)
{
	struct profile *profile = verbs_model_profile();

	profile->fault = fault;
	profile->fault_turn = turn;
	scenario.mishap = FAULT;
	scenario.queue_depth = MAX_QUEUE_DEPTH;

	enum outcome outcome = run_scenario(&scenario);

	CHECK_EQ(verbs_model_counters()->faults, 1);
	return outcome;
}

#define JOB_OF(...) ((struct scenario){.workers = 2, .servers = 1, __VA_ARGS__})

TEST_ON(ON_RDMA, a_lane_learns_of_its_broken_completion_queue_from_the_event)
{
	verbs_model_start_plain()->fault_hits_acceptor = true;
	verbs_model_profile()->retry_ms = UINT_MAX; /* or a worker's next request might find out */
	CHECK_EQ(run_with(FAULT_CQ_ERR, 600, JOB_OF(.options = "lanes=2")), NAMED_ERROR);
}

TEST_ON(ON_RDMA, no_new_link_uses_a_completion_queue_that_could_not_be_armed)
{
	verbs_model_start_plain();
	CHECK_EQ(run_with(FAULT_REQ_NOTIFY_CQ, 1,
			  JOB_OF(.options = "lanes=2", .may_fall_back = true)),
		 FALLBACK);
}

TEST_ON(ON_RDMA, no_new_link_uses_a_completion_channel_that_has_failed)
{
	verbs_model_start_plain();
	CHECK(run_with(FAULT_GET_CQ_EVENT, 1,
		       JOB_OF(.options = "lanes=2", .may_fall_back = true)) != RIGHT);
}

/* The first request is the probe, and the second its echo. */
static enum outcome lose_the_echo(enum fault fault)
{
	const struct scenario scenario = {
		.workers = 1, .servers = 1, .options = "lanes=1", .may_fall_back = true};

	verbs_model_start_plain()->fault_hits_acceptor = true;
	verbs_model_profile()->retry_ms = UINT_MAX;
	return run_with(fault, 2, scenario);
}

TEST_ON(ON_RDMA, a_lane_that_cannot_echo_the_probe_says_so_before_the_workers_deadline)
{
	CHECK_EQ(lose_the_echo(FAULT_POST_SEND), RIGHT); /* at the second attempt */
}

TEST_ON(ON_RDMA, a_lane_whose_device_is_removed_says_so_before_the_workers_deadline)
{
	CHECK_EQ(lose_the_echo(FAULT_DEVICE_REMOVAL), FALLBACK);
}
