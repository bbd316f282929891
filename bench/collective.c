/* kvlane-bench collective: its flags, its sizes and styles, and its output. */
#include "benchmarks.h"
#include "collective_workload.h"
#include "entry.h"
#include "origin.h"
#include "rates.h"
#include "stats.h"
#include "support/command.h"

#define PROGRAM "kvlane-bench collective"

static const char usage[] =
	"Usage: " PROGRAM " [FLAG]...\n"
	"Times rounds of a collective among all the workers, and checks the data.\n"
	"Starts its own job on this machine, unless it is run inside one.\n"
	"\n"
	"  -n, --num-workers W   default: 2\n"
	"  -s, --num-servers S   default: 0; collectives use none\n"
	"      --op OP           allreduce (default), reduce-scatter, allgather, broadcast\n"
	"                        or alltoall\n"
	"      --size BYTES      of a call's larger buffer, such as 1M. Default: 8 B to 64 MiB\n"
	"      --max-size BYTES  end that sweep here\n"
	"      --calls C         in a round, each on its own buffers; default: 1\n"
	"      --style S         blocking (default), nonblocking or batch (one kvl_submit),\n"
	"                        which -in-place may follow; or all of them in turn, with all\n"
	"      --rounds R        default: as many as fit a short time\n"
	"      --milliseconds T  that time, for each line; default: 1000, or 200 in a sweep\n"
	"      --dtype T         f32 (default), f64, f16, bf16, i32, i64, i8 or u8\n"
	"      --memory M        plain (malloc; default) or alloc (kvl_alloc)\n"
	"      --json            one object a line\n"
	"      --label TEXT      names this run in the JSON\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  " PROGRAM "\n"
	"  " PROGRAM " --transport tcp --size 4K --calls 256 --style all\n"
	"  kvlane run -n 8 -s 0 -H hosts " PROGRAM " --op allgather\n";

static const char *const op_names[] = {"allreduce", "reduce-scatter", "allgather",
				       "broadcast", "alltoall",       NULL};
static const char *const memory_names[] = {"plain", "alloc", NULL};

/* A style is twice an enum issue, and one more if it is in place. */
enum { ALL_STYLES = 6 };
static const char *const style_names[] = {
	"blocking", "blocking-in-place", "nonblocking", "nonblocking-in-place",
	"batch",    "batch-in-place",    "all",         NULL,
};

struct benchmark {
	struct collective_spec spec; /* size 0 is the sweep */
	int style;
	int rounds, milliseconds; /* 0 if not given */
	uint64_t max_size;        /* of the sweep */
	const char *label;
	bool json;
};

static bool has_style(enum collective op, int style)
{
	return style % 2 == 0 || (op != BROADCAST && op != ALLTOALL);
}

static int check_flags(const struct benchmark *bench)
{
	const struct collective_spec *spec = &bench->spec;

	if (!has_style(spec->op, bench->style))
		return kvi_fail(-EINVAL, "%s has no form in place, so --style can't be %s",
				op_names[spec->op], style_names[bench->style]);
	if (spec->size > MAX_ROUND_BYTES / spec->calls)
		return kvi_fail(-EINVAL, "--size times --calls must be at most %s",
				format_size(MAX_ROUND_BYTES).text);
	return 0;
}

/* ---- Output --------------------------------------------------------------------------------- */

#define ROW "%8s  %-20s %8s %9s %9s"

static void print_heading(const struct collective_spec *spec, const struct team *team)
{
	const struct phrase details =
		phrase_of("%d call%s of %s, %s memory", spec->calls, plural(spec->calls),
			  dtype_name(spec->dtype), memory_names[spec->kvl_alloc]);

	team_print_heading(team, op_names[spec->op], details.text);
	rates_print_legend();
	printf(ROW, "size", "style", "rounds", "p50", "p99");
	rates_print_heading();
}

static struct rates rates_for(const struct collective_spec *spec, const struct team *team,
			      const struct measurement *result)
{
	struct rates rates =
		rates_of(spec->calls * result->rounds, spec->size, result->elapsed, &result->port);

	/* The bus bandwidth is what each member must send, at the least, over its own link. */
	if (spec->op != BROADCAST)
		rates.bus *= (spec->op == ALLREDUCE ? 2 : 1) * others_share(team->workers);
	rates.link = rates.bus;
	return rates;
}

