#include "base/error.h"
#include "base/options.h"
#include "commands.h"
#include "flags.h"
#include "launch.h"

static const char usage[] =
	"Usage: kvlane run -n W [-s S] [FLAG]... [--] COMMAND...\n"
	"Runs COMMAND as the W workers of a job on this machine, with a scheduler and S\n"
	"servers. The first failure stops the job, and gives the exit status.\n"
	"\n"
	"  -n, --num-workers W\n"
	"  -s, --num-servers S  default: W. With 0, worker 0 hosts scheduler and server\n"
	"      --all-roles      run COMMAND as the scheduler and the servers too\n"
	"      --dry-run        print each process's variables and command; start nothing\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane run -n 4 -s 1 ./train --epochs 3\n"
	"  kvlane run -n 2 --transport rdma --peer-timeout 5 python3 train.py\n"
	"  kvlane run -n 2 --all-roles ./program-with-its-own-server\n";

int command_run(int argc, char **argv)
{
	struct plan plan = {.program = "kvlane run", .servers = -1};
	bool dry_run = false, help = false;
	const struct flag flags[] = {
		{"num-workers", 'n', .number = &plan.workers, .low = 1, .high = MAX_WORKERS},
		{"num-servers", 's', .number = &plan.servers, .high = MAX_SERVERS},
		{"all-roles", .given = &plan.all_roles},
		{"dry-run", .given = &dry_run},
		{"help", 'h', .given = &help},
		{0},
	};
	int next = flags_parse(argc, argv, flags, launcher_options);

	if (help)
		return flags_help(usage, launcher_options);
	if (next >= 0 && !plan.workers)
		next = kvi_fail(-EINVAL, "-n is missing: how many workers?");
	if (next == argc)
		next = kvi_fail(-EINVAL, "the command to run is missing");
	if (next < 0)
		return usage_error(plan.program);

	if (plan.servers < 0)
		plan.servers = (int)min_u64(plan.workers, MAX_SERVERS);
	plan.command = argv + next;
	return dry_run ? launch_dry_run(&plan) : launch(&plan);
}
