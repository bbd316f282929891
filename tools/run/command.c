#include "support/command.h"
#include "agent.h"
#include "bootstrap.h"
#include "commands.h"
#include "support/process.h"
#include "support/settings.h"
#include "wrap.h"

#define PROGRAM "kvlane run"

static const char usage[] =
	"Usage: kvlane run -n W [-s S] [-H HOSTS] [FLAG]... [--] COMMAND...\n"
	"Runs COMMAND as the W workers of a job, with a scheduler and S servers, on this\n"
	"machine or on others. The first failure stops the job, and gives the exit status.\n"
	"\n"
	"  -n, --num-workers W\n"
	"  -s, --num-servers S      default: W. With 0, the workers host the other roles\n"
	"      --all-roles          run COMMAND as the scheduler and the servers too\n"
	"  -H, --hostfile FILE      lines of [USER@]HOST [port=SSH_PORT] [slots=N]\n"
	"      --launcher NAME      local, ssh, mpi, slurm or sge; default: ssh with -H\n"
	"      --sync-dst-dir DIR   copy this directory to DIR on each host, and run there\n"
	"      --env NAME[=VALUE]   pass one more variable to every process\n"
	"      --env-server K:V     set a variable for the servers\n"
	"      --env-worker K:V     set a variable for the workers\n"
	"      --scheduler HOST[:PORT]  the address at which the hosts reach the scheduler\n"
	"      --log-dir DIR        also keep each process's output in a file there\n"
	"      --restarts N         after a failure, start the job again, up to N times\n"
	"      --grace SECONDS      how long the workers have to save and exit after TERM,\n"
	"                           USR1 or USR2; default: 30. 0 is no limit\n"
	"      --wrap ROLE:RANK=COMMAND  run one process under a tool, with time-outs off\n"
	"      --dry-run            print the plan; start nothing and contact nobody\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane run -n 4 -s 1 ./train --epochs 3\n"
	"  kvlane run -n 2 --all-roles ./program-with-its-own-server\n"
	"  kvlane run -n 8 -H hosts --transport rdma --env HF_HOME python3 train.py\n"
	"  kvlane run -n 3 -H hosts --sync-dst-dir /tmp/job --log-dir logs ./train\n"
	"  salloc -N 4 kvlane run -n 16 -s 4 --launcher slurm --restarts 3 ./train\n"
	"  kvlane run -n 2 --wrap worker:1=gdb ./train\n"
	"  kvlane run -n 2 --wrap 'server:0=perf record -g' ./train\n";

enum { LAUNCHER_UNSAID = -1, LAUNCHER_YARN = LAUNCHER_SGE + 1 };

static const char *const launchers[] = {
	[LAUNCHER_LOCAL] = "local",
	[LAUNCHER_SSH] = "ssh",
	[LAUNCHER_MPI] = "mpi",
	[LAUNCHER_SLURM] = "slurm",
	[LAUNCHER_SGE] = "sge",
	[LAUNCHER_YARN] = "yarn",
	NULL,
};

