#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/options.h"
#include "commands.h"
#include "flags.h"
#include "grace.h"
#include "run/process.h"
#include "serve.h"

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
	static char program[32]; /* the thread that watches for signals outlives this call */
	char role[32];
	uint64_t grace = DEFAULT_GRACE;
	int ready_fd = -1;
	bool help = false;
	const struct flag flags[] = {
		{"ready-fd", .number = &ready_fd, .high = INT_MAX},
		{"grace", .take = flags_take_seconds, .context = &grace},
		{"help", 'h', .given = &help},
		{0},
	};
	kvl_node *node;

	snprintf(program, sizeof(program), "kvlane %s", argv[0]);
	snprintf(role, sizeof(role), "role=%s", argv[0]);
	int status = flags_parse_all(argc, argv, flags, excluded);
	if (help)
		return flags_help(usage, excluded);
	if (status || check_settings(role, ready_fd))
		return usage_error(program);

	if (grace_watch(program, grace) || kvl_open(&node, (const char *[]){role, NULL}))
		return runtime_error(program);
	grace_note_job_started();
	if (ready_fd >= 0) {
		dprintf(ready_fd, "\n");
		close(ready_fd);
	}
	return serve_and_close(node, program);
}
