#include <libgen.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sysexits.h>

#include "benchmarks.h"
#include "document.h"
#include "entry.h"
#include "machine.h"
#include "origin.h"
#include "peers.h"
#include "python.h"
#include "run/launch.h"
#include "suite.h"
#include "support/command.h"
#include "support/process.h"
#include "support/settings.h"

#define PROGRAM "kvlane-bench report"

static const char usage[] =
	"Usage: kvlane-bench report [FLAG]...\n"
	"Measures every link, operation and kernel, and writes one HTML page and its JSON.\n"
	"It takes a few minutes. Inside a job it measures between that job's hosts, and\n"
	"worker 0 writes the files. The exit status is 1 if any measurement failed.\n"
	"Drawing needs Python with matplotlib and Jinja2. Without them it writes the JSON,\n"
	"which --from draws on another machine.\n"
	"\n"
	"  -o, --output FILE  the page; default: kvlane-report.html\n"
	"      --json FILE    default: the page's name with .json, or none with --from\n"
	"      --plot FILE    also write the main plot, as SVG\n"
	"      --label TEXT   names this run, on the page and for kvlane-bench compare\n"
	"      --peers        also run MPI, Gloo and the other peers, in turns with kvlane\n"
	"      --only ROW     run only the peers' rows whose ids start so; may be repeated\n"
	"      --quick        take seconds, for rough figures\n"
	"      --skip PART    leave out sizes, collectives, links, scaling or kernels; may be\n"
	"                     repeated\n"
	"      --from FILE    measure nothing, and draw this saved JSON; may be repeated\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane-bench report --peers\n"
	"  kvlane run -n 4 -s 0 -H hosts kvlane-bench report -o cluster.html\n"
	"  kvlane-bench report --from before.json --from after.json --plot speed.svg\n";

static const char *const part_names[PART_COUNT] = {"sizes", "scaling", "kernels", "collectives",
						   "links"};

enum output { JSON, PAGE, PLOT, OUTPUT_COUNT };

struct request {
	struct suite_plan plan;
	const char *paths[OUTPUT_COUNT]; /* NULL for one that isn't wanted */
	char default_json[PATH_MAX];
	const char *label;
	struct words sources;
};

/* ---- Files ---------------------------------------------------------------------------------- */

/* Finding out afterwards would waste minutes. */
static int check_writable(const char *path)
{
	char copy[PATH_MAX];
	struct stat file;
	bool exists = !stat(path, &file);

	snprintf(copy, sizeof(copy), "%s", path);
	if (exists && S_ISDIR(file.st_mode))
		return kvi_fail(-EISDIR, "can't write %s: it is a directory", path);
	return access(exists ? path : dirname(copy), W_OK) ? kvi_fail_errno("can't write %s", path)
							   : 0;
}

static int write_json(const char *path, json_t *run)
{
	FILE *out = fopen(path, "we");

	if (!out)
		return kvi_fail_errno("can't write %s", path);

	bool written = run_write(run, out);

	if (fclose(out) || !written)
		return kvi_fail_errno("can't write %s", path);
	fprintf(stderr, "wrote %s\n", path);
	return 0;
}

/* ---- Drawing -------------------------------------------------------------------------------- */

static bool wants_page(const struct request *request)
{
	return strcmp(request->paths[PAGE], "/dev/null") != 0;
}

static bool wants_drawing(const struct request *request)
{
	return wants_page(request) || request->paths[PLOT];
}

/*
 * Draws the sources, or with none the JSON in `input`. Returns the exit status, which is
 * EX_UNAVAILABLE if this host can't. Whatever went wrong has been said.
 */
static int draw(const struct request *request, int input)
{
	const struct words *sources = &request->sources;
	struct words arguments = {0};
	struct python python;

	if (python_find(&python, wants_drawing(request))) {
		runtime_error(PROGRAM);
		return EX_UNAVAILABLE;
	}
	words_add(&arguments, "report");
	for (size_t i = 0; i < sources->count; i++)
		words_add(&arguments, "--from=%s", sources->items[i]);
	if (!sources->count)
		words_add(&arguments, "--from=/dev/stdin");
	else if (request->paths[JSON])
		words_add(&arguments, "--json=%s", request->paths[JSON]);
	if (wants_page(request))
		words_add(&arguments, "--output=%s", request->paths[PAGE]);
	if (request->paths[PLOT])
		words_add(&arguments, "--plot=%s", request->paths[PLOT]);

	int status = python_run(&python, &arguments, input);

	words_free(&arguments);
	return status < 0 ? runtime_error(PROGRAM) : status;
}

