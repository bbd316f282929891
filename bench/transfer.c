#include "transfer.h"

#include "benchmarks.h"
#include "entry.h"
#include "origin.h"
#include "rates.h"
#include "stats.h"
#include "support/command.h"
#include "workload.h"

enum { MAX_STRAGGLE_US = 10000000 };

static const char usage[] =
	"Usage: kvlane-bench pushpull|push|pull [FLAG]...\n"
	"Times rounds in which every worker does that to all the keys, and checks the data.\n"
	"Starts its own job on this machine, unless it is run inside one.\n"
	"\n"
	"  -n, --num-workers W   default: 2\n"
	"  -s, --num-servers S   default: 1. With 0, worker 0 hosts scheduler and server\n"
	"      --size BYTES      of each key, such as 4096 or 1M. Default: 8 B to 64 MiB\n"
	"      --max-size BYTES  end that sweep here\n"
	"      --keys K          default: 1\n"
	"      --rounds R        default: as many as fit a short time\n"
	"      --milliseconds T  that time, for each size; default: 1000, or 200 in a sweep\n"
	"      --dtype T         f32 (default), f64, f16, bf16, i32, i64, i8 or u8\n"
	"      --mode M          sync (default) or async\n"
	"      --memory M        alloc (kvl_alloc; default), registered or plain\n"
	"      --straggle US     the last worker starts each round this many microseconds late\n"
	"      --json            one object a line\n"
	"      --label TEXT      names this run in the JSON\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane-bench pushpull\n"
	"  kvlane-bench push -n 4 --transport tcp --size 4K --keys 256 --json\n"
	"  kvlane run -n 8 -s 2 kvlane-bench pull --size 16M\n";

static const char *const mode_names[] = {"sync", "async", NULL};

struct benchmark {
	const char *op_name;
	struct workload_spec spec; /* size 0 is the sweep */
	int rounds, milliseconds;  /* 0 if not given */
	uint64_t max_size;         /* of the sweep */
	json_t *results;           /* if not NULL, they go here and aren't printed */
	const char *label;
	bool json;
};

static int check_size(const struct workload_spec *spec)
{
	if (spec->size % dtype_size(spec->dtype))
		return kvi_fail(-EINVAL,
				"--size is %" PRIu64 "; for %s it must be a multiple of %zu",
				spec->size, dtype_name(spec->dtype), dtype_size(spec->dtype));
	if (spec->size > MAX_ROUND_BYTES / spec->keys)
		return kvi_fail(-EINVAL, "--size times --keys must be at most %s",
				format_size(MAX_ROUND_BYTES).text);
	return 0;
}

/* ---- Output --------------------------------------------------------------------------------- */

#define ROW "%8s %8s %9s %9s"

static void print_heading(const struct benchmark *bench, const struct team *team)
{
	const struct workload_spec *spec = &bench->spec;
	const struct phrase keys = phrase_of(
		"%d %s %s key%s, %s memory", spec->keys, mode_names[spec->mode - KVL_MODE_SYNC],
		dtype_name(spec->dtype), plural(spec->keys), memory_names[spec->memory]);

	team_print_heading(team, bench->op_name, keys.text);
	rates_print_legend();
	printf(ROW, "size", "rounds", "p50", "p99");
	rates_print_heading();
}

/* To nccl-tests, a pushpull is an all-reduce, a push a reduce, and a pull a broadcast. */
static struct rates rates_for(const struct workload_spec *spec, const struct team *team,
			      const struct measurement *result)
{
	struct rates rates =
		rates_of(spec->keys * result->rounds, spec->size, result->elapsed, &result->port);

	if (spec->op == KVL_OP_PUSHPULL)
		rates.bus *= 2 * others_share(team->workers);
	return rates;
}

static json_t *json_of(const struct benchmark *bench, const struct workload_spec *spec,
		       const struct team *team, const struct measurement *result)
{
	const struct rates rates = rates_for(spec, team, result);
	int directions = spec->op == KVL_OP_PUSHPULL ? 2 : 1;

	/* clang-format off */
	json_t *object = json_pack("{ss ss ss sI si si si ss ss ss sI sf sf so sf sb sb si sI}",
		"benchmark", "transfer",
		"op", bench->op_name,
		"transport", team->transport,
		"size", (json_int_t)spec->size,
		"keys", spec->keys,
		"workers", team->workers,
		"servers", team->servers,
		"dtype", dtype_name(spec->dtype),
		"mode", mode_names[spec->mode - KVL_MODE_SYNC],
		"memory", memory_names[spec->memory],
		"rounds", (json_int_t)result->rounds,
		"median_us", in_microseconds(result->median),
		"p99_us", in_microseconds(result->p99),
		"tail_us", tail_json(result->p99, result->rounds),
		"bytes_per_second", rates.algorithm * team->workers * directions,
		"verified", result->verified,
		"emulated", team->emulated,
		"straggle_us", spec->straggle_us,
		"all_rounds", (json_int_t)result->all_rounds);
	/* clang-format on */
	return with_origin(with_rates(object, &rates), bench->label);
}

