#include "environment.h"

#include "child.h"
#include "support/network.h"
#include "support/settings.h"

const char *const launcher_options[] = {"role",      "rank",  "workers",    "servers",
					"scheduler", "token", "token_file", "rendezvous",
					"observer",  NULL};

static const char *const dmlc_variables[] = {
	"DMLC_ROLE",        "DMLC_NUM_WORKER",   "DMLC_NUM_SERVER",
	"DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "DMLC_WORKER_ID",
	"DMLC_SERVER_ID",   "DMLC_TASK_ID",      NULL,
};

/* What an enclosing torchrun has left. With the first, rank 0 would start no store. */
static const char *const torchrun_variables[] = {
	"TORCHELASTIC_USE_AGENT_STORE",
	"TORCHELASTIC_RUN_ID",
	"TORCHELASTIC_RESTART_COUNT",
	"TORCHELASTIC_MAX_RESTARTS",
	"GROUP_WORLD_SIZE",
	"ROLE_RANK",
	"ROLE_WORLD_SIZE",
	NULL,
};

/* By name, and not by family: CONDA_* and PYTHON* also hold passwords and tokens. */
static const char *const forwarded[] = {
	"PATH",
	"LD_LIBRARY_PATH",
	"VIRTUAL_ENV",
	"CONDA_PREFIX",
	"CONDA_DEFAULT_ENV",
	"PYTHONPATH",
	"PYTHONHOME",
	"PYTHONUSERBASE",
	"PYTHONNOUSERSITE",
	"KMP_AFFINITY",
	"OMP_NUM_THREADS",
	"KVLANE_*",
	"PS_VERBOSE",
	"DMLC_INTERFACE",
	"DMLC_PS_VAN_TYPE",
	"DMLC_ENABLE_RDMA",
	"PS_HEARTBEAT_TIMEOUT",
	NULL,
};

bool is_launcher_variable(const char *variable)
{
	for (const char *const *option = launcher_options; *option; option++)
		if (!strcmp(variable_name(variable).text, option_variable(*option).text))
			return true;
	return false;
}

static void add_ours(struct words *variables, const char *name)
{
	if (getenv(name))
		words_add(variables, "%s=%s", name, getenv(name));
}

void add_forwarded_variables(struct words *variables, const struct plan *plan, bool remote)
{
	for (char **variable = environ; remote && *variable; variable++)
		if (variable_matches(*variable, forwarded) && !is_launcher_variable(*variable))
			words_add(variables, "%s", *variable);
	for (size_t i = 0; i < plan->variables.count; i++)
		if (!strchr(plan->variables.items[i], '='))
			add_ours(variables, plan->variables.items[i]);
}

static void add_assignments(struct words *variables, const struct words *given)
{
	for (size_t i = 0; i < given->count; i++)
		if (strchr(given->items[i], '='))
			words_add(variables, "%s", given->items[i]);
}

static void add_identity(struct words *variables, const struct job *job,
			 const struct process *process)
{
	const char *role = kvi_role_name(process->role);
	const char *host = job->endpoints[ENDPOINT_SCHEDULER].host;
	const char *port = job->endpoints[ENDPOINT_SCHEDULER].port;
	const struct plan *plan = job->plan;

	/* What is left from an enclosing or earlier job would contradict this one. */
	words_add_list(variables, dmlc_variables);
	for (const char *const *option = launcher_options; *option; option++)
		words_add(variables, "%s", option_variable(*option).text);

	words_add(variables, "KVLANE_ROLE=%s", role);
	words_add(variables, "KVLANE_RANK=%d", process->rank);
	words_add(variables, "KVLANE_WORKERS=%d", plan->workers);
	words_add(variables, "KVLANE_SERVERS=%d", plan->servers);
	words_add(variables, "KVLANE_SCHEDULER=%s:%s", bracketed(host).text, port);
	words_add(variables, TOKEN_VARIABLE "=%s", job->token);
	words_add(variables, "KVL_ATTEMPT=%d", job->attempt);
	words_add(variables, "DMLC_ROLE=%s", role);
	words_add(variables, "DMLC_NUM_WORKER=%d", plan->workers);
	words_add(variables, "DMLC_NUM_SERVER=%d", plan->servers);
	words_add(variables, "DMLC_PS_ROOT_URI=%s", host);
	words_add(variables, "DMLC_PS_ROOT_PORT=%s", port);
	if (process->role != KVL_ROLE_SCHEDULER)
		words_add(variables, "DMLC_%s_ID=%d",
			  process->role == KVL_ROLE_WORKER ? "WORKER" : "SERVER", process->rank);
}

/* What torch.distributed.init_process_group reads. The workers are the process group. */
static void add_process_group(struct words *variables, const struct job *job,
			      const struct process *worker)
{
	const struct plan *plan = job->plan;
	const struct endpoint *store = &job->endpoints[ENDPOINT_TORCH_STORE];
	const struct site *machine = worker->site->machine;
	const struct {
		const char *name, *text;
		int number;
	} settings[] = {
		{"RANK", .number = worker->rank},
		{"WORLD_SIZE", .number = plan->workers},
		{"LOCAL_RANK", .number = worker->local_rank},
		{"LOCAL_WORLD_SIZE", .number = machine->machine_workers},
		{"GROUP_RANK", .number = machine->machine_rank},
		{"MASTER_ADDR", .text = store->host},
		{"MASTER_PORT", .text = store->port},
	};

	for (const char *const *name = torchrun_variables; *name; name++)
		if (!words_name_variable(&plan->variables, *name))
			words_add(variables, "%s", *name);
	for (size_t i = 0; i < ARRAY_SIZE(settings); i++) {
		const char *name = settings[i].name;

		if (words_name_variable(&plan->variables, name) ||
		    words_name_variable(&plan->worker_variables, name))
			continue;
		if (settings[i].text)
			words_add(variables, "%s=%s", name, settings[i].text);
		else
			words_add(variables, "%s=%d", name, settings[i].number);
	}
}

void add_process_variables(struct words *variables, const struct job *job,
			   const struct process *process)
{
	const struct plan *plan = job->plan;
	const char *unbuffered = getenv("PYTHONUNBUFFERED");

	words_add(variables, "PYTHONUNBUFFERED=%s", unbuffered ? unbuffered : "1");
	if (job->lends_terminal && process == job->reader)
		add_ours(variables, "TERM");
	if (process->role == KVL_ROLE_WORKER)
		add_process_group(variables, job, process);
	add_assignments(variables, &plan->variables);
	if (process->role == KVL_ROLE_SERVER)
		add_assignments(variables, &plan->server_variables);
	if (process->role == KVL_ROLE_WORKER)
		add_assignments(variables, &plan->worker_variables);
	add_identity(variables, job, process);
}

void add_process_command(struct words *command, const struct job *job,
			 const struct process *process, const char *kvlane)
{
	if (process->wrap)
		words_add_list(command, (const char *const *)process->wrap->command.items);
	if (!process->built_in) {
		words_add_list(command, (const char *const *)job->plan->command);
		return;
	}
	words_add_all(command, kvlane, kvi_role_name(process->role));
	if (process->role == KVL_ROLE_SCHEDULER)
		words_add(command, "--ready-fd=%d", READY_FD);
}