static void advise_on_drawing(const char *json)
{
	fprintf(stderr,
		"Nothing was drawn. Here or on another machine, run `pip install '.[report]'` in\n"
		"kvlane's source, or install python3-matplotlib and python3-jinja2, and then:\n"
		"  " PROGRAM " --from %s\n",
		json);
}

/* The JSON's own path may be one that can't be read back, such as /dev/stdout. */
static int draw_run(const struct request *request, json_t *run)
{
	int fd = memfd_create("report", MFD_CLOEXEC), exit_status;
	FILE *copy = fd < 0 ? NULL : fdopen(fd, "w");

	if (copy && run_write(run, copy)) {
		exit_status = draw(request, fd);
	} else {
		kvi_fail_errno("can't hand the results to Python");
		exit_status = runtime_error(PROGRAM);
	}
	if (copy)
		fclose(copy);
	else
		close_fd(&fd);
	return exit_status;
}

/* A host that can't draw has still done its part, which is to measure. */
static int publish(const struct request *request, json_t *run)
{
	int exit_status = write_json(request->paths[JSON], run) ? runtime_error(PROGRAM) : 0;
	size_t faults = run_count_faults(run);

	if (wants_drawing(request)) {
		int drawn = draw_run(request, run);

		if (drawn != EX_UNAVAILABLE)
			return exit_status ? exit_status : drawn;
		advise_on_drawing(request->paths[JSON]);
	}
	if (!faults)
		return exit_status;
	kvi_error_set("%zu measurement%s failed or gave wrong data; see %s", faults, plural(faults),
		      request->paths[JSON]);
	return runtime_error(PROGRAM);
}

static int draw_saved(const struct request *request)
{
	int exit_status = draw(request, STDIN_FILENO);

	if (exit_status != EX_UNAVAILABLE)
		return exit_status;
	advise_on_drawing(request->sources.items[0]);
	return EXIT_FAILURE;
}

/* ---- Measuring ------------------------------------------------------------------------------ */

struct session {
	const struct request *request;
	json_t *run;
	bool *writes; /* set on worker 0, once there is something to write */
};

static int check_request(const struct request *request)
{
	int status = request->plan.peers ? peers_check(request->plan.self) : 0;

	for (enum output output = JSON; output < OUTPUT_COUNT && !status; output++)
		if (request->paths[output])
			status = check_writable(request->paths[output]);
	return status;
}

static int work(const void *context, struct team *team, bool *verified)
{
	const struct session *session = context;
	int status = team->rank == 0 ? check_request(session->request) : 0;

	(void)verified; /* wrong data is in the run */
	if (status)
		return status;
	*session->writes = team->rank == 0;
	status = suite_run(&session->request->plan, team, session->run);
	if (status)
		run_remark(session->run, "failures", "the rest of the run", "%s", kvl_error());
	return status;
}

/* The launcher's options, which include the token, say nothing about speed. */
static void note_settings(const struct suite_plan *plan, json_t *run)
{
	const struct option_doc *option;

	for (size_t i = 0; (option = kvi_option_doc(i)); i++) {
		const char *value = variable_value(option_variable(option->name).text);

		if (value && !is_listed(launcher_options, option->name))
			json_object_set_new(json_object_get(run, "options"), option->name,
					    string_of(value));
	}
	json_object_set_new(run, "quick", json_boolean(plan->quick));
	for (enum part part = 0; part < PART_COUNT; part++)
		if (plan->skipped[part])
			run_remark(run, "omissions", part_names[part], "left out with --skip");
}

