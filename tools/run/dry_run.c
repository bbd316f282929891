/* Prints what a launch would do. It starts nothing, and looks no host up. */
#include "bootstrap.h"
#include "environment.h"
#include "support/command.h"
#include "support/settings.h"
#include "sync.h"

static void print_quoted(const char *word)
{
	static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
				    "0123456789_-+.,:/@%=";

	if (*word && !word[strspn(word, plain)]) {
		fputs(word, stdout);
		return;
	}
	putchar('\'');
	for (; *word; word++) {
		if (*word == '\'')
			fputs("'\\''", stdout);
		else
			putchar(*word);
	}
	putchar('\'');
}

/* Ends the line, and frees the words. */
static int print_words(struct words *words)
{
	int status = words_check(words);

	for (size_t i = 0; i < words->count; i++) {
		putchar(' ');
		print_quoted(words->items[i]);
	}
	putchar('\n');
	words_free(words);
	return status;
}

static int print_hosts(const struct job *job)
{
	const struct plan *plan = job->plan;
	struct words words = {0};

	fputs("# directory:", stdout);
	add_remote_directory(&words, plan);
	int status = print_words(&words);

	fputs("# forwarded:", stdout);
	add_forwarded_variables(&words, plan, true);
	for (size_t i = 0; i < words.count; i++)
		words.items[i][strcspn(words.items[i], "=")] = '\0';
	status = print_words(&words) ? -ENOMEM : status;

	for (int i = site_is_local(job->sites); i < job->site_count && !status; i++) {
		if (plan->sync_dir) {
			fputs("# copy:", stdout);
			sync_add_command(&words, plan, job->sites[i].host);
			status = print_words(&words);
		}
		fputs("# start:", stdout);
		bootstrap_add_command(&words, plan->launcher, job->sites[i].host);
		status = print_words(&words) ? -ENOMEM : status;
	}
	return status;
}

static void add_option_variables(struct words *variables)
{
	const struct option_doc *doc;

	for (size_t row = 0; (doc = kvi_option_doc(row)); row++) {
		struct phrase name = option_variable(doc->name);

		if (getenv(name.text) && !is_listed(launcher_options, doc->name))
			words_add(variables, "%s=%s", name.text, getenv(name.text));
	}
}

static int print_process(const struct job *job, const struct process *process)
{
	const struct site *site = process->site;
	struct words variables = {0}, command = {0};

	if (site->host)
		printf("[%s on %s]", process->name, host_text(site->host).text);
	else
		printf("[%s]", process->name);

	add_option_variables(&variables);
	add_process_variables(&variables, job, process);
	for (size_t i = 0; i < variables.count; i++) {
		char *name = variables.items[i], *equals = strchr(name, '=');

		if (!equals)
			continue;
		*equals = '\0';
		if (strcmp(name, TOKEN_VARIABLE) != 0) {
			printf(" %s=", name);
			print_quoted(equals + 1);
		}
	}
	command.incomplete = variables.incomplete;
	words_free(&variables);
	add_process_command(&command, job, process, "kvlane");
	return print_words(&command);
}

static int print_job(struct job *job)
{
	const struct plan *plan = job->plan;
	bool local = plan->launcher == LAUNCHER_LOCAL;
	const char *unknown = local ? "127.0.0.1" : "ADDRESS";
	int status = local ? 0 : print_hosts(job);

	struct endpoint *scheduler = &job->endpoints[ENDPOINT_SCHEDULER];
	struct endpoint *store = &job->endpoints[ENDPOINT_TORCH_STORE];

	kvi_text_copy(scheduler->host, HOST_MAX,
		      plan->scheduler.host[0] ? plan->scheduler.host : unknown);
	snprintf(scheduler->port, sizeof(scheduler->port), plan->scheduler.port ? "%u" : "PORT",
		 plan->scheduler.port);
	kvi_text_copy(store->host, HOST_MAX, local ? scheduler->host : "ADDRESS2");
	kvi_text_copy(store->port, sizeof(store->port), "PORT2");
	job_number_workers(job);
	for (int i = 0; i < job->count && !status; i++)
		status = print_process(job, &job->processes[i]);
	return !status && fflush(stdout) ? kvi_fail_errno("can't write the plan") : status;
}

int launch_dry_run(const struct plan *plan)
{
	struct job job;
	int status = job_init(&job, plan, 1) || print_job(&job) ? runtime_error(plan->program)
								: EXIT_SUCCESS;

	job_destroy(&job);
	return status;
}
