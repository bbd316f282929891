#include "children.h"

#include <sys/mman.h>

#include "run/launch.h"
#include "support/settings.h"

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
	NULL,
};

void children_init(struct children *children, int capacity)
{
	*children = (struct children){
		.items = calloc(capacity, sizeof(struct subprocess)),
		.stderrs = calloc(capacity, sizeof(struct pollfd)),
		.output = memfd_create("results", MFD_CLOEXEC),
	};
	if (!children->items || !children->stderrs || children->output < 0)
		keep_failure(&children->failure, kvi_fail_errno("can't prepare for a measurement"));
}

void children_start(struct children *children, const struct words *command,
		    const struct words *variables)
{
	struct words environment = {.incomplete = variables->incomplete};

	for (char **variable = environ; *variable; variable++)
		if (!is_launcher_variable(*variable) &&
		    !variable_matches(*variable, job_variables) &&
		    !words_name_variable(variables, *variable))
			words_add(&environment, "%s", *variable);
	words_add_list(&environment, (const char *const *)variables->items);
	keep_failure(&children->failure, words_check(&environment));
	if (!children->failure.status)
		keep_failure(
			&children->failure,
			subprocess_start(&children->items[children->count], command,
					 environment.items ? environment.items : (char *[]){NULL},
					 (int[]){-1, children->output}, SUBPROCESS_ECHOED));
	if (!children->failure.status) {
		children->count++;
		children->running++;
	}
	words_free(&environment);
}

static const char *last_line(char *text, size_t size)
{
	kvi_text_trim(text, size, text);

	const char *newline = strrchr(text, '\n');

	return newline ? newline + 1 : text;
}

static void finish_child(struct children *children, struct subprocess *child)
{
	subprocess_finish(child, clock_now() + TIME_TO_END);
	children->running--;

	const char *said = last_line(child->errors, sizeof(child->errors));
	int ending = child->wait_status;

	if (WIFSIGNALED(ending))
		kvi_failure_set(&children->failure, -ECHILD, "a process died: %s",
				strsignal(WTERMSIG(ending)));
	else if (WEXITSTATUS(ending))
		kvi_failure_set(&children->failure, -ECHILD, "exit status %d%s%s",
				WEXITSTATUS(ending), *said ? ", after " : "", said);
}

/* The end of a pipe announces an exit, so nothing wakes up during a measurement to look for one. */
void children_wait(struct children *children, uint64_t deadline)
{
	while (children->running && clock_now() < deadline) {
		for (int i = 0; i < children->count; i++)
			children->stderrs[i] =
				(struct pollfd){children->items[i].errors_fd, POLLIN, 0};
		poll(children->stderrs, children->count, milliseconds_until(deadline));
		for (int i = 0; i < children->count; i++) {
			struct subprocess *child = &children->items[i];

			if (child->pid && !subprocess_read_errors(child) &&
			    (child->errors_fd < 0 || subprocess_reap(child)))
				finish_child(children, child);
		}
	}
}

static char *read_whole(int fd)
{
	off_t size = lseek(fd, 0, SEEK_END);
	char *text = size < 0 ? NULL : calloc(size + 1, 1);

	if (text && pread(fd, text, size, 0) != size) {
		free(text);
		return NULL;
	}
	return text;
}

char *children_finish(struct children *children)
{
	for (int i = 0; i < children->count; i++)
		subprocess_stop(&children->items[i]);
	for (int i = 0; i < children->count; i++)
		if (children->items[i].pid)
			finish_child(children, &children->items[i]);

	char *output = read_whole(children->output);

	close_fd(&children->output);
	free(children->items);
	free(children->stderrs);
	return output;
}
