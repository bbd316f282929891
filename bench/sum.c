/*
 * `kvlane-bench sum`: the kernels alone, on one thread. Each round times the sum, a bare read of
 * its inputs and, for f32, a copy and saxpy calls, so that all three meet the same disturbances.
 * With --update, it times the sum and the same sum with an updater fused in.
 */
#include "benchmarks.h"
#include "origin.h"
#include "stats.h"
#include "sum_workload.h"
#include "support/command.h"
#include "support/json.h"

#define PROGRAM "kvlane-bench sum"
#define MAX_SIZE (4 * GiB) /* saxpy's count is an int */

enum { MAX_ROUNDS = 1000000 };

static const char usage[] =
	"Usage: kvlane-bench sum [FLAG]...\n"
	"Times the summing kernels on one thread, beside a bare read of the inputs and, for f32,\n"
	"a copy and OpenBLAS saxpy calls. Bandwidths count the inputs' bytes.\n"
	"\n"
	"      --inputs N    how many to sum; default: 8\n"
	"      --size BYTES  of each input, such as 4096 or 64M. Default: 8 B to 64 MiB\n"
	"      --dtype T     f32 (default), f64, f16, bf16, i32, i64, i8 or u8\n"
	"      --isa I       auto (default), portable, avx2, avx512 or neon\n"
	"      --update U    sgd, momentum, adam, adamw or adagrad: time that step too\n"
	"      --rounds R    samples of each size; default: fewer as the size grows\n"
	"      --no-saxpy    leave OpenBLAS out\n"
	"      --json        one object a line\n"
	"      --label TEXT  names this run in the JSON\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane-bench sum\n"
	"  kvlane-bench sum --inputs 4 --dtype bf16 --size 1M --json\n"
	"  kvlane-bench sum --update adam --isa portable\n";

struct settings {
	struct sum_spec spec; /* a size of 0: the sweep */
	int rounds;           /* 0: by size */
	const char *label;
	bool no_saxpy, json;
};

/* ---- Measuring and reporting ---------------------------------------------------------------- */

enum contender { KERNELS, READ, SAXPY, UPDATE, CONTENDER_COUNT };

/* An update meets the sum alone, so that each finds the cache as the other left it. */
static bool competes(const struct sum_spec *spec, enum contender c)
{
	if (spec->update)
		return c == KERNELS || c == UPDATE;
	return c == SAXPY ? spec->saxpy != NULL : c != UPDATE;
}

struct result {
	struct sum_spec spec;
	size_t rounds, calls_per_round;
	struct percentiles times[CONTENDER_COUNT]; /* of one call */
	bool verified;
};

static int measure(struct sum_workload *work, size_t rounds, struct result *result)
{
	static void (*const run[])(struct sum_workload *) = {sum_with_kernels, read_inputs,
							     sum_with_saxpy, sum_and_update};
	const struct sum_spec *spec = &work->spec;
	uint64_t bytes = spec->inputs * spec->size;
	size_t calls = clamp_u64(256 * KiB / bytes, 1, 100); /* or reading the clock would show */

	if (!rounds)
		rounds = clamp_u64(GiB / bytes, 15, 1000);

	uint64_t *samples = calloc(CONTENDER_COUNT * rounds, sizeof(*samples));

	if (!samples)
		return kvi_fail_memory("the samples");
	for (size_t c = 0; c < CONTENDER_COUNT; c++) {
		if (competes(spec, c))
			run[c](work);
	}
	for (size_t round = 0; round < rounds; round++) {
		for (size_t c = 0; c < CONTENDER_COUNT; c++) {
			if (!competes(spec, c))
				continue;

			uint64_t start = clock_now();

			for (size_t call = 0; call < calls; call++)
				run[c](work);
			samples[c * rounds + round] = div_up(clock_now() - start, calls);
		}
	}
	*result = (struct result){.spec = *spec, .rounds = rounds, .calls_per_round = calls};
	for (size_t c = 0; c < CONTENDER_COUNT; c++)
		result->times[c] = percentiles_of(samples + c * rounds, rounds);
	result->verified = sum_workload_verify(work);
	free(samples);
	return 0;
}

