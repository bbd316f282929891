#include <fcntl.h>

#include "commands.h"
#include "grace.h"
#include "support/command.h"
#include "support/process.h"

static const char usage[] =
	"Usage: kvlane scheduler [FLAG]...\n"
	"   or: kvlane server [FLAG]...\n"
	"Serves one job in that role, and exits when it ends: with 0, or 1 if it failed.\n"
	"The job is described by flags, or by KVLANE_* or DMLC_* variables.\n"
	"\n"
	"      --ready-fd FD    write a newline there, and close it, once all have joined\n"
	"      --grace SECONDS  how long to serve a running job after TERM, USR1 or USR2,\n"
	"                       so that its workers can save; default 30, 0 is no limit\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane scheduler --scheduler node0:9091 --workers 8 --servers 2\n"
	"  kvlane server --scheduler node0:9091 --workers 8 --servers 2 --lanes 4\n";

static const char *const excluded[] = {"role", "observer", NULL};

static int check_settings(const char *role, int ready_fd)
{
	struct options options;

	if (ready_fd >= 0 && fcntl(ready_fd, F_GETFD) < 0)
		return kvi_fail_errno("--ready-fd %d", ready_fd);
	/* Any warnings are left to kvl_open. */
	return kvi_options_load(&options, (const char *[]){role, "log=off", NULL});
}

int command_serve(int argc, char **argv)
{
	static struct phrase program; /* the thread that watches for signals outlives this call */
	struct phrase role = phrase_of("role=%s", argv[0]);
	uint64_t grace = DEFAULT_GRACE;
	int ready_fd = -1;
	const struct flag flags[] = {
		{"ready-fd", .number = &ready_fd, .high = INT_MAX},
		{"grace", .nanoseconds = &grace},
		{0},
	};
	kvl_node *node;

	program = phrase_of("kvlane %s", argv[0]);
	command_parse(&(struct command){program.text, usage, flags, .without_options = excluded},
		      argc, argv);
	if (check_settings(role.text, ready_fd))
		return usage_error(program.text);
	if (grace_watch(program.text, grace) || kvl_open(&node, (const char *[]){role.text, NULL}))
		return runtime_error(program.text);
	grace_note_job_started();
	if (ready_fd >= 0) {
		dprintf(ready_fd, "\n");
		close(ready_fd);
	}
	return close_and_report(node, kvl_serve(node), program.text);
}
