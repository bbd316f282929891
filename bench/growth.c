/* `kvlane-bench growth`: the pauses and the memory of a table that gets only new ids. */
#include "benchmarks.h"
#include "entry.h"
#include "growth_workload.h"
#include "origin.h"
#include "support/command.h"

#define COMMAND "kvlane-bench growth"
#define MAX_BATCH_BYTES (64 * MiB)

enum { MAX_ROWS = 2000000000, MAX_WIDTH = 65536, MAX_BATCH = 1 << 20, MAX_STEPS = 10000000 };

static const char usage[] =
	"Usage: kvlane-bench growth [FLAG]...\n"
	"Pushes only new ids to a sync f32 table, times every push, follows the servers' resident\n"
	"memory, and checks the data. Starts its own job on this machine, unless it is run inside "
	"one.\n"
	"\n"
	"  -n, --num-workers W     default: 2\n"
	"  -s, --num-servers S     default: 1. With 0, worker 0 hosts scheduler and server\n"
	"      --rows N            ids to push; default: 10000000\n"
	"      --width W           elements in a row; default: 16\n"
	"      --batch B           ids in each worker's push; default: 20000\n"
	"      --adagrad           the updater, which has a state as large as a row; default: add\n"
	"      --expire-after N    steps for which a row lives; default: for ever\n"
	"      --json              one object a line\n"
	"      --label TEXT        names this run in the JSON\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane-bench growth -n 1 --rows 50000000\n"
	"  kvlane-bench growth -n 1 --rows 200000000 --expire-after 100\n";

struct settings {
	struct growth_spec spec;
	const char *label;
	bool json;
};

/* What each row takes beyond its values and state. */
static double overhead(const struct growth_spec *spec, uint64_t bytes, uint64_t rows)
{
	return (double)bytes / (double)max_u64(rows, 1) -
	       (double)sizeof(float) * spec->width * (1 + spec->adagrad);
}

static double worst_ratio(const struct growth *result)
{
	return (double)result->worst / (double)result->push.median;
}

#define ROW "%12s %12s %12s %10s %10s\n"

static int print_table(const struct growth_spec *spec, const struct team *team,
		       const struct growth *result)
{
	team_print_heading(team, "growth",
			   phrase_of("%d x f32 a row%s, batches of %d", spec->width,
				     spec->adagrad ? " and Adagrad's state" : "", spec->batch)
				   .text);
	puts("Memory is what the servers have gained. The last two columns are its bytes for each "
	     "row,\nbeyond values and state.");
	printf(ROW, "ids pushed", "rows", "memory", "now", "at peak");
	for (size_t i = 0; i < result->mark_count; i++) {
		const struct growth_mark *mark = &result->marks[i];

		printf(ROW, phrase_of("%" PRIu64, mark->pushed).text,
		       phrase_of("%" PRIu64, mark->rows).text,
		       phrase_of("%.1f MiB", (double)mark->memory.resident / MiB).text,
		       phrase_of("%.1f", overhead(spec, mark->memory.resident, mark->rows)).text,
		       phrase_of("%.1f", overhead(spec, mark->memory.peak, mark->rows)).text);
	}
	printf("%" PRIu64 " pushes: median %s, p99 %s, worst %s, which is %.1f times the median; "
	       "data %s\n",
	       result->steps, format_time(result->push.median).text,
	       format_tail(result->push.p99, result->steps).text, format_time(result->worst).text,
	       worst_ratio(result), result->verified ? "ok" : "WRONG");
	return flush_output();
}

static json_t *marks_json(const struct growth_spec *spec, const struct growth *result)
{
	json_t *marks = json_array();

	for (size_t i = 0; i < result->mark_count && marks; i++) {
		const struct growth_mark *mark = &result->marks[i];
		/* clang-format off */
		json_t *object = json_pack("{sI sI sI sI sf sf}",
			"pushed", (json_int_t)mark->pushed,
			"rows", (json_int_t)mark->rows,
			"resident_bytes", (json_int_t)mark->memory.resident,
			"peak_bytes", (json_int_t)mark->memory.peak,
			"row_overhead", overhead(spec, mark->memory.resident, mark->rows),
			"peak_row_overhead", overhead(spec, mark->memory.peak, mark->rows));
		/* clang-format on */

		if (json_array_append_new(marks, object)) {
			json_decref(marks);
			marks = NULL;
		}
	}
	return marks;
}

static int print_json(const struct settings *settings, const struct team *team,
		      const struct growth *result)
{
	const struct growth_spec *spec = &settings->spec;
	/* clang-format off */
	json_t *object = json_pack("{ss ss si si si sb si si si sI sf so sf sf so sb sb}",
		"benchmark", "growth",
		"transport", team->transport,
		"rows", spec->rows,
		"width", spec->width,
		"batch", spec->batch,
		"adagrad", spec->adagrad,
		"expire_after", spec->expire_after,
		"workers", team->workers,
		"servers", team->servers,
		"rounds", (json_int_t)result->steps,
		"median_us", in_microseconds(result->push.median),
		"tail_us", tail_json(result->push.p99, result->steps),
		"worst_us", in_microseconds(result->worst),
		"worst_ratio", worst_ratio(result),
		"marks", marks_json(spec, result),
		"verified", result->verified,
		"emulated", team->emulated);
	/* clang-format on */
	return print_json_line(with_origin(object, settings->label));
}

static int run(const void *context, struct team *team, bool *verified)
{
	const struct settings *settings = context;
	struct growth result = {0};
	int status = growth_measure(team, &settings->spec, &result);

	if (status)
		return status;
	*verified = result.verified;
	if (team->rank != 0)
		return 0;
	return settings->json ? print_json(settings, team, &result)
			      : print_table(&settings->spec, team, &result);
}

int bench_growth(int argc, char **argv)
{
	struct settings settings = {.spec = {.rows = 10000000, .width = 16, .batch = 20000}};
	struct growth_spec *spec = &settings.spec;
	struct bench_job job = {-1, -1, run, .context = &settings, .answer = resident_tell};
	const struct flag flags[] = {
		JOB_FLAGS(job),
		{"rows", .number = &spec->rows, .low = 1, .high = MAX_ROWS},
		{"width", .number = &spec->width, .low = 1, .high = MAX_WIDTH},
		{"batch", .number = &spec->batch, .low = 1, .high = MAX_BATCH},
		{"adagrad", .given = &spec->adagrad},
		{"expire-after", .number = &spec->expire_after, .low = 1, .high = MAX_STEPS},
		{"json", .given = &settings.json},
		LABEL_FLAG(settings.label),
		{0},
	};

	command_parse(&(struct command){COMMAND, usage, .flags = flags}, argc, argv);
	if (sizeof(float) * spec->width * spec->batch > MAX_BATCH_BYTES)
		kvi_error_set("--batch rows of --width elements must be at most %s",
			      format_size(MAX_BATCH_BYTES).text);
	else if (spec->rows / spec->batch > MAX_STEPS)
		kvi_error_set("--rows must be at most %d times --batch", MAX_STEPS);
	else
		return bench_enter_job(&job, COMMAND, argv);
	return usage_error(COMMAND);
}
