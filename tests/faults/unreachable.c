/* Addresses that lead nowhere, while the nodes themselves are well. */
#include "support.h"

static struct process *time_out_at(const char *host)
{
	struct job *job = job_create(JOB(.workers = 1, .servers = 1));
	struct process *scheduler =
		job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .open_status = -ETIMEDOUT,
				       .options = formatted("scheduler=%s:%d start_timeout=0.5",
							    host, job->port)));

	job_finish(job);
	return scheduler;
}

TEST_ON(ON_TCP, a_scheduler_whose_name_means_loopback_says_so)
{
	/* Every resolver turns this into 127.0.0.1, with no entry in /etc/hosts. */
	struct process *scheduler = time_out_at("127.1");

	CHECK_LOGGED(scheduler, "listens on loopback only");
	CHECK_LOGGED(scheduler, "set scheduler to");
	CHECK_EQ(times_logged(time_out_at("127.0.0.1"), "loopback"), 0);
	CHECK_EQ(times_logged(time_out_at("localhost"), "loopback"), 0);
}

static void pull_into_a_black_hole(struct process *self)
{
	kvl_key *key = declare_words(self, "lost", KIB, KVL_MODE_ASYNC);

	shell("ip route add blackhole " FIRST_HOST " table 7 && "
	      "ip rule add ipproto tcp dport 9100 table 7");
	CHECK_FAILS(kvl_pull(key, alloc_words(self, KIB, 1), KIB, NULL), -ECONNRESET,
		    "can't be reached");
}

TEST_ON(ON_TCP, a_link_that_drops_everything_fails_the_job)
{
	NEED_TWO_HOSTS();

	struct job *job =
		job_create(JOB(.workers = 1, .servers = 1, .body = pull_into_a_black_hole,
			       .options = "scheduler=" FIRST_HOST ":9000 lanes=1 ports=9100"));

	/* The scheduler's time-out holds for the others' links too. */
	job_spawn(job, PROCESS(.role = KVL_ROLE_SCHEDULER, .before_open = on_first_host,
			       .options = "peer_timeout=4", .end_status = -ECONNRESET));
	job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .before_open = on_first_host,
			       .end_status = -ECONNRESET));
	job_spawn(job, PROCESS(.before_open = on_second_host));
	job_finish(job);
}
