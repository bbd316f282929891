/* A joint job, from the variables that torchrun, mpirun and srun give to each rank. */
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/option_sources.h"

/* Below the kernel's ephemeral ports, and never MASTER_PORT itself, which torchrun holds. */
enum { FIRST_DERIVED_PORT = 20000, DERIVED_PORTS = 9000, PORTS_PER_SLURM_JOB = 16 };

struct launcher {
	const char *size, *rank;
	const char *local_size, *host_count; /* either tells whether there are several hosts */
	const char *job_names[4];            /* together, they tell it from the host's other jobs */
	/* Leaves the address empty if the variables don't say where rank 0 is. */
	int (*find_rank_0)(struct host_port *address);
	const char *rank_0_source;
};

static uint16_t derived_port(uint64_t number)
{
	return FIRST_DERIVED_PORT + number % DERIVED_PORTS;
}

static int find_torch_master(struct host_port *address)
{
	const char *master = kvi_variable("MASTER_ADDR");
	char text[HOST_MAX];
	int port = 0;
	int status = kvi_variable_number("MASTER_PORT", 1, UINT16_MAX, &port);

	if (status || !master || !port)
		return status;
	if (!kvi_text_trim(text, sizeof(text), master) || !kvi_parse_host_port(text, address))
		return kvi_fail(-EINVAL, "MASTER_ADDR is \"%s\", but must be a name or an address",
				kvi_value_text(master).text);
	address->port = derived_port((uint64_t)port);
	return 0;
}

/* "rack[2-3]-n[07,09],login" begins with rack2-n07. */
static bool first_of_node_list(const char *list, struct host_port *address)
{
	char host[HOST_MAX] = "";

	while (*list && *list != ',') {
		bool is_range = *list == '[';
		size_t length = is_range ? strspn(++list, "0123456789") : strcspn(list, "[,");

		kvi_text_append(host, sizeof(host), "%.*s", (int)length, list);
		if (is_range && (!length || !strchr(list, ']')))
			return false;
		list = is_range ? strchr(list, ']') + 1 : list + length;
	}
	return kvi_text_trim(host, sizeof(host), host) && kvi_parse_host_port(host, address);
}

static int find_first_slurm_node(struct host_port *address)
{
	const char *nodes = kvi_variable("SLURM_STEP_NODELIST");
	int job = 0, step = 0;
	int status = kvi_variable_number("SLURM_JOB_ID", 0, INT_MAX, &job);

	if (!status)
		status = kvi_variable_number("SLURM_STEP_ID", 0, INT_MAX, &step);
	if (status || !nodes)
		return status;
	if (!first_of_node_list(nodes, address))
		return kvi_fail(-EINVAL,
				"SLURM_STEP_NODELIST is \"%s\", but must be a list of nodes",
				kvi_value_text(nodes).text);
	address->port = derived_port((uint64_t)job * PORTS_PER_SLURM_JOB + (uint64_t)step);
	return 0;
}

enum { TORCHRUN, OPEN_MPI, PMI, SLURM, LAUNCHER_COUNT };

/* Innermost first: srun may start mpirun's daemons, and either may start torchrun. */
static const struct launcher launchers[LAUNCHER_COUNT] = {
	[TORCHRUN] = {"WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE",
		      .job_names = {"MASTER_PORT", "TORCHELASTIC_RESTART_COUNT",
				    "TORCHELASTIC_RUN_ID"},
		      .find_rank_0 = find_torch_master,
		      .rank_0_source = "MASTER_ADDR or MASTER_PORT"},
	[OPEN_MPI] = {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE",
		      .job_names = {"PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"}},
	[PMI] = {"PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS",
		 .job_names = {"PMI_JOBID", "PMI_KVSNAME", "PMI_PORT"}},
	/* Not SLURM_NTASKS, which a batch script has too, though it is one process. */
	[SLURM] = {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", .host_count = "SLURM_STEP_NUM_NODES",
		   .job_names = {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_CLUSTER_NAME"},
		   .find_rank_0 = find_first_slurm_node, .rank_0_source = "SLURM_STEP_NODELIST"},
};

static bool has_started_us(int which)
{
	const struct launcher *launcher = &launchers[which];
	const char *size = kvi_variable(launcher->size);

	/* Batch scripts often export WORLD_SIZE, and leave the rank to srun. */
	if (!size || !kvi_variable(launcher->rank))
		return false;
	if (which == PMI) /* srun --mpi=pmi2 sets these too, and its own say more */
		return kvi_variable(launcher->local_size) ||
		       !kvi_variable_is(launchers[SLURM].size, kvi_value_text(size).text);
	if (which == SLURM) /* an interactive shell is no job of one worker */
		return !kvi_variable("SLURM_PTY_PORT") || !kvi_variable_is(launcher->size, "1");
	return true;
}

/* A worker that is one of several must not train alone for want of a variable. */
static int check_none_is_missing(int before)
{
	for (int which = 0; which < before; which++) {
		const struct launcher *launcher = &launchers[which];
		int size = 1, rank = 0;
		int status = kvi_variable_number(launcher->size, 1, MAX_WORKERS, &size);

		if (status)
			return status;
		/* RANK is too common a name for a strange value to be an error. */
		kvi_variable_number(launcher->rank, 0, INT_MAX, &rank);
		if (size > 1 || rank > 0)
			return kvi_fail(-EINVAL,
					"%s says that this process is one of several, but %s is "
					"missing: set it, or unset both to run alone",
					size > 1 ? launcher->size : launcher->rank,
					size > 1 ? launcher->rank : launcher->size);
	}
	return 0;
}

/* MPICH's ranks have no job id, but each has a socket that the launcher made. */
static pid_t launcher_pid(void)
{
	struct ucred maker;
	socklen_t size = sizeof(maker);
	int fd = -1;

	kvi_variable_number("PMI_FD", 0, INT_MAX, &fd);
	return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &maker, &size) == 0 ? maker.pid : getppid();
}