static int measure_and_publish(struct request *request)
{
	bool writes = false;
	struct session session = {request, .writes = &writes};

	request->plan.self = find_self();
	if (!request->plan.self)
		return runtime_error(PROGRAM);
	session.run = run_new(request->label);
	if (!session.run) {
		kvi_error_set("out of memory for the results");
		return runtime_error(PROGRAM);
	}
	note_settings(&request->plan, session.run);

	int exit_status = bench_join_job(&(struct bench_job){.work = work, .context = &session});

	if (writes && publish(request, session.run))
		exit_status = EXIT_FAILURE;
	json_decref(session.run);
	return exit_status;
}

/* ---- The command line ----------------------------------------------------------------------- */

static int take_word(void *words, const char *name, const char *value)
{
	(void)name;
	words_add(words, "%s", value);
	return words_check(words);
}

static int take_skip(void *skipped, const char *name, const char *value)
{
	for (enum part part = 0; part < PART_COUNT; part++) {
		if (!strcmp(value, part_names[part])) {
			((bool *)skipped)[part] = true;
			return 0;
		}
	}
	return kvi_fail(-EINVAL,
			"%s is '%s'; it must be sizes, collectives, links, scaling or kernels",
			name, value);
}

static bool same_file(const char *a, const char *b)
{
	struct stat first, second;

	if (!a || !b)
		return false;
	if (stat(a, &first) || stat(b, &second))
		return !strcmp(a, b);
	return S_ISREG(first.st_mode) && first.st_dev == second.st_dev &&
	       first.st_ino == second.st_ino;
}

static int check_paths_differ(const struct request *request)
{
	for (enum output output = JSON; output < OUTPUT_COUNT; output++) {
		const char *path = request->paths[output];
		bool clash = false;

		for (enum output other = JSON; other < output; other++)
			clash |= same_file(path, request->paths[other]);
		for (size_t i = 0; i < request->sources.count; i++)
			clash |= same_file(path, request->sources.items[i]);
		if (clash)
			return kvi_fail(-EINVAL, "%s is named twice, and would be overwritten",
					path);
	}
	return 0;
}

static void name_json_after_page(struct request *request)
{
	const char *page = request->paths[PAGE], *dot = strrchr(page, '.');
	bool has_suffix = dot && (!strcasecmp(dot, ".html") || !strcasecmp(dot, ".htm"));

	snprintf(request->default_json, sizeof(request->default_json), "%.*s.json",
		 (int)(has_suffix ? (size_t)(dot - page) : strlen(page)), page);
	request->paths[JSON] = request->default_json;
}

static int read_flags(struct request *request, int argc, char **argv)
{
	struct suite_plan *plan = &request->plan;
	const struct flag flags[] = {
		{"output", 'o', .text = &request->paths[PAGE]},
		{"json", .text = &request->paths[JSON]},
		{"plot", .text = &request->paths[PLOT]},
		LABEL_FLAG(request->label),
		{"peers", .given = &plan->peers},
		{"only", .take = take_word, .context = &plan->rows},
		{"quick", .given = &plan->quick},
		{"skip", .take = take_skip, .context = plan->skipped},
		{"from", .take = take_word, .context = &request->sources},
		{0},
	};

	command_parse(&(struct command){PROGRAM, usage, .flags = flags}, argc, argv);
	if (plan->rows.count) {
		plan->peers = true;
		for (int part = 0; part < PART_COUNT; part++)
			plan->skipped[part] = true;
	}
	if (request->sources.count && (plan->peers || plan->quick || request->label ||
				       memchr(plan->skipped, true, sizeof(plan->skipped))))
		return kvi_fail(-EINVAL, "--from measures nothing, so it takes no --peers, --only, "
					 "--quick, --skip or --label");
	if (!request->sources.count && !request->paths[JSON])
		name_json_after_page(request);
	return check_paths_differ(request);
}

int bench_report(int argc, char **argv)
{
	struct request request = {.paths[PAGE] = "kvlane-report.html"};
	int exit_status;

	if (argc == 2 && !strcmp(argv[1], DESCRIBE_HOST_FLAG))
		return machine_describe() ? runtime_error(PROGRAM) : EXIT_SUCCESS;
	fill_standard_fds();
	if (read_flags(&request, argc, argv))
		exit_status = usage_error(PROGRAM);
	else if (request.sources.count)
		exit_status = draw_saved(&request);
	else
		exit_status = measure_and_publish(&request);
	words_free(&request.sources);
	words_free(&request.plan.rows);
	return exit_status;
}
