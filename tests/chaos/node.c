/* A node's process: it works or serves, and reports how that ended. */
#include <glob.h>

#include "chaos.h"

int first_port_of(int index)
{
	return 7000 + 10 * index;
}

/* One guest may be a trial ahead of the other. */
int scheduler_port(const struct plan *plan)
{
	return 9000 + (int)(plan->seed % 1000);
}

bool node_is_victim(const struct trial *trial, const struct process *process)
{
	const struct plan *plan = &trial->plan;

	for (int i = 0; i < plan->node_count; i++)
		if (plan->nodes[i].role == process->plan.role &&
		    plan->nodes[i].rank == process->rank)
			return plan->victims >> i & 1;
	return false;
}

struct report *node_report(const struct process *process)
{
	struct board *board = process->job->shared;

	return &board->reports[process - process->job->processes];
}

static void check_memory_is_returned(void)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char text[512];
	glob_t fds;

	CHECK(maps);
	while (fgets(text, sizeof(text), maps))
		if (strstr(text, "memfd:kvlane"))
			FAIL("shared memory is still mapped after kvl_close: %s", text);
	fclose(maps);
	CHECK_OK(glob("/proc/self/fd/*", 0, NULL, &fds));
	for (size_t i = 0; i < fds.gl_pathc; i++) {
		memset(text, 0, sizeof(text));
		if (readlink(fds.gl_pathv[i], text, sizeof(text) - 1) > 0 &&
		    strstr(text, "memfd:kvlane"))
			FAIL("shared memory is still open after kvl_close");
	}
	globfree(&fds);
}

static void keep_first_error(struct report *report, int status)
{
	if (!status || report->status)
		return;
	report->status = status;
	snprintf(report->error, sizeof(report->error), "%s",
		 is_planted("unnamed-error") ? strerror(-status) : kvl_error());
	dprintf(STDERR_FILENO, "ends with %d: %s\n", status, report->error);
}

static void run_node(struct process *self)
{
	const struct trial *trial = self->argument;
	struct report *report = node_report(self);
	bool is_worker = self->plan.role == KVL_ROLE_WORKER;

	if (self->plan.before_open)
		self->plan.before_open(self);

	int status = job_open_node(trial->job, &self->plan, &self->node);

	report->opened = !status;
	if (!status)
		status = echo_listen(self->node);
	if (!status)
		status = is_worker ? workload_run(self) : kvl_serve(self->node);
	keep_first_error(report, status);
	keep_first_error(report, kvl_close(self->node));
	check_memory_is_returned();
}

struct process *node_spawn(struct trial *trial, int index)
{
	const struct plan *plan = &trial->plan;
	struct node_plan node = index == NEWCOMER
					? (struct node_plan){KVL_ROLE_WORKER, plan->workers, 0}
					: plan->nodes[index];
	struct process_plan process = {.role = node.role, .rank = node.rank, .main = run_node};

	trial->incarnation += node.role == KVL_ROLE_WORKER;
	CHECK(trial->incarnation < MAX_INCARNATIONS);
	if (index != NEWCOMER)
		trial->incarnations[index] = trial->incarnation;
	if (plan->topology == TWO_GUESTS && index != NEWCOMER && node.host != trial->host)
		return NULL;
	if (plan->topology == TWO_NAMESPACES) {
		process.before_open = node.host ? on_second_host : on_first_host;
		if (index != NEWCOMER)
			process.options = formatted("ports=%d-%d", first_port_of(index),
						    first_port_of(index + 1) - 1);
	}

	struct process *spawned = job_spawn(trial->job, &process);

	if (index != NEWCOMER)
		trial->processes[index] = spawned;
	return spawned;
}