static int print_result(const struct benchmark *bench, const struct collective_spec *spec,
			const struct team *team, const struct measurement *result)
{
	const char *style = style_names[2 * spec->issue + spec->in_place];
	const struct rates rates = rates_for(spec, team, result);

	if (!bench->json) {
		printf(ROW, format_size(spec->size).text, style,
		       phrase_of("%" PRIu64, result->rounds).text, format_time(result->median).text,
		       format_tail(result->p99, result->rounds).text);
		return rates_print(&rates, result->verified);
	}
	/* clang-format off */
	json_t *object = json_pack("{ss ss ss sI si ss si ss ss sI sI sf sf so sb sb}",
		"benchmark", "collective",
		"op", op_names[spec->op],
		"transport", team->transport,
		"size", (json_int_t)spec->size,
		"calls", spec->calls,
		"style", style,
		"workers", team->workers,
		"dtype", dtype_name(spec->dtype),
		"memory", memory_names[spec->kvl_alloc],
		"rounds", (json_int_t)result->rounds,
		"all_rounds", (json_int_t)result->all_rounds,
		"median_us", in_microseconds(result->median),
		"p99_us", in_microseconds(result->p99),
		"tail_us", tail_json(result->p99, result->rounds),
		"verified", result->verified,
		"emulated", team->emulated);
	/* clang-format on */
	return print_json_line(with_origin(with_rates(object, &rates), bench->label));
}

/* ---- The job -------------------------------------------------------------------------------- */

/* Leaves the last style's result. */
static int run_styles(const struct benchmark *bench, struct team *team, kvl_group *group,
		      uint64_t size, struct measurement *result, bool *verified)
{
	struct collective_spec spec = bench->spec;
	uint64_t budget = budget_of(bench->milliseconds, !spec.size);
	uint64_t unit = dtype_size(spec.dtype) * collective_blocks(spec.op, team->workers);
	int status = 0;

	spec.size = div_up(size, unit) * unit;
	for (int style = 0; style < ALL_STYLES && !status; style++) {
		if (bench->style == ALL_STYLES ? !has_style(spec.op, style) : style != bench->style)
			continue;
		spec.issue = style / 2;
		spec.in_place = style % 2;
		status = collective_measure(team, group, &spec, bench->rounds, budget, result);
		if (!status && team->rank == 0)
			status = print_result(bench, &spec, team, result);
		*verified &= status || result->verified;
	}
	return status;
}

static int run_sizes(const struct benchmark *bench, struct team *team, kvl_group *group,
		     bool *verified)
{
	FILE *notes = bench->json ? stderr : stdout;

	if (team->rank == 0 && !bench->json)
		print_heading(&bench->spec, team);
	for (size_t index = 0;; index++) {
		uint64_t size = bench->spec.size ? bench->spec.size : sweep_size(index);
		struct measurement result = {0};
		int status = run_styles(bench, team, group, size, &result, verified);

		if (status || bench->spec.size ||
		    !sweep_goes_on(index, bench->max_size, bench->spec.calls, result.median,
				   team->rank == 0 ? notes : NULL))
			return status;
	}
}

static int run(const void *context, struct team *team, bool *verified)
{
	kvl_group *group;
	int status = kvl_group_open(team->node, "bench", NULL, 0, &group);

	/* The barrier waits for the links. After an error, kvl_close frees the group. */
	if (!status)
		status = kvl_group_barrier(group, NULL);
	if (!status && team->workers > 1)
		status = team_find_transports(team, group);
	if (!status)
		status = ports_open(team);
	if (!status)
		status = run_sizes(context, team, group, verified);
	return status ? status : kvl_group_close(group);
}

int bench_collective(int argc, char **argv)
{
	struct benchmark bench = {.spec.calls = 1, .max_size = UINT64_MAX};
	struct collective_spec *spec = &bench.spec;
	struct bench_job job = {-1, -1, run, .context = &bench, .serverless = true};
	int op = 0, dtype = 0, memory = 0;
	const struct flag flags[] = {
		JOB_FLAGS(job),
		{"op", .choice = &op, .choices = op_names},
		{"size", .bytes = &spec->size},
		{"max-size", .bytes = &bench.max_size},
		{"calls", .number = &spec->calls, .low = 1, .high = MAX_ROUND_OPS},
		{"style", .choice = &bench.style, .choices = style_names},
		{"rounds", .number = &bench.rounds, .low = 1, .high = MAX_GIVEN_ROUNDS},
		{"milliseconds", .number = &bench.milliseconds, .low = 1, .high = MAX_MILLISECONDS},
		{"dtype", .choice = &dtype, .choices = dtype_names()},
		{"memory", .choice = &memory, .choices = memory_names},
		{"json", .given = &bench.json},
		LABEL_FLAG(bench.label),
		{0},
	};

	command_parse(&(struct command){PROGRAM, usage, .flags = flags}, argc, argv);
	spec->op = op;
	spec->dtype = KVL_F32 + dtype;
	spec->kvl_alloc = memory;
	return check_flags(&bench) ? usage_error(PROGRAM) : bench_enter_job(&job, PROGRAM, argv);
}
