/* `kvlane-bench rows`: what a row of a table costs, and how that grows with the table. */
#include "rows.h"

#include <stdio.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/options.h"
#include "entry.h"
#include "flags.h"
#include "rows_workload.h"
#include "stats.h"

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
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane-bench rows\n"
	"  kvlane-bench rows --rows 100000 --width 64 -n 4 -s 2 --transport tcp --json\n";

static const char *const op_names[ROWS_OP_COUNT] = {"push", "pull"};

struct settings {
	struct rows_spec spec; /* 0 rows: the small table and then the large one */
	bool json, help;
};

static int read_flags(struct settings *settings, struct bench_job *job, int argc, char **argv)
{
	struct rows_spec *spec = &settings->spec;
	const struct flag flags[] = {
		{"num-workers", 'n', .number = &job->workers, .low = 1, .high = MAX_WORKERS},
		{"num-servers", 's', .number = &job->servers, .high = MAX_SERVERS},
		{"rows", .number = &spec->rows, .low = 1, .high = MAX_ROWS},
		{"width", .number = &spec->width, .low = 1, .high = MAX_WIDTH},
		{"batch", .number = &spec->batch, .low = 1, .high = MAX_BATCH},
		{"rounds", .number = &spec->rounds, .low = 1, .high = MAX_ROUNDS},
		{"json", .given = &settings->json},
		{"help", 'h', .given = &settings->help},
		{0},
	};
	int status = flags_parse_all(argc, argv, flags, NULL);

	if (!status && sizeof(float) * spec->width * spec->batch > MAX_BATCH_BYTES)
		return kvi_fail(-EINVAL, "--batch rows of --width elements must be at most %s",
				format_size(MAX_BATCH_BYTES).text);
	return status;
}

static void print_heading(const struct rows_spec *spec, const struct team *team)
{
	printf("rows over %s: %d worker%s, %d server%s, %d x f32 a row, batches of %d\n",
	       team->transport, team->workers, team->workers == 1 ? "" : "s", team->servers,
	       team->servers == 1 ? "" : "s", spec->width, spec->batch);
	if (team->emulated)
		puts("The RDMA device is emulated (Soft-RoCE): these figures predict no real "
		     "card.");
	puts("Figures count all workers' rows; the ratio is to the first table's cost.");
	printf("%10s %5s %12s %10s %7s  %s\n", "rows", "op", "rows/s", "ns a row", "ratio",
	       "verified");
}

/* `smaller` is NULL for the first table. */
static int print_result(const struct settings *settings, const struct team *team, enum rows_op op,
			const struct rows_measurement *result,
			const struct rows_measurement *smaller)
{
	const struct rows_spec *spec = &settings->spec;
	double cost = result->ns_per_row[op], rate = (double)SECOND / cost;
	double ratio = smaller ? cost / smaller->ns_per_row[op] : 0;
	struct cell ratio_cell = {"-"};

	/* clang-format off */
	if (settings->json)
		return print_json_line(json_pack(
			"{ss ss si si si si si si sf sf so sb sb}",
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
			"emulated", team->emulated));
	/* clang-format on */

	if (smaller)
		snprintf(ratio_cell.text, sizeof(ratio_cell.text), "%.2fx", ratio);
	printf("%10d %5s %12.0f %10.1f %7s  %s\n", spec->rows, op_names[op], rate, cost,
	       ratio_cell.text, result->verified ? "yes" : "NO");
	return fflush(stdout) ? kvi_fail_errno("can't write the result") : 0;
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
	struct bench_job job = {-1, -1, run_tables, &settings};
	int status = read_flags(&settings, &job, argc, argv);

	if (settings.help)
		return flags_help(usage, NULL);
	return status ? usage_error(COMMAND) : bench_enter_job(&job, COMMAND, argc, argv);
}
