#include "children.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "doctor/forked.h"
#include "flags.h"
#include "run/launch.h"
#include "run/process.h"

#define TIME_TO_END (5 * SECOND)

/* Beside the launcher's options. An mpirun among the peers would take itself for a rank, too. */
static const char *const job_variables[] = {
	"KVLANE_MAX_WORKERS",
	"KVLANE_ADVERTISE",
	"KVLANE_TRACE",
	"KVLANE_JOB_NAME",
	"KVLANE_TASK_INDEX",
	"KVLANE_*_HOSTS",
	"DMLC_ROLE",
	"DMLC_NUM_*",
	"DMLC_PS_ROOT_*",
	"DMLC_*_ID",
	"DMLC_NODE_HOST",
	"DMLC_USE_KUBERNETES",
	"TF_CONFIG",
	"WORLD_SIZE",
	"RANK",
	"SLURM_*",
	"PMI_*",
	"PMIX_*",
	"OMPI_COMM_*",
	"OMPI_UNIVERSE_SIZE",
	"OMPI_MCA_orte_*",
	"OMPI_MCA_ess*",
	"OMPI_MCA_pmix",
};

static bool is_inherited(const char *variable, const struct words *variables)
{
	size_t length = strcspn(variable, "=");
	struct phrase name;

	snprintf(name.text, sizeof(name.text), "%.*s", (int)length, variable);
	for (size_t i = 0; i < variables->count; i++)
		if (!strncmp(variables->items[i], variable, length + 1))
			return false;
	for (const char *const *option = launcher_options; *option; option++)
		if (!strcmp(name.text, option_variable(*option).text))
			return false;
	for (size_t i = 0; i < ARRAY_SIZE(job_variables); i++)
		if (!fnmatch(job_variables[i], name.text, 0))
			return false;
	return true;
}

static void fail_with_errno(struct children *children, const char *what)
{
	kvi_failure_set(&children->failure, -EIO, "can't %s: %s", what, strerror(errno));
}

void children_init(struct children *children, int capacity)
{
	*children = (struct children){
		.items = calloc(capacity, sizeof(struct child)),
		.stderrs = calloc(capacity, sizeof(struct pollfd)),
		.output = memfd_create("results", MFD_CLOEXEC),
	};
	if (!children->items || !children->stderrs || children->output < 0)
		fail_with_errno(children, "prepare for a measurement");
}

/* The parent has other threads, so this may do little but system calls. */
static _Noreturn void become(char **command, char **environment, pid_t parent, int out, int err)
{
	if (prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && getppid() == parent &&
	    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) >= 0 &&
	    dup2(out, STDOUT_FILENO) >= 0 && dup2(err, STDERR_FILENO) >= 0)
		execve(command[0], command, environment);
	_exit(EXIT_CANT_RUN);
}

static void spawn(struct children *children, char **command, char **environment)
{
	pid_t parent = getpid();
	int ends[2];

	if (pipe2(ends, O_CLOEXEC)) {
		fail_with_errno(children, "make a pipe");
		return;
	}
	pid_t pid = fork();

	if (pid == 0)
		become(command, environment, parent, children->output, ends[1]);
	if (pid < 0) {
		fail_with_errno(children, "start a process");
		close(ends[0]);
	} else {
		fcntl(ends[0], F_SETFL, O_NONBLOCK);
		children->stderrs[children->count] = (struct pollfd){ends[0], .events = POLLIN};
		children->items[children->count++].pid = pid;
		children->running++;
	}
	close(ends[1]);
}

void children_start(struct children *children, const struct words *command,
		    const struct words *variables)
{
	struct words environment = {0};

	for (char **variable = environ; *variable; variable++)
		if (is_inherited(*variable, variables))
			words_add(&environment, "%s", *variable);
	for (size_t i = 0; i < variables->count; i++)
		words_add(&environment, "%s", variables->items[i]);
	if (words_check(&environment) || words_check(command) || words_check(variables))
		kvi_failure_set(&children->failure, -ENOMEM, "out of memory for a command");
	if (!children->failure.status)
		spawn(children, command->items, environment.items);
	words_free(&environment);
}

static void end_line(struct child *child)
{
	if (child->line_length)
		snprintf(child->last_line, sizeof(child->last_line), "%.*s",
			 (int)child->line_length, child->line);
	child->line_length = 0;
}

/* False at the end of the pipe. */
static bool pass_on(struct child *child, int fd)
{
	char text[4096];
	ssize_t length;

	while ((length = read(fd, text, sizeof(text))) > 0) {
		fwrite(text, 1, length, stderr);
		for (ssize_t i = 0; i < length; i++) {
			if (text[i] == '\n')
				end_line(child);
			else if (child->line_length < sizeof(child->line))
				child->line[child->line_length++] = text[i];
		}
	}
	return length < 0;
}

static void note_ending(struct children *children, int index, int ending)
{
	struct child *child = &children->items[index];

	pass_on(child, children->stderrs[index].fd);
	end_line(child);
	if (WIFSIGNALED(ending))
		kvi_failure_set(&children->failure, -ECHILD, "a process died: %s",
				strsignal(WTERMSIG(ending)));
	else if (WEXITSTATUS(ending))
		kvi_failure_set(&children->failure, -ECHILD, "exit status %d%s%s",
				WEXITSTATUS(ending), *child->last_line ? ", after " : "",
				child->last_line);
	close(children->stderrs[index].fd);
	children->stderrs[index].fd = -1;
	child->pid = 0;
	children->running--;
}

/* The end of a pipe announces an exit, so nothing wakes up during a measurement to look for one. */
void children_wait(struct children *children, uint64_t deadline)
{
	while (children->running && clock_now() < deadline) {
		poll(children->stderrs, children->count, milliseconds_until(deadline));
		for (int i = 0; i < children->count; i++) {
			struct child *child = &children->items[i];
			int ending;

			if (!child->pid)
				continue;
			if (!pass_on(child, children->stderrs[i].fd))
				note_ending(children, i,
					    end_child(child->pid, clock_now() + TIME_TO_END));
			else if (waitpid(child->pid, &ending, WNOHANG) > 0)
				note_ending(children, i, ending);
		}
	}
}

void children_finish(struct children *children, char *output, size_t size)
{
	for (int i = 0; i < children->count; i++)
		if (children->items[i].pid)
			kill(children->items[i].pid, SIGTERM);
	for (int i = 0; i < children->count; i++)
		if (children->items[i].pid)
			note_ending(children, i,
				    end_child(children->items[i].pid, clock_now() + TIME_TO_END));

	ssize_t length = pread(children->output, output, size - 1, 0);

	output[length > 0 ? length : 0] = '\0';
	if (children->output >= 0)
		close(children->output);
	free(children->items);
	free(children->stderrs);
}