static size_t name_length(const char *variable)
{
	return strspn(variable, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
}

/* MXNet's launcher has a colon where the rest of the world has an equals sign. */
static int take_assignment(void *variables, const char *flag, const char *text)
{
	size_t length = name_length(text);

	if (!length || (text[length] != ':' && text[length] != '='))
		return kvi_fail(-EINVAL, "%s is '%s'; it must be NAME:VALUE or NAME=VALUE", flag,
				text);
	words_add(variables, "%.*s=%s", (int)length, text, text + length + 1);
	return words_check(variables);
}

static int take_variable(void *variables, const char *flag, const char *text)
{
	if (!*text || text[name_length(text)])
		return take_assignment(variables, flag, text);
	if (!getenv(text))
		fprintf(stderr, PROGRAM ": warning: %s names %s, which isn't set\n", flag, text);
	words_add(variables, "%s", text);
	return words_check(variables);
}

/* Scripts around MXNet's launcher pass Python's word for "not given". */
static const char *unless_none(const char *value)
{
	return value && strcmp(value, "None") != 0 ? value : NULL;
}

static int check_hosts(const struct plan *plan)
{
	if (plan->sync_dir && !plan->hosts.count)
		return kvi_fail(-EINVAL, "--sync-dst-dir needs to know the hosts; give -H");
	/* rsync would expand them on the host. */
	if (plan->sync_dir && strpbrk(plan->sync_dir, "*?[\\"))
		return kvi_fail(-EINVAL, "--sync-dst-dir is '%s'; it can't hold *, ?, [ or \\",
				plan->sync_dir);
	for (size_t i = 0; i < plan->hosts.count && plan->launcher != LAUNCHER_SSH; i++) {
		const struct host *host = &plan->hosts.items[i];

		if (host->port || host->user[0])
			return kvi_fail(-EINVAL, "'%s' has a user or a port, which only ssh takes",
					host_text(host).text);
	}
	return 0;
}

/* Where the flags disagree the job stays here, as it does under MXNet's launcher. */
static int choose_hosts(struct plan *plan, int launcher, const char *hosts_file)
{
	if (launcher == LAUNCHER_YARN)
		return kvi_fail(
			-EINVAL,
			"kvlane has no launcher of its own for YARN. Use dmlc-submit --cluster "
			"yarn: kvlane reads the DMLC_* variables that it sets. Give every "
			"container KVLANE_TOKEN_FILE, or KVLANE_AUTH=off on a trusted network");
	if (launcher == LAUNCHER_UNSAID)
		launcher = hosts_file ? LAUNCHER_SSH : LAUNCHER_LOCAL;
	if (launcher == LAUNCHER_LOCAL || (launcher == LAUNCHER_SSH && !hosts_file)) {
		if (launcher == LAUNCHER_SSH || hosts_file || plan->sync_dir)
			fprintf(stderr, PROGRAM ": warning: %s, so the job runs here\n",
				hosts_file ? "the launcher is local" : "-H names no hosts file");
		plan->sync_dir = NULL;
		return 0;
	}
	plan->launcher = launcher;
	int status = hosts_file ? hosts_read(&plan->hosts, hosts_file)
				: bootstrap_find_hosts(&plan->hosts, plan->launcher);
	return status ? status : check_hosts(plan);
}

static int read_and_run(struct plan *plan, int argc, char **argv)
{
	bool dry_run = false;
	int launcher = LAUNCHER_UNSAID;
	const char *hosts_file = NULL;
	const struct flag flags[] = {
		{"num-workers", 'n', .number = &plan->workers, .low = 1, .high = MAX_WORKERS},
		{"num-servers", 's', .number = &plan->servers, .high = MAX_SERVERS},
		{"all-roles", .given = &plan->all_roles},
		{"hostfile", 'H', .text = &hosts_file},
		{"launcher", .choice = &launcher, .choices = launchers},
		{"sync-dst-dir", .text = &plan->sync_dir},
		{"env", .take = take_variable, .context = &plan->variables},
		{"env-server", .take = take_assignment, .context = &plan->server_variables},
		{"env-worker", .take = take_assignment, .context = &plan->worker_variables},
		{"scheduler", .address = &plan->scheduler},
		{"log-dir", .text = &plan->log_dir},
		{"restarts", .number = &plan->restarts, .high = 1000000},
		{"grace", .nanoseconds = &plan->grace},
		{"wrap", .take = wrap_take, .context = plan},
		{"dry-run", .given = &dry_run},
		{0},
	};
	const struct command command = {PROGRAM, usage, flags, .without_options = launcher_options,
					.runs_program = true};
	int next = command_parse(&command, argc, argv);

	if (!plan->workers)
		next = kvi_fail(-EINVAL, "-n is missing: how many workers?");
	if (next == argc)
		next = kvi_fail(-EINVAL, "the command to run is missing");
	if (plan->servers < 0)
		plan->servers = (int)min_u64(plan->workers, MAX_SERVERS);
	plan->sync_dir = unless_none(plan->sync_dir);
	if (next < 0 || choose_hosts(plan, launcher, unless_none(hosts_file)) || wraps_apply(plan))
		return usage_error(PROGRAM);

	plan->elastic = variable_value("KVLANE_MAX_WORKERS");
	plan->command = argv + next;
	return dry_run ? launch_dry_run(plan) : launch(plan);
}

int command_run(int argc, char **argv)
{
	struct plan plan = {.program = PROGRAM, .servers = -1, .grace = DEFAULT_GRACE};

	if (argc == 2 && !strcmp(argv[1], AGENT_FLAG))
		return agent_main();
	int status = read_and_run(&plan, argc, argv);

	hosts_free(&plan.hosts);
	words_free(&plan.variables);
	words_free(&plan.server_variables);
	words_free(&plan.worker_variables);
	wraps_free(&plan);
	return status;
}
