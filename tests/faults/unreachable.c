/* Addresses that lead nowhere, while the nodes themselves are well. */
#include "support.h"

/* In the caller's network namespace. The scheduler's connections are spared. */
static void drop_the_lanes_packets(void)
{
	shell("ip route add blackhole default table 7 && "
	      "ip rule add ipproto tcp sport 9100 table 7 && "
	      "ip rule add ipproto tcp dport 9100 table 7");
}

static void pull_in_vain(struct process *self)
{
	kvl_key *key = declare_words(self, "lost", KIB, KVL_MODE_ASYNC);

	drop_the_lanes_packets();
	CHECK_FAILS(kvl_pull(key, alloc_words(self, KIB, 1), KIB, NULL), -ECONNRESET,
		    "can't be reached");
}

/* The request arrives, so both ends are left with data in flight. */
static void pull_with_no_way_back(struct process *self)
{
	on_first_host(self);
	pull_in_vain(self);
}

static void wait_with_nothing_pending(struct process *self)
{
	struct kvl_event event;
	kvl_queue *queue;

	CHECK_OK(kvl_queue_open(self->node, &queue));
	drop_the_lanes_packets();
	CHECK_FAILS(kvl_queue_poll(queue, &event, 1, -1), -ECONNRESET, "can't be reached");
}

static void lose_the_link(process_function *body)
{
	NEED_TWO_HOSTS();

	struct job *job =
		job_create(JOB(.workers = 1, .servers = 1, .body = body,
			       .options = "scheduler=" FIRST_HOST ":9000 lanes=1 ports=9100"));

	/* The scheduler's time-out holds for the others' links too. */
	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .before_open = on_first_host,
			       .options = "peer_timeout=4", .end_status = -ECONNRESET));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .before_open = on_first_host,
			       .end_status = -ECONNRESET));
	job_spawn(job, PROCESS(.before_open = on_second_host));
	job_finish(job);
}

TEST_ON(ON_TCP, a_link_that_drops_requests_fails_the_job)
{
	lose_the_link(pull_in_vain);
}

TEST_ON(ON_TCP, a_link_that_drops_replies_fails_the_job)
{
	lose_the_link(pull_with_no_way_back);
}

TEST_ON(ON_TCP, a_link_that_drops_packets_while_idle_fails_the_job)
{
	lose_the_link(wait_with_nothing_pending);
}
