#include "entry.h"

#include "ports.h"
#include "run/launch.h"
#include "support/command.h"
#include "support/process.h"
#include "support/settings.h"

#define PROGRAM "kvlane-bench"

enum { DEFAULT_WORKERS = 2 };

static int work_and_close(const struct bench_job *job, kvl_node *node)
{
	struct failure failure = {0};
	struct team team;
	bool verified = true;
	int status = team_join(&team, node);

	if (!status)
		status = ports_open(&team);
	if (!status)
		status = job->work(job->context, &team, &verified);
	keep_failure(&failure, status);
	if (status)
		kvl_abort(node, failure.message);
	ports_close(&team);
	team_leave(&team);
	if (!verified)
		kvi_failure_set(&failure, -EIO, "some of the data was wrong");
	return close_and_report(node, kvi_failure_raise(&failure), PROGRAM);
}

int bench_join_job(const struct bench_job *job)
{
	kvl_node *node;

	if (kvl_open(&node, NULL))
		return runtime_error(PROGRAM);

	int status = job->answer ? kvl_on_message(node, job->answer, node) : 0;

	if (status)
		return close_and_report(node, status, PROGRAM);
	return kvl_node_role(node) == KVL_ROLE_WORKER
		       ? work_and_close(job, node)
		       : close_and_report(node, kvl_serve(node), PROGRAM);
}

/* Every process of the job is this command again, and finds itself inside one. */
static int start_job(const struct bench_job *job, char **argv)
{
	const char *self = find_self();
	struct words command = {0};

	words_add_all(&command, self);
	words_add_list(&command, (const char *const *)argv);

	const struct plan plan = {
		.program = PROGRAM,
		.workers = job->workers < 0 ? DEFAULT_WORKERS : job->workers,
		.servers = job->servers < 0 ? !job->serverless : job->servers,
		.command = command.items,
		.all_roles = true,
		.bare_stdout = true,
	};
	int status = !self || words_check(&command) ? runtime_error(PROGRAM) : launch(&plan);

	words_free(&command);
	return status;
}

static int check_count(const char *flag, int given, int actual)
{
	if (given >= 0 && given != actual)
		return kvi_fail(-EINVAL, "%s is %d, but this is inside a job that has %d", flag,
				given, actual);
	return 0;
}

int bench_enter_job(const struct bench_job *job, const char *command, char **argv)
{
	struct options options;

	if (load_options(&options))
		return usage_error(command);
	if (options.alone)
		return start_job(job, argv);
	if (check_count("-n", job->workers, options.workers) ||
	    check_count("-s", job->servers, options.servers))
		return usage_error(command);
	return bench_join_job(job);
}
