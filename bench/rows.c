/* `kvlane-bench rows`: what a row of a table costs, and how that grows with the table. */
#include "benchmarks.h"
#include "entry.h"
#include "origin.h"
#include "rates.h"
#include "rows_workload.h"
#include "stats.h"
#include "support/command.h"

#define COMMAND "kvlane-bench rows"
#define MAX_BATCH_BYTES (64 * MiB)

enum { SMALL_TABLE = 1000000, LARGE_TABLE = 10000000 };
enum { MAX_ROWS = 1000000000, MAX_WIDTH = 65536, MAX_BATCH = 1 << 20, MAX_ROUNDS = 1000000 };

static const char usage[] =
	"Usage: kvlane-bench rows [FLAG]...\n"
	"Fills an async f32 table, times pushes and pulls of random rows, and checks the data.\n"
	"Starts its own job on this machine, unless it is run inside one.\n"
	"\n"
	"  -n, --num-workers W  default: 2\n"
	"  -s, --num-servers S  default: 1. With 0, worker 0 hosts scheduler and server\n"
	"      --rows N         in the table. Default: 1000000 and 10000000, compared\n"
	"      --width W        elements in a row; default: 16\n"
	"      --batch B        ids in an operation; default: 4096\n"
	"      --rounds R       each of 16 operations on every worker; default: 50\n"
	"      --json           one object a line\n"
	"      --label TEXT     names this run in the JSON\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane-bench rows\n"
	"  kvlane-bench rows --rows 100000 --width 64 -n 4 -s 2 --transport tcp --json\n";

static const char *const op_names[ROWS_OP_COUNT] = {"push", "pull"};

struct settings {
	struct rows_spec spec; /* 0 rows: the small table and then the large one */
	const char *label;
	bool json;
};

#define ROW "%10s %4s %6s %10s %8s %6s"

static void print_heading(const struct rows_spec *spec, const struct team *team)
{
	team_print_heading(
		team, "rows",
		phrase_of("%d x f32 a row, batches of %d", spec->width, spec->batch).text);
	puts("rows/s counts all workers' rows; the ratio is to the first table's cost.");
	rates_print_legend();
	printf(ROW, "rows", "op", "rounds", "rows/s", "ns a row", "ratio");
	rates_print_heading();
}

/* `smaller` is NULL for the first table. */
static int print_result(const struct settings *settings, const struct team *team, enum rows_op op,
			const struct rows_measurement *result,
			const struct rows_measurement *smaller)
{
	const struct rows_spec *spec = &settings->spec;
	double rows = (double)OPS_PER_ROUND * spec->batch * team->workers;
	double cost = (double)result->median[op] / rows, rate = (double)SECOND / cost;
	double ratio = smaller ? (double)result->median[op] / (double)smaller->median[op] : 0;
	const struct rates rates =
		rates_of(OPS_PER_ROUND, sizeof(float) * spec->width * spec->batch,
			 result->median[op], &result->port[op]);

	if (!settings->json) {
		printf(ROW, phrase_of("%d", spec->rows).text, op_names[op],
		       phrase_of("%d", spec->rounds).text, phrase_of("%.0f", rate).text,
		       phrase_of("%.1f", cost).text,
		       smaller ? phrase_of("%.2fx", ratio).text : "-");
		return rates_print(&rates, result->verified);
	}
	/* clang-format off */
	json_t *object = json_pack("{ss ss ss si si si si si si sf sf so sb sb}",
		"benchmark", "rows",
		"op", op_names[op],
		"transport", team->transport,
		"rows", spec->rows,
		"width", spec->width,
		"batch", spec->batch,
		"workers", team->workers,
		"servers", team->servers,
		"rounds", spec->rounds,
		"rows_per_second", rate,
		"ns_per_row", cost,
		"cost_ratio", smaller ? json_real(ratio) : json_null(),
		"verified", result->verified,
		"emulated", team->emulated);
	/* clang-format on */
	return print_json_line(with_origin(with_rates(object, &rates), settings->label));
}

static int run_tables(const void *context, struct team *team, bool *verified)
{
	struct settings settings = *(const struct settings *)context;
	const int sizes[] = {settings.spec.rows ? settings.spec.rows : SMALL_TABLE, LARGE_TABLE};
	size_t tables = settings.spec.rows ? 1 : ARRAY_SIZE(sizes);
	struct rows_measurement results[ARRAY_SIZE(sizes)] = {0};
	int status = 0;

	if (team->rank == 0 && !settings.json)
		print_heading(&settings.spec, team);
	for (size_t i = 0; i < tables && !status; i++) {
		settings.spec.rows = sizes[i];
		status = rows_measure(team, &settings.spec, &results[i]);
		if (!status)
			*verified &= results[i].verified;
		for (enum rows_op op = 0; op < ROWS_OP_COUNT && team->rank == 0 && !status; op++)
			status = print_result(&settings, team, op, &results[i], i ? results : NULL);
	}
	return status;
}

int bench_rows(int argc, char **argv)
{
	struct settings settings = {.spec = {.width = 16, .batch = 4096, .rounds = 50}};
	struct rows_spec *spec = &settings.spec;
	struct bench_job job = {-1, -1, run_tables, .context = &settings};
	const struct flag flags[] = {
		JOB_FLAGS(job),
		{"rows", .number = &spec->rows, .low = 1, .high = MAX_ROWS},
		{"width", .number = &spec->width, .low = 1, .high = MAX_WIDTH},
		{"batch", .number = &spec->batch, .low = 1, .high = MAX_BATCH},
		{"rounds", .number = &spec->rounds, .low = 1, .high = MAX_ROUNDS},
		{"json", .given = &settings.json},
		LABEL_FLAG(settings.label),
		{0},
	};

	command_parse(&(struct command){COMMAND, usage, .flags = flags}, argc, argv);
	if (sizeof(float) * spec->width * spec->batch <= MAX_BATCH_BYTES)
		return bench_enter_job(&job, COMMAND, argv);
	kvi_error_set("--batch rows of --width elements must be at most %s",
		      format_size(MAX_BATCH_BYTES).text);
	return usage_error(COMMAND);
}