static double bandwidth(const struct result *result, enum contender c)
{
	return bytes_per_second(result->spec.inputs * result->spec.size, result->times[c].median);
}

/* How many times as fast the plain sum is. */
static double speedup(const struct result *result, enum contender c)
{
	return bandwidth(result, KERNELS) / bandwidth(result, c);
}

/* Null for a contender that didn't run. */
static json_t *figure(const struct result *result, enum contender c,
		      double (*compute)(const struct result *result, enum contender c))
{
	return competes(&result->spec, c) ? json_real(compute(result, c)) : json_null();
}

static double median_us(const struct result *result, enum contender c)
{
	return in_microseconds(result->times[c].median);
}

static int print_json(const struct result *result, const char *label)
{
	const struct sum_spec *spec = &result->spec;

	/* clang-format off */
	json_t *object = json_pack(
		"{ss ss sI si si ss ss sI sI sf sf so sf so so so so ss? so so sb}",
		"benchmark", "sum",
		"transport", "none",
		"size", (json_int_t)result->spec.size,
		"keys", 1,
		"inputs", spec->inputs,
		"dtype", dtype_name(spec->dtype),
		"isa", kvi_isa_name(kvi_sum_isa(spec->kernels)),
		"rounds", (json_int_t)result->rounds,
		"calls_per_round", (json_int_t)result->calls_per_round,
		"median_us", in_microseconds(result->times[KERNELS].median),
		"p99_us", in_microseconds(result->times[KERNELS].p99),
		"tail_us", tail_json(result->times[KERNELS].p99, result->rounds),
		"bytes_per_second", bandwidth(result, KERNELS),
		"read_bytes_per_second", figure(result, READ, bandwidth),
		"vs_read", figure(result, READ, speedup),
		"saxpy_median_us", figure(result, SAXPY, median_us),
		"vs_saxpy", figure(result, SAXPY, speedup),
		"update", spec->update,
		"update_median_us", figure(result, UPDATE, median_us),
		"update_cost", figure(result, UPDATE, speedup),
		"verified", result->verified);
	/* clang-format on */
	return print_json_line(with_origin(object, label));
}

static void print_heading(const struct sum_spec *spec)
{
	printf("sum of %d x %s, %s kernels, one thread\n", spec->inputs, dtype_name(spec->dtype),
	       kvi_isa_name(kvi_sum_isa(spec->kernels)));
	printf("%10s %7s %9s %9s %10s", "size", "rounds", "p50", "p99", "bandwidth");
	if (spec->update)
		printf(" %10s %8s", spec->update, "cost");
	else
		printf(" %10s %8s", "bare read", "vs read");
	if (spec->saxpy)
		printf(" %10s %8s", "copy+saxpy", "vs saxpy");
	printf(" %9s\n", "verified");
}

static void print_row(const struct result *result)
{
	printf("%10s %7zu %9s %9s %10s", format_size(result->spec.size).text, result->rounds,
	       format_time(result->times[KERNELS].median).text,
	       format_tail(result->times[KERNELS].p99, result->rounds).text,
	       format_rate(bandwidth(result, KERNELS)).text);
	if (result->spec.update)
		printf(" %10s %7.2fx", format_time(result->times[UPDATE].median).text,
		       speedup(result, UPDATE));
	else
		printf(" %10s %7.2fx", format_rate(bandwidth(result, READ)).text,
		       speedup(result, READ));
	if (result->spec.saxpy)
		printf(" %10s %7.2fx", format_time(result->times[SAXPY].median).text,
		       speedup(result, SAXPY));
	printf(" %9s\n", result->verified ? "yes" : "NO");
	fflush(stdout);
}

static int run_size(const struct settings *settings, uint64_t size)
{
	struct sum_spec spec = settings->spec;
	struct sum_workload work;
	struct result result;

	spec.size = size;
	int status = sum_workload_open(&work, &spec);

	if (!status)
		status = measure(&work, settings->rounds, &result);
	sum_workload_close(&work);
	if (status)
		return status;
	if (settings->json)
		status = print_json(&result, settings->label);
	else
		print_row(&result);
	return result.verified ? status
			       : kvi_fail(-EDOM, "wrong result at %s", format_size(size).text);
}