static int give_result(const struct benchmark *bench, const struct workload_spec *spec,
		       const struct team *team, const struct measurement *result)
{
	if (bench->results)
		return json_array_append_new(bench->results, json_of(bench, spec, team, result))
			       ? kvi_fail_memory("a result")
			       : 0;
	if (team->rank != 0)
		return 0;
	if (bench->json)
		return print_json_line(json_of(bench, spec, team, result));

	const struct rates rates = rates_for(spec, team, result);

	printf(ROW, format_size(spec->size).text, phrase_of("%" PRIu64, result->rounds).text,
	       format_time(result->median).text, format_tail(result->p99, result->rounds).text);
	return rates_print(&rates, result->verified);
}

/* ---- The job -------------------------------------------------------------------------------- */

static int run_sizes(const void *context, struct team *team, bool *verified)
{
	const struct benchmark *bench = context;
	struct workload_spec spec = bench->spec;
	bool sweep = !spec.size;
	uint64_t budget = budget_of(bench->milliseconds, sweep);
	FILE *notes = bench->json ? stderr : stdout;

	if (team->rank == 0 && !bench->json)
		print_heading(bench, team);
	for (size_t index = 0;; index++) {
		struct measurement result;

		if (sweep)
			spec.size = sweep_size(index);
		int status = workload_measure(team, &spec, bench->rounds, budget, &result);
		if (!status)
			status = give_result(bench, &spec, team, &result);
		if (status)
			return status;
		*verified &= result.verified;
		if (!sweep || !sweep_goes_on(index, bench->max_size, spec.keys, result.median,
					     team->rank == 0 ? notes : NULL))
			return 0;
	}
}

int transfer_collect(struct team *team, uint64_t max_size, int milliseconds, json_t *results)
{
	const struct benchmark bench = {
		.op_name = "pushpull",
		.spec = {.op = KVL_OP_PUSHPULL, .dtype = KVL_F32, .mode = KVL_MODE_SYNC, .keys = 1},
		.milliseconds = milliseconds,
		.max_size = max_size,
		.results = results,
		.json = true,
	};
	bool verified = true; /* each result says so too */

	return run_sizes(&bench, team, &verified);
}

int bench_transfer(int argc, char **argv)
{
	const struct phrase program = phrase_of("kvlane-bench %s", argv[0]);
	struct benchmark bench = {.op_name = argv[0], .spec.keys = 1, .max_size = UINT64_MAX};
	struct workload_spec *spec = &bench.spec;
	struct bench_job job = {-1, -1, run_sizes, .context = &bench};
	int dtype = 0, mode = 0, memory = 0;
	const struct flag flags[] = {
		JOB_FLAGS(job),
		{"size", .bytes = &spec->size},
		{"keys", .number = &spec->keys, .low = 1, .high = MAX_ROUND_OPS},
		{"rounds", .number = &bench.rounds, .low = 1, .high = MAX_GIVEN_ROUNDS},
		{"milliseconds", .number = &bench.milliseconds, .low = 1, .high = MAX_MILLISECONDS},
		{"max-size", .bytes = &bench.max_size},
		{"dtype", .choice = &dtype, .choices = dtype_names()},
		{"mode", .choice = &mode, .choices = mode_names},
		{"memory", .choice = &memory, .choices = memory_names},
		{"straggle", .number = &spec->straggle_us, .high = MAX_STRAGGLE_US},
		{"json", .given = &bench.json},
		LABEL_FLAG(bench.label),
		{0},
	};

	command_parse(&(struct command){program.text, usage, .flags = flags}, argc, argv);
	spec->op = KVL_OP_PUSHPULL;
	if (strcmp(argv[0], "pushpull") != 0)
		spec->op = strcmp(argv[0], "push") != 0 ? KVL_OP_PULL : KVL_OP_PUSH;
	spec->dtype = KVL_F32 + dtype;
	spec->mode = KVL_MODE_SYNC + mode;
	spec->memory = memory;
	return check_size(spec) ? usage_error(program.text)
				: bench_enter_job(&job, program.text, argv);
}
