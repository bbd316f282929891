#include <libgen.h>
#include <sys/stat.h>

#include "benchmarks.h"
#include "document.h"
#include "entry.h"
#include "page.h"
#include "peers.h"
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
	"\n"
	"  -o, --output FILE  the page; default: kvlane-report.html\n"
	"      --json FILE    default: the page's name with .json, or none with --from\n"
	"      --plot FILE    also write the main plot, as SVG\n"
	"      --peers        also run MPI, Gloo and the other peers, in turns with kvlane\n"
	"      --only ROW     run only the peers' rows whose ids start so; may be repeated\n"
	"      --quick        take seconds, for rough figures\n"
	"      --skip PART    leave out sizes, scaling or kernels; may be repeated\n"
	"      --from FILE    measure nothing, and draw this saved JSON; may be repeated\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane-bench report --peers\n"
	"  kvlane run -n 4 -s 0 -H hosts kvlane-bench report -o cluster.html\n"
	"  kvlane-bench report --from before.json --from after.json --plot speed.svg\n";

static const char *const part_names[PART_COUNT] = {"sizes", "scaling", "kernels"};

enum output { JSON, PAGE, PLOT, OUTPUT_COUNT };

struct request {
	struct suite_plan plan;
	const char *paths[OUTPUT_COUNT]; /* NULL for one that isn't wanted */
	char default_json[PATH_MAX];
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

static void draw_json(FILE *out, json_t *runs)
{
	json_t *document = document_of(runs);

	json_dumpf(document, out, JSON_INDENT(1) | JSON_REAL_PRECISION(9));
	fputc('\n', out);
	json_decref(document);
}

static int write_output(enum output output, const char *path, json_t *runs)
{
	static void (*const draw[])(FILE *, json_t *) = {draw_json, draw_page, draw_main_plot};

	if (output == PLOT && !has_main_plot(runs))
		return kvi_fail(-ENODATA, "there are no pushpull figures for %s", path);
	FILE *out = fopen(path, "we");

	if (!out)
		return kvi_fail_errno("can't write %s", path);
	draw[output](out, runs);
	bool failed = ferror(out);

	if (fclose(out) || failed)
		return kvi_fail_errno("can't write %s", path);
	fprintf(stderr, "wrote %s\n", path);
	return 0;
}

static int publish(const struct request *request, json_t *runs)
{
	size_t faults = runs_count_faults(runs);
	int exit_status = EXIT_SUCCESS;

	for (enum output output = JSON; output < OUTPUT_COUNT; output++)
		if (request->paths[output] && write_output(output, request->paths[output], runs))
			exit_status = runtime_error(PROGRAM);
	if (!faults)
		return exit_status;
	kvi_error_set("%zu measurement%s failed or gave wrong data; see the top of the page",
		      faults, plural(faults));
	return runtime_error(PROGRAM);
}

/* ---- Measuring ------------------------------------------------------------------------------ */

struct session {
	const struct request *request;
	struct machine machine;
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
	status = suite_run(&session->request->plan, &session->machine, team, session->run);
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

static int measure_and_publish(struct request *request, json_t *runs)
{
	bool writes = false;
	struct session session = {request, .run = run_new(), .writes = &writes};

	request->plan.self = find_self();
	fill_standard_fds();
	if (json_array_append_new(runs, session.run)) {
		kvi_error_set("out of memory for the results");
		return runtime_error(PROGRAM);
	}
	if (!request->plan.self || machine_describe(&session.machine))
		return runtime_error(PROGRAM);
	note_settings(&request->plan, session.run);

	int exit_status = bench_join_job(&(struct bench_job){.work = work, .context = &session});

	json_decref(session.machine.facts);
	return writes && publish(request, runs) ? EXIT_FAILURE : exit_status;
}

static int load_and_publish(const struct request *request, json_t *runs)
{
	for (size_t i = 0; i < request->sources.count; i++)
		if (runs_load(runs, request->sources.items[i]))
			return runtime_error(PROGRAM);
	return publish(request, runs);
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
	return kvi_fail(-EINVAL, "%s is '%s'; it must be sizes, scaling or kernels", name, value);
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
	if (request->sources.count &&
	    (plan->peers || plan->quick || memchr(plan->skipped, true, sizeof(plan->skipped))))
		return kvi_fail(-EINVAL, "--from measures nothing, so it takes no --peers, --only, "
					 "--quick or --skip");
	if (!request->sources.count && !request->paths[JSON])
		name_json_after_page(request);
	return check_paths_differ(request);
}

int bench_report(int argc, char **argv)
{
	struct request request = {.paths[PAGE] = "kvlane-report.html"};
	int status = read_flags(&request, argc, argv), exit_status;
	json_t *runs = json_array();

	if (status)
		exit_status = usage_error(PROGRAM);
	else if (request.sources.count)
		exit_status = load_and_publish(&request, runs);
	else
		exit_status = measure_and_publish(&request, runs);
	json_decref(runs);
	words_free(&request.sources);
	words_free(&request.plan.rows);
	return exit_status;
}
