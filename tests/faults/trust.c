/* The token: wrong, in a file, missing and switched off. */
#include "support.h"

/* Otherwise a node without a token would take that of whoever runs the tests. */
__attribute__((constructor)) static void leave_home(void)
{
	setenv("HOME", "/nonexistent", 1);
}

TEST(a_wrong_token_is_refused_and_uses_up_no_rank)
{
	static const char *const wrong[] = {"token=wrong", "-token", "auth=off"};
	struct job *job = job_create(JOB(.workers = 1, .servers = 1, .body = sum_once));

	job_spawn_services(job);
	for (size_t i = 0; i < sizeof(wrong) / sizeof(*wrong); i++) {
		struct process *outsider =
			job_spawn(job, PROCESS(.options = wrong[i], .open_status = -EACCES));

		process_finish(outsider);
		CHECK_LOGGED(outsider, formatted("127.0.0.1:%d", job->port));
		CHECK_LOGGED(outsider, "give every node the same token");
	}
	job_await_log(job, "its token is not this job's");
	job_spawn(job, PROCESS(.rank = 0));
	job_finish(job);
}

static void use_home(struct process *self)
{
	setenv("HOME", self->argument, 1);
}

TEST_ON(ON_TCP, a_token_may_come_from_a_named_file_or_the_default_one)
{
	char home[] = "/tmp/kvlane-test.XXXXXX";

	CHECK(mkdtemp(home));
	shell(formatted("cd %s && umask 077 && mkdir -p .config/kvlane && "
			"echo sesame >.config/kvlane/token && echo sesame >open && chmod 644 open",
			home));

	struct job *job = job_create(JOB(.workers = 2, .servers = 1, .options = "token=sesame",
					 .body = sum_once, .argument = home));
	struct process *careful =
		job_spawn(job, PROCESS(.options = "-token", .before_open = use_home));
	struct process *careless = job_spawn(
		job, PROCESS(.rank = 1, .options = formatted("-token token_file=%s/open", home)));

	job_spawn_services(job);
	job_finish(job);
	shell(formatted("rm -r %s", home));
	CHECK_EQ(times_logged(careful, "chmod"), 0);
	CHECK_LOGGED(careless, formatted("%s/open: chmod 600", home));
}

static void check_remedy(struct process *process)
{
	process_finish(process);
	CHECK_LOGGED(process, "anyone could join by way of " FIRST_HOST);
	CHECK_LOGGED(process, "~/.config/kvlane/token");
	CHECK_LOGGED(process, "KVLANE_AUTH=off");
}

TEST_ON(ON_TCP, without_a_token_nothing_listens_beyond_loopback)
{
	NEED_TWO_HOSTS();

	struct job *job = job_create(JOB(.workers = 1, .servers = 1, .options = "-token"));

	check_remedy(job_spawn(
		job, PROCESS(.role = KVL_ROLE_SCHEDULER, .before_open = on_first_host,
			     .options = "scheduler=" FIRST_HOST ":9000", .open_status = -EACCES)));
	/* With no scheduler running: a server that is sure to fail doesn't wait for one. */
	check_remedy(job_spawn(job, PROCESS(.role = KVL_ROLE_SERVER, .before_open = on_first_host,
					    .options = "interface=wire start_timeout=5",
					    .open_status = -EACCES)));
}

TEST_ON(ON_TCP, with_auth_off_two_hosts_need_no_token)
{
	NEED_TWO_HOSTS();

	struct job *job =
		job_create(JOB(.workers = 2, .body = sum_once,
			       .options = "-token auth=off scheduler=" FIRST_HOST ":9000"));

	job_spawn(job, PROCESS(.rank = 0, .before_open = on_first_host));
	job_spawn(job, PROCESS(.rank = 1, .before_open = on_second_host));
	job_finish(job);
}
