#include <poll.h>
#include <sodium.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "commands.h"
#include "connect.h"
#include "flags.h"
#include "snapshot.h"

static const char program[] = "kvlane status";
static const char usage[] =
	"Usage: kvlane status [FLAG]...\n"
	"Shows a running job: its nodes and links, the slowest worker, and who waits for whom.\n"
	"With no flags it finds your job whose scheduler is on this host.\n"
	"\n"
	"      --watch            show it again every second, with rates, until the job ends\n"
	"      --json             one object a line, in place of the tables\n"
	"      --links            list every link, however many there are\n"
	"      --pid PID          of the scheduler, if you have several jobs here\n"
	"      --timeout SECONDS  how long to wait for the nodes' answers (default 2)\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane status --watch\n"
	"  kvlane status --scheduler node0:9091 --token-file job.token --json\n";

enum { MAX_OPTIONS = 64 };

struct arguments {
	bool watch, json, links, help;
	int pid, timeout;
};

/* Of the library's options, only those that lead to the scheduler mean anything here. */
static void list_other_options(const char *others[MAX_OPTIONS])
{
	const struct option_doc *option;
	size_t count = 0;

	for (size_t i = 0; count + 1 < MAX_OPTIONS && (option = kvi_option_doc(i)); i++)
		if (strcmp(option->name, "scheduler") != 0 &&
		    strcmp(option->name, "rendezvous") != 0 &&
		    strcmp(option->name, "token_file") != 0 && strcmp(option->name, "auth") != 0)
			others[count++] = option->name;
	others[count] = NULL;
}

static uint64_t deadline_of(const struct arguments *arguments)
{
	return clock_now() + (uint64_t)arguments->timeout * SECOND;
}

static int ask(struct job_address *job, const struct arguments *arguments,
	       struct snapshot *snapshot)
{
	int fd = job_connect(job, deadline_of(arguments));
	int status = fd < 0 ? fd : snapshot_take(snapshot, fd, deadline_of(arguments));

	if (fd < 0 || !status)
		return status;
	if (status == -ETIMEDOUT)
		return kvi_fail(status, "%s hasn't answered in %d s (--timeout); is it stopped?",
				job->scheduler.text, arguments->timeout);
	if (status == -ECONNRESET)
		return kvi_fail(status, "the job has ended");
	return kvi_fail(status, "%s: %s", job->scheduler.text, kvl_error());
}

static int show(struct job_address *job, const struct arguments *arguments,
		struct snapshot *earlier)
{
	struct snapshot snapshot;
	int status = ask(job, arguments, &snapshot);

	if (status)
		return status;
	if (arguments->watch && !arguments->json) {
		status = snapshot_since(&snapshot, earlier);
		fputs(isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "\n", stdout);
	}
	if (arguments->json)
		status = snapshot_print_json(&snapshot, stdout);
	else if (!status)
		snapshot_print_table(&snapshot, arguments->links, stdout);
	snapshot_destroy(&snapshot);
	if (!status && fflush(stdout))
		return kvi_fail_errno("can't write");
	return status;
}

static int watch(struct job_address *job, const struct arguments *arguments)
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

int command_status(int argc, char **argv)
{
	struct arguments arguments = {.timeout = 2};
	const struct flag flags[] = {
		{"watch", .given = &arguments.watch},
		{"json", .given = &arguments.json},
		{"links", .given = &arguments.links},
		{"pid", .number = &arguments.pid, .low = 1, .high = INT_MAX},
		{"timeout", .number = &arguments.timeout, .low = 1, .high = 3600},
		{"help", 'h', .given = &arguments.help},
		{0},
	};
	const char *excluded[MAX_OPTIONS];
	struct job_address job;

	list_other_options(excluded);

	int status = flags_parse_all(argc, argv, flags, excluded);

	if (arguments.help)
		return flags_help(usage, excluded);
	if (status)
		return usage_error(program);
	status = sodium_init() < 0 ? kvi_fail(-EIO, "libsodium can't start")
				   : job_find(&job, arguments.pid, deadline_of(&arguments));
	if (!status)
		status = arguments.watch ? watch(&job, &arguments) : show(&job, &arguments, NULL);
	return status ? runtime_error(program) : EXIT_SUCCESS;
}
