/* kvlane-bench compare: its flags. The page flags a slower run too, so the work is in Python. */
#include "benchmarks.h"
#include "python.h"
#include "support/command.h"
#include "support/process.h"

#define PROGRAM "kvlane-bench compare"
#define MAX_THRESHOLD 1e6

static const char usage[] =
	"Usage: " PROGRAM " [FLAG]... OLD NEW\n"
	"Prints NEW's speed over OLD's for each figure that both have, and names the others.\n"
	"Each is a report's JSON, or what any benchmarks printed with --json.\n"
	"The exit status is 1 if NEW is slower beyond the threshold or has a failure, and 2\n"
	"if a file is bad or they have nothing in common. It needs Python, but no package.\n"
	"\n"
	"      --threshold FACTOR  how many times slower a figure may be; default: 1.5\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane-bench pushpull --label before --json >before.json\n"
	"  " PROGRAM " before.json after.json\n"
	"  " PROGRAM " --threshold 1.1 last-week.json kvlane-report.json\n";

static int take_threshold(void *arguments, const char *name, const char *value)
{
	char *end;
	double factor = strtod(value, &end);

	if (*end || !(factor >= 1 && factor <= MAX_THRESHOLD))
		return kvi_fail(
			-EINVAL,
			"%s is '%s'; it must be a factor of 1 or more, such as 1.1 for 10%%", name,
			value);
	words_add(arguments, "--threshold=%.15g", factor);
	return 0;
}

int bench_compare(int argc, char **argv)
{
	static const char *const no_options[] = {NULL};
	const char *paths[2] = {NULL};
	struct words arguments = {0};
	struct python python;
	const struct flag flags[] = {
		{"threshold", .take = take_threshold, .context = &arguments},
		{0},
	};
	int status;

	words_add(&arguments, "compare");
	command_parse(&(struct command){PROGRAM, usage, flags, .only_options = no_options,
					.operands = paths, .operand_count = ARRAY_SIZE(paths)},
		      argc, argv);
	fill_standard_fds();
	words_add_all(&arguments, "--", paths[0], paths[1]);
	if (!paths[1])
		status = kvi_fail(-EINVAL, "it needs two files, OLD and NEW");
	else if (!(status = python_find(&python, false)))
		status = python_run(&python, &arguments, STDIN_FILENO);
	words_free(&arguments);
	return status < 0 ? usage_error(PROGRAM) : status;
}