static void name_local_job(const struct launcher *launcher, char name[HOST_MAX])
{
	for (const char *const *part = launcher->job_names; *part; part++)
		if (kvi_variable(*part))
			kvi_text_append(name, HOST_MAX, "%s%s=%s", *name ? " " : "", *part,
					kvi_value_text(kvi_variable(*part)).text);
	if (!*name)
		snprintf(name, HOST_MAX, "the ranks started by pid %d", launcher_pid());
	kvi_text_sanitize(name, HOST_MAX); /* it may have been cut within a character */
}

static int count_hosts(const struct launcher *launcher, struct options *options)
{
	int local = options->workers, hosts = 1;
	int status = launcher->local_size
			     ? kvi_variable_number(launcher->local_size, 1, MAX_WORKERS, &local)
			     : kvi_variable_number(launcher->host_count, 1, INT_MAX, &hosts);

	options->several_hosts = local < options->workers || hosts > 1;
	return status;
}

/* Where RANK comes from a script or Kubeflow, MASTER_ADDR is the only hint of other hosts. */
static bool may_span_hosts(const struct launcher *launcher)
{
	return launcher == &launchers[TORCHRUN] && !kvi_variable(launcher->local_size) &&
	       kvi_variable("MASTER_ADDR") && !kvi_variable_is("MASTER_ADDR", "localhost") &&
	       !kvi_variable_is("MASTER_ADDR", "127.0.0.1") &&
	       !kvi_variable_is("MASTER_ADDR", "::1");
}

static int choose_meeting_place(const struct launcher *launcher, struct options *options)
{
	int status = count_hosts(launcher, options);

	if (status || has_meeting_place(options) || options->servers)
		return status;
	if (!options->several_hosts && !may_span_hosts(launcher)) {
		name_local_job(launcher, options->local_job);
		return 0;
	}
	options->several_hosts = true;
	options->listen_everywhere = true;
	status = launcher->find_rank_0 ? launcher->find_rank_0(&options->scheduler) : 0;
	if (status || options->scheduler.host[0])
		return status;
	return kvi_fail(
		-EINVAL,
		"%s describes a job on several hosts, but %s is missing: set KVLANE_RENDEZVOUS to "
		"a file on a disk that they share, or KVLANE_SCHEDULER to rank 0's HOST:PORT",
		launcher->size,
		launcher->rank_0_source ? launcher->rank_0_source : "rank 0's address");
}

int kvi_launcher_load(struct options *options)
{
	int which = 0, size = 1;

	while (which < LAUNCHER_COUNT && !has_started_us(which))
		which++;
	if (which == LAUNCHER_COUNT)
		return options->workers ? 0 : check_none_is_missing(which);

	const struct launcher *launcher = &launchers[which];
	int status = kvi_variable_number(launcher->size, 1, MAX_WORKERS, &size);

	if (status || (options->workers && options->workers != size))
		return status;
	if (size == 1)
		status = check_none_is_missing(which);
	if (!status && options->rank < 0)
		status = kvi_variable_number(launcher->rank, 0, size - 1, &options->rank);
	if (status)
		return status;
	options->origin = launcher->size;
	options->workers = size;
	options->alone =
		size == 1 && !options->rank && !options->servers && !has_meeting_place(options);
	return options->alone ? 0 : choose_meeting_place(launcher, options);
}
