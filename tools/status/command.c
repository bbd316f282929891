#include <poll.h>

#include "commands.h"
#include "snapshot.h"
#include "support/command.h"

static const char program[] = "kvlane status";
static const char usage[] =
	"Usage: kvlane status [FLAG]...\n"
	"Shows a running job: its nodes and links, the slowest worker, and who waits for whom.\n"
	"With no flags it finds your job or store whose scheduler is on this host.\n"
	"\n"
	"      --watch            show it again every second, with rates, until the job ends\n"
	"      --json             one object a line, in place of the tables\n"
	"      --links            list every link, however many there are\n"
	"      --pid PID          of the scheduler, if you have several jobs here\n"
	"      --store HOST:PORT  show that store, by its token as a client finds that\n"
	"      --timeout SECONDS  how long to wait for the nodes' answers (default 2)\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane status --watch\n"
	"  kvlane status --scheduler node0:9091 --token-file job.token --json\n"
	"  kvlane status --store $KVL_STORE\n";

/* Of the library's options, only those that lead to the scheduler mean anything here. */
static const char *const options[] = {"scheduler", "rendezvous", "token_file", "auth", NULL};
static const char *const store_options[] = {"token_file", "auth", NULL};

struct arguments {
	bool watch, json, links;
};

static int show(struct inspector *job, const struct arguments *arguments, struct snapshot *earlier)
{
	struct snapshot snapshot;
	int status = snapshot_take(&snapshot, job);

	if (status)
		return status;
	if (arguments->watch && !arguments->json) {
		status = snapshot_since(&snapshot, earlier);
		fputs(isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "\n", stdout);
	}
	if (arguments->json)
		status = snapshot_print_json(&snapshot);
	else if (!status)
		snapshot_print_table(&snapshot, arguments->links);
	snapshot_destroy(&snapshot);
	if (!status && fflush(stdout))
		return kvi_fail_errno("can't write");
	return status;
}

static int watch(struct inspector *job, const struct arguments *arguments)
{
	struct snapshot earlier = {0};
	int status = show(job, arguments, &earlier);
	bool seen = !status;

	while (!status) {
		poll(NULL, 0, 1000);
		status = show(job, arguments, &earlier);
	}
	snapshot_destroy(&earlier);
	return seen && (status == -ECONNRESET || status == -ECONNREFUSED) ? 0 : status;
}

static bool asks_for_store(char **words)
{
	while (*words && strcmp(*words, "--store") != 0 && strncmp(*words, "--store=", 8) != 0)
		words++;
	return *words;
}

int command_status(int argc, char **argv)
{
	struct arguments arguments = {0};
	int pid = 0, timeout = 2;
	bool for_store = asks_for_store(argv);
	const char *store = NULL;
	const struct flag flags[] = {
		{"watch", .given = &arguments.watch},
		{"json", .given = &arguments.json},
		{"links", .given = &arguments.links},
		{"pid", .number = &pid, .low = 1, .high = INT_MAX},
		{"store", .text = &store},
		{"timeout", .number = &timeout, .low = 1, .high = 3600},
		{0},
	};
	struct inspector job;

	command_parse(&(struct command){program, usage, flags,
					.only_options = for_store ? store_options : options,
					.for_store = for_store},
		      argc, argv);

	int status = store ? inspector_find_store(&job, store, timeout)
			   : inspector_find(&job, pid, timeout);

	if (!status)
		status = arguments.watch ? watch(&job, &arguments) : show(&job, &arguments, NULL);
	return status ? runtime_error(program) : EXIT_SUCCESS;
}
