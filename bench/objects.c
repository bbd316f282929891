/* `kvlane-bench objects`: the time of each op on objects, and the memory of an object. */
#include "benchmarks.h"
#include "entry.h"
#include "objects_workload.h"
#include "origin.h"
#include "rates.h"
#include "resident.h"
#include "stats.h"
#include "support/command.h"

#define COMMAND "kvlane-bench objects"
#define DEFAULT_BYTES (64 * MiB)

enum { MAX_OBJECTS = 1000000000, DEFAULT_OBJECTS = 1024, DEFAULT_BATCH = 64 };

static const char usage[] =
	"Usage: kvlane-bench objects [FLAG]...\n"
	"Times ops on random objects, one at a time and in batches, and checks the data.\n"
	"Starts its own job on this machine, unless it is run inside one.\n"
	"\n"
	"  -n, --num-workers W   default: 2\n"
	"  -s, --num-servers S   default: 1. With 0, worker 0 hosts scheduler and server\n"
	"      --size BYTES      of each object, at least 32; default: 4K\n"
	"      --objects N       of each worker; default: 1024, or as many as make 64 MiB\n"
	"      --batch B         ops in a batch; default: 64, or all the objects\n"
	"      --get             time gets. With none of these four, it times all\n"
	"      --put             puts that replace an object\n"
	"      --new             puts under a new name, each with a deletion of the oldest\n"
	"      --stat            asking for size and version\n"
	"      --rounds R        default: as many as fit a short time\n"
	"      --milliseconds T  that time, for each line; default: 200\n"
	"      --memory M        alloc (kvl_alloc; default), registered or plain\n"
	"      --json            one object a line\n"
	"      --label TEXT      names this run in the JSON\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane-bench objects --transport tcp\n"
	"  kvlane-bench objects -n 1 --size 64M --get\n"
	"  kvlane-bench objects -n 1 --size 64 --objects 1000000\n";

static const char *const op_names[OBJECTS_OP_COUNT] = {"get", "put", "new", "stat"};

struct settings {
	struct objects_spec spec;
	bool chosen[OBJECTS_OP_COUNT];
	int rounds, milliseconds; /* 0 if not given */
	const char *label;
	bool json;
};

struct line {
	enum objects_op op;
	int batch;
	struct measurement result;
	struct objects_memory memory;
};

/* ---- Output --------------------------------------------------------------------------------- */

#define ROW "%5s %6s %8s %9s %9s %9s"

/* What each object takes beyond its own bytes. */
static double overhead(const struct objects_spec *spec, const struct team *team, uint64_t bytes)
{
	return (double)bytes / spec->objects / team->workers - (double)spec->size;
}

static void print_heading(const struct objects_spec *spec, const struct team *team,
			  const struct objects_memory *memory)
{
	team_print_heading(team, "objects",
			   phrase_of("%d x %s each, %s memory", spec->objects,
				     format_size(spec->size).text, memory_names[spec->memory])
				   .text);
	printf("Beyond its own bytes, an object has %.0f B counted against the servers' limit, and "
	       "%.0f B resident.\n",
	       overhead(spec, team, memory->counted), overhead(spec, team, memory->resident));
	rates_print_legend();
	printf(ROW, "op", "batch", "rounds", "p50", "p99", "an op");
	rates_print_heading();
}

static json_t *json_of(const struct settings *settings, const struct team *team,
		       const struct line *line, const struct rates *rates)
{
	const struct objects_spec *spec = &settings->spec;
	const struct measurement *result = &line->result;
	/* clang-format off */
	json_t *object = json_pack("{ss ss ss sI si si si si ss sI sf so sf sf sf sb sb}",
		"benchmark", "objects",
		"op", op_names[line->op],
		"transport", team->transport,
		"size", (json_int_t)spec->size,
		"objects", spec->objects,
		"batch", line->batch,
		"workers", team->workers,
		"servers", team->servers,
		"memory", memory_names[spec->memory],
		"rounds", (json_int_t)result->rounds,
		"median_us", in_microseconds(result->median),
		"tail_us", tail_json(result->p99, result->rounds),
		"op_us", 1e6 / rates->messages,
		"counted_overhead", overhead(spec, team, line->memory.counted),
		"resident_overhead", overhead(spec, team, line->memory.resident),
		"verified", result->verified,
		"emulated", team->emulated);
	/* clang-format on */
	return with_origin(with_rates(object, rates), settings->label);
}

