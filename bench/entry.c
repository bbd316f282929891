#include "entry.h"

#include "base/error.h"
#include "base/options.h"
#include "flags.h"
#include "run/launch.h"
#include "run/process.h"
#include "serve.h"

#define PROGRAM "kvlane-bench"

enum { DEFAULT_WORKERS = 2, DEFAULT_SERVERS = 1 };

static int work_and_close(const struct bench_job *job, kvl_node *node)
{
	struct failure failure = {0};
	struct team team;
	bool verified = true;
	int status = team_join(&team, node);

	if (!status)
		status = job->work(job->context, &team, &verified);
	if (status) {
		kvi_failure_set(&failure, status, "%s", kvl_error());
		kvl_abort(node, failure.message);
	}
	team_leave(&team);
	if (!verified)
		kvi_failure_set(&failure, -EIO, "some of the data was wrong");
	return close_and_report(node, &failure, PROGRAM);
}

int bench_join_job(const struct bench_job *job)
{
	kvl_node *node;

	if (kvl_open(&node, NULL))
		return runtime_error(PROGRAM);
	return kvl_node_role(node) == KVL_ROLE_WORKER ? work_and_close(job, node)
						      : serve_and_close(node, PROGRAM);
}

/* Every process of the job is this command again, and finds itself inside one. */
static int start_job(const struct bench_job *job, int argc, char **argv)
{
	char self[PATH_MAX];
	char **command = calloc(argc + 2, sizeof(*command));
	struct plan plan = {
		.program = PROGRAM,
		.workers = job->workers < 0 ? DEFAULT_WORKERS : job->workers,
		.servers = job->servers < 0 ? DEFAULT_SERVERS : job->servers,
		.command = command,
		.all_roles = true,
		.bare_stdout = true,
	};

	if (command ? find_self(self) : kvi_fail_memory("the command line")) {
		free(command);
		return runtime_error(PROGRAM);
	}
	command[0] = self;
	memcpy(command + 1, argv, argc * sizeof(*argv));
	int status = launch(&plan);
	free(command);
	return status;
}

static int check_count(const char *flag, int given, int actual)
{
	if (given >= 0 && given != actual)
		return kvi_fail(-EINVAL, "%s is %d, but this is inside a job that has %d", flag,
				given, actual);
	return 0;
}

int bench_enter_job(const struct bench_job *job, const char *command, int argc, char **argv)
{
	struct options options;

	/* Any warnings are left to kvl_open. */
	if (kvi_options_load(&options, (const char *[]){"log=off", NULL}))
		return usage_error(command);
	if (options.alone)
		return start_job(job, argc, argv);
	if (check_count("-n", job->workers, options.workers) ||
	    check_count("-s", job->servers, options.servers))
		return usage_error(command);
	return bench_join_job(job);
}
