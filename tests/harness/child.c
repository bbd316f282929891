/* The life of one of a job's processes, from the fork on. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "internal.h"

enum { MAX_OPTIONS = 48 };

struct option_list {
	char text[4096];
	const char *words[MAX_OPTIONS + 1];
	size_t count;
};

const char *role_name(enum kvl_role role)
{
	if (role == KVL_ROLE_SCHEDULER)
		return "scheduler";
	return role == KVL_ROLE_SERVER ? "server" : "worker";
}

static const char **find_option(struct option_list *list, const char *name)
{
	size_t length = strcspn(name, "=");

	for (const char **word = list->words; *word; word++)
		if (strcspn(*word, "=") == length && strncmp(*word, name, length) == 0)
			return word;
	return NULL;
}

static void add_option(struct option_list *list, const char *word)
{
	const char **earlier = find_option(list, word + (*word == '-'));

	if (earlier) {
		*earlier = list->words[--list->count];
		list->words[list->count] = NULL;
	}
	CHECK(list->count < MAX_OPTIONS);
	if (*word != '-')
		list->words[list->count++] = word;
}

static void list_options(const struct job *job, const struct process_plan *plan,
			 struct option_list *list)
{
	char *rest;

	*list = (struct option_list){0};
	snprintf(list->text, sizeof(list->text),
		 "role=%s rank=%d scheduler=127.0.0.1:%d workers=%d servers=%d transport=%s "
		 "token=test-job-%d %s %s %s",
		 role_name(plan->role), plan->rank, job->port, job->plan.workers, job->plan.servers,
		 test_transport(), job->port, plan->role == KVL_ROLE_SCHEDULER ? "-rank" : "",
		 job->plan.options ? job->plan.options : "", plan->options ? plan->options : "");
	for (char *word = strtok_r(list->text, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
		add_option(list, word);
}

/* A worker reaches the server in its own process through memory, whatever the transport. */
static void check_transport(kvl_node *node, struct option_list *list, bool joint)
{
	const char **option = find_option(list, "transport");
	const char *wanted = option ? *option + strlen("transport=") : "";

	if (kvl_node_role(node) != KVL_ROLE_WORKER || strcmp(wanted, test_transport()) != 0)
		return;
	for (int server = 0; server < kvl_num_servers(node); server++)
		if (!joint || strcmp(kvl_transport(node, server), "shm") != 0)
			CHECK_CONTAINS(kvl_transport(node, server), wanted);
}

int job_open_node(const struct job *job, const struct process_plan *plan, kvl_node **node)
{
	struct option_list list;

	list_options(job, plan, &list);

	int status = kvl_open(node, list.words);

	if (!status)
		check_transport(*node, &list, !job->plan.servers);
	return status;
}

static void check_status(const char *call, int status, int expected)
{
	if (status)
		dprintf(STDERR_FILENO, "%s returned %d: %s\n", call, status, kvl_error());
	if (expected != ANY_STATUS && (expected == ANY_ERROR ? status >= 0 : status != expected))
		FAIL("%s returned %d, not %d", call, status, expected);
}

static void end_with_parent(pid_t parent)
{
	CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
	CHECK_EQ(getppid(), parent);
}

static void run_node(struct process *self)
{
	const struct process_plan *plan = &self->plan;
	bool is_worker = plan->role == KVL_ROLE_WORKER;
	process_function *body = plan->body || !is_worker ? plan->body : self->job->plan.body;
	pid_t parent = getppid();

	if (plan->before_open) {
		plan->before_open(self);
		end_with_parent(parent); /* a change of user has undone it */
	}
	check_status("kvl_open", job_open_node(self->job, plan, &self->node), plan->open_status);
	if (self->node && body)
		body(self);
	if (!self->node)
		return;
	if (is_worker) {
		check_status("kvl_close", kvl_close(self->node), plan->end_status);
	} else {
		check_status("kvl_serve", kvl_serve(self->node), plan->end_status);
		check_status("kvl_close", kvl_close(self->node), 0);
	}
	self->node = NULL;
}

void child_main(struct process *self)
{
	pid_t parent = self->pid;

	test_leave_runner();
	self->pid = getpid();
	dup2(self->log_fd, STDERR_FILENO);
	end_with_parent(parent);
	jobs_close_descriptors();
	if (self->plan.main)
		self->plan.main(self);
	else
		run_node(self);
	exit(0); /* not _exit: LeakSanitizer checks at exit */
}