static int run_sizes(const struct settings *settings)
{
	int status = 0;

	if (!settings->json)
		print_heading(&settings->spec);
	if (settings->spec.size)
		return run_size(settings, settings->spec.size);
	for (size_t i = 0; sweep_size(i) && !status; i++)
		status = run_size(settings, sweep_size(i));
	return status;
}

/* ---- The command line ----------------------------------------------------------------------- */

static int take_update(void *context, const char *name, const char *text)
{
	struct sum_spec *spec = context;
	static const struct {
		const char *name;
		struct kvl_updater updater;
	} updates[] = {
		{"sgd", {.kind = KVL_UPDATE_SGD, .learning_rate = 0.01}},
		{"momentum", {.kind = KVL_UPDATE_SGD, .learning_rate = 0.01, .momentum = 0.9}},
		{"adam", {.kind = KVL_UPDATE_ADAM, .learning_rate = 0.01}},
		{"adamw", {.kind = KVL_UPDATE_ADAMW, .learning_rate = 0.01, .weight_decay = 0.01}},
		{"adagrad", {.kind = KVL_UPDATE_ADAGRAD, .learning_rate = 0.01}},
	};

	for (size_t i = 0; i < ARRAY_SIZE(updates); i++) {
		if (strcasecmp(text, updates[i].name) == 0) {
			spec->update = updates[i].name;
			return kvi_updater_make(&updates[i].updater, KVL_F32, false,
						&spec->updater);
		}
	}
	return kvi_fail(-EINVAL,
			"%s is '%s'; it must be one of sgd, momentum, adam, adamw, adagrad", name,
			text);
}

static int check_spec(const struct sum_spec *spec)
{
	if (spec->size > MAX_SIZE)
		return kvi_fail(-EINVAL, "--size must be at most %s", format_size(MAX_SIZE).text);
	if (spec->size % dtype_size(spec->dtype))
		return kvi_fail(-EINVAL, "--size %" PRIu64 " is not a whole number of %s elements",
				spec->size, dtype_name(spec->dtype));
	return spec->update ? kvi_updater_check(&spec->updater, spec->dtype, false) : 0;
}

static int read_flags(struct settings *settings, int argc, char **argv)
{
	struct sum_spec *spec = &settings->spec;
	const char *isa_names[ISA_COUNT + 1] = {0};
	int dtype = 0, isa = ISA_AUTO;
	const struct flag flags[] = {
		{"inputs", .number = &spec->inputs, .low = 1, .high = MAX_WORKERS},
		{"size", .bytes = &spec->size},
		{"dtype", .choice = &dtype, .choices = dtype_names()},
		{"isa", .choice = &isa, .choices = isa_names},
		{"update", .take = take_update, .context = spec},
		{"rounds", .number = &settings->rounds, .low = 1, .high = MAX_ROUNDS},
		{"no-saxpy", .given = &settings->no_saxpy},
		{"json", .given = &settings->json},
		LABEL_FLAG(settings->label),
		{0},
	};

	for (int i = 0; i < ISA_COUNT; i++)
		isa_names[i] = kvi_isa_name(i);
	/* There is no job, so the library's options would be taken and then ignored. */
	command_parse(
		&(struct command){PROGRAM, usage, flags, .only_options = (const char *[]){NULL}},
		argc, argv);
	spec->dtype = KVL_F32 + dtype;

	int status = kvi_sum_select(isa, &spec->kernels);

	return status ? status : check_spec(spec);
}

int bench_sum(int argc, char **argv)
{
	struct settings settings = {.spec.inputs = 8};

	if (read_flags(&settings, argc, argv))
		return usage_error(PROGRAM);
	if (settings.spec.dtype == KVL_F32 && !settings.spec.update && !settings.no_saxpy) {
		settings.spec.saxpy = load_saxpy();
		if (!settings.spec.saxpy)
			fprintf(stderr, PROGRAM ": %s\n", kvl_error());
	}
	return run_sizes(&settings) ? runtime_error(PROGRAM) : EXIT_SUCCESS;
}