static int print_line(const struct settings *settings, const struct team *team,
		      const struct line *line)
{
	const struct measurement *result = &line->result;
	uint64_t ops = result->rounds * line->batch;
	const struct rates rates = rates_of(ops, line->op == OBJECTS_STAT ? 0 : settings->spec.size,
					    result->elapsed, &result->port);

	if (settings->json)
		return print_json_line(json_of(settings, team, line, &rates));
	printf(ROW, op_names[line->op], phrase_of("%d", line->batch).text,
	       phrase_of("%" PRIu64, result->rounds).text, format_time(result->median).text,
	       format_tail(result->p99, result->rounds).text,
	       format_time(result->elapsed / ops).text);
	return rates_print(&rates, result->verified);
}

/* ---- The job -------------------------------------------------------------------------------- */

static int measure_line(const struct settings *settings, struct team *team,
			struct objects_workload *work, struct line *line, bool *verified)
{
	int status = objects_measure(work, line->op, line->batch, settings->rounds,
				     budget_of(settings->milliseconds, true), &line->result);

	if (status)
		return status;
	*verified &= line->result.verified;
	return team->rank == 0 ? print_line(settings, team, line) : 0;
}

static int run(const void *context, struct team *team, bool *verified)
{
	const struct settings *settings = context;
	const struct objects_spec *spec = &settings->spec;
	struct objects_workload *work;
	struct line line = {0};
	int status = objects_fill(team, spec, &work, &line.memory);

	if (!status && team->rank == 0 && !settings->json)
		print_heading(spec, team, &line.memory);
	for (; line.op < OBJECTS_OP_COUNT && !status; line.op++) {
		if (!settings->chosen[line.op])
			continue;
		line.batch = 1;
		status = measure_line(settings, team, work, &line, verified);
		line.batch = spec->largest_batch;
		if (!status && line.batch > 1)
			status = measure_line(settings, team, work, &line, verified);
	}
	if (!status)
		status = objects_finish(work);
	objects_free(work);
	return status;
}

static int complete_settings(struct settings *settings)
{
	struct objects_spec *spec = &settings->spec;

	if (!memchr(settings->chosen, true, sizeof(settings->chosen)))
		memset(settings->chosen, true, sizeof(settings->chosen));
	if (spec->size < MIN_OBJECT_BYTES)
		return kvi_fail(-EINVAL, "--size is %" PRIu64 "; it must be at least %d",
				spec->size, MIN_OBJECT_BYTES);
	if (!spec->objects)
		spec->objects =
			(int)max_u64(clamp_u64(DEFAULT_BYTES / spec->size, 1, DEFAULT_OBJECTS),
				     spec->largest_batch);
	if (!spec->largest_batch)
		spec->largest_batch = (int)min_u64(DEFAULT_BATCH, spec->objects);
	if (spec->largest_batch > spec->objects)
		return kvi_fail(-EINVAL, "--batch is %d; it must be at most --objects, which is %d",
				spec->largest_batch, spec->objects);
	if (spec->size > MAX_ROUND_BYTES / spec->objects)
		return kvi_fail(-EINVAL, "--size times --objects must be at most %s",
				format_size(MAX_ROUND_BYTES).text);
	return 0;
}

int bench_objects(int argc, char **argv)
{
	struct settings settings = {.spec.size = 4 * KiB};
	struct objects_spec *spec = &settings.spec;
	struct bench_job job = {-1, -1, run, .context = &settings, .answer = resident_tell};
	int memory = 0;
	const struct flag flags[] = {
		JOB_FLAGS(job),
		{"size", .bytes = &spec->size},
		{"objects", .number = &spec->objects, .low = 1, .high = MAX_OBJECTS},
		{"batch", .number = &spec->largest_batch, .low = 1, .high = MAX_ROUND_OPS},
		{"get", .given = &settings.chosen[OBJECTS_GET]},
		{"put", .given = &settings.chosen[OBJECTS_PUT]},
		{"new", .given = &settings.chosen[OBJECTS_NEW]},
		{"stat", .given = &settings.chosen[OBJECTS_STAT]},
		{"rounds", .number = &settings.rounds, .low = 1, .high = MAX_GIVEN_ROUNDS},
		{"milliseconds", .number = &settings.milliseconds, .low = 1,
		 .high = MAX_MILLISECONDS},
		{"memory", .choice = &memory, .choices = memory_names},
		{"json", .given = &settings.json},
		LABEL_FLAG(settings.label),
		{0},
	};

	command_parse(&(struct command){COMMAND, usage, .flags = flags}, argc, argv);
	spec->memory = memory;
	return complete_settings(&settings) ? usage_error(COMMAND)
					    : bench_enter_job(&job, COMMAND, argv);
}
