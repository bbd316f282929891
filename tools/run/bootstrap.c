#include "bootstrap.h"

#include <sodium.h>

#include "agent.h"
#include "sync.h"

const char *bootstrap_name(enum launcher launcher)
{
	static const char *const names[] = {
		[LAUNCHER_LOCAL] = "the agent", [LAUNCHER_SSH] = "ssh",  [LAUNCHER_MPI] = "mpirun",
		[LAUNCHER_SLURM] = "srun",      [LAUNCHER_SGE] = "qrsh",
	};

	return names[launcher];
}

bool bootstrap_may_queue(enum launcher launcher)
{
	return launcher == LAUNCHER_SLURM || launcher == LAUNCHER_SGE;
}

/* The agent is one task that starts many processes, so it must not be bound to one task's core. */
void bootstrap_add_command(struct words *command, enum launcher launcher, const struct host *host)
{
	if (launcher == LAUNCHER_SSH) {
		ssh_add_command(command, host);
		words_add_all(command, "--", host->name);
	} else if (launcher == LAUNCHER_MPI) {
		words_add_all(command, "mpirun", "-n", "1", "--bind-to", "none", "-host",
			      host->name);
	} else if (launcher == LAUNCHER_SLURM) {
		words_add_all(command, "srun", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1",
			      "--whole", "--overlap", "--cpu-bind=none", "--mpi=none",
			      "--unbuffered", "--job-name=kvlane");
		words_add(command, "--nodelist=%s", host->name);
	} else if (host && getenv("PE_HOSTFILE")) {
		words_add_all(command, "qrsh", "-inherit", host->name);
	} else {
		words_add_all(command, "qrsh", "-now", "no", "-N", "kvlane");
		if (host) {
			words_add_all(command, "-l");
			words_add(command, "hostname=%s", host->name);
		}
	}
}

#define SESSION_VARIABLE "OMPI_MCA_orte_top_session_dir"

/*
 * Open MPI 4's mpiruns on one host share a folder, and one fails if another makes or removes that
 * at the same moment. So each gets its own, unless the user has chosen. Returns whether it did.
 */
static bool name_session_folder(void)
{
	const char *base = getenv("OMPI_MCA_orte_tmpdir_base");
	char folder[PATH_MAX];

	if (getenv(SESSION_VARIABLE))
		return false;
	if (!base)
		base = getenv("TMPDIR");
	snprintf(folder, sizeof(folder), "%s/kvlane-mpi-%08x%08x", base && *base ? base : "/tmp",
		 randombytes_random(), randombytes_random());
	return setenv(SESSION_VARIABLE, folder, true) == 0;
}

int bootstrap_start(struct subprocess *process, struct conduit *conduit, const struct plan *plan,
		    const struct host *host)
{
	struct words words = {0};
	char executable[PATH_MAX];
	const struct remote_command command = {
		.bootstrap = &words,
		.through_shell = plan->launcher == LAUNCHER_SSH || plan->launcher == LAUNCHER_SGE,
		/* srun and qrsh take their signals whatever they inherit. */
		.shielded = plan->launcher == LAUNCHER_SSH || plan->launcher == LAUNCHER_MPI,
		.executable = executable,
		.arguments = AGENT_ARGUMENTS,
	};
	int status = find_remote_executable(executable, plan);
	bool named = plan->launcher == LAUNCHER_MPI && name_session_folder();

	bootstrap_add_command(&words, plan->launcher, host);
	if (!status)
		status = remote_start(process, conduit, &command);
	if (named)
		unsetenv(SESSION_VARIABLE);
	words_free(&words);
	return status;
}

/* Its lines are "HOST SLOTS QUEUE PROCESSORS". */
static int read_grid_engine_hosts(struct hosts *hosts, const char *path)
{
	char name[HOST_MAX], slots[16], *file, *position, *text = NULL;
	size_t length = 0;
	int status = hosts_read_text(path, &file);
	FILE *converted = status ? NULL : open_memstream(&text, &length);

	for (char *line = file; converted && (line = strtok_r(line, "\r\n", &position));
	     line = NULL)
		if (sscanf(line, "%255s %15s", name, slots) == 2)
			fprintf(converted, "%s slots=%s\n", name, slots);
	if (!status)
		status = !converted || fclose(converted) ? kvi_fail_memory("the hosts")
							 : hosts_parse(hosts, text, length, path);
	free(text);
	free(file);
	return status;
}

int bootstrap_find_hosts(struct hosts *hosts, enum launcher launcher)
{
	const char *slurm = getenv("SLURM_JOB_NODELIST"), *grid_engine = getenv("PE_HOSTFILE");
	const char *file =
		getenv("PBS_NODEFILE") ? getenv("PBS_NODEFILE") : getenv("LSB_DJOB_HOSTFILE");

	*hosts = (struct hosts){0};
	if (slurm && launcher != LAUNCHER_SGE)
		return hosts_parse(hosts, slurm, strlen(slurm), "SLURM_JOB_NODELIST");
	if (launcher == LAUNCHER_SLURM)
		return kvi_fail(-EINVAL, "--launcher slurm needs an allocation: run this in an "
					 "sbatch script, or as in `salloc -N 4 kvlane run ...`");
	if (grid_engine)
		return read_grid_engine_hosts(hosts, grid_engine);
	if (launcher == LAUNCHER_SGE)
		return 0;
	/* With no hosts from anywhere, mpirun too stays on this machine. */
	return file ? hosts_read(hosts, file)
		    : hosts_parse(hosts, "localhost", strlen("localhost"), "the default");
}
