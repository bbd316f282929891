/* `kvlane-bench links`: the workers take turns, and worker 0 prints what all have found. */
#include "benchmarks.h"
#include "entry.h"
#include "links_pair.h"
#include "origin.h"
#include "support/command.h"

#define COMMAND "kvlane-bench links"

enum { MAX_MILLISECONDS = 60000 };

static const char usage[] =
	"Usage: kvlane-bench links [FLAG]...\n"
	"Measures each pair of a worker and a lane by itself, with no summing, and marks the "
	"slow:\n"
	"round trips, the message rate, READs each way, WRITEs, and both directions at once.\n"
	"Then all the workers send to each lane together, which is an incast.\n"
	"Shows both ends' hosts, devices, link rates, MTUs and retries, and checks the data.\n"
	"Starts its own job on this machine, unless it is run inside one.\n"
	"\n"
	"  -n, --num-workers W   default: 2\n"
	"  -s, --num-servers S   default: 1. With 0, worker 0 hosts scheduler and server\n"
	"      --milliseconds T  for each of those measurements; default: 200\n"
	"      --json            one object a line, for each pair\n"
	"      --label TEXT      names this run in the JSON\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane-bench links --transport tcp --lanes 2\n"
	"  kvlane run -n 8 -H hosts kvlane-bench links\n";

struct settings {
	int milliseconds;
	const char *label;
	bool json;
};

/* With a barrier for each pair, and not for each worker, no wait is long enough to be a stall. */
static int take_turns(const struct pair_rig *rig, struct pair *own)
{
	const struct team *team = rig->team;
	int status = kvl_barrier(team->node);

	for (int rank = 0; rank < team->workers; rank++) {
		for (size_t lane = 0; lane < rig->lane_count && !status; lane++) {
			if (rank == team->rank)
				status = pair_measure(rig, lane, &own[lane]);
			if (!status)
				status = kvl_barrier(team->node);
		}
	}
	for (size_t lane = 0; lane < rig->lane_count && !status; lane++)
		status = pair_measure_incast(rig, lane, &own[lane]);
	return status;
}

/* It has come from another worker. */
static void sanitize_end(struct kvl_link_end *end)
{
	kvi_text_sanitize(end->host, sizeof(end->host));
	kvi_text_sanitize(end->address, sizeof(end->address));
	kvi_text_sanitize(end->device, sizeof(end->device));
	kvi_text_sanitize(end->firmware, sizeof(end->firmware));
	kvi_text_sanitize(end->driver, sizeof(end->driver));
	kvi_text_sanitize(end->gid, sizeof(end->gid));
	end->counter_count = min_u64(end->counter_count, ARRAY_SIZE(end->counters));
	for (unsigned i = 0; i < end->counter_count; i++)
		kvi_text_sanitize(end->counters[i].name, sizeof(end->counters[i].name));
}

static int check_pairs(struct pair *pairs, size_t count, bool *verified)
{
	for (struct pair *pair = pairs; pair < pairs + count; pair++) {
		if (pair->transport < TRANSPORT_RDMA || pair->transport > TRANSPORT_TCP)
			return kvi_fail(-EPROTO, "a worker's results make no sense");
		for (int end = 0; end < END_COUNT; end++) {
			sanitize_end(&pair->ends[end]);
			sanitize_end(&pair->incast_ends[end]);
		}
		*verified &= pair->verified != 0;
	}
	return 0;
}

/* From this lane's first pair on, every `stride`th pair is another worker's. */
static void add_up_incast(struct pair *first, const struct pair *end, size_t stride)
{
	size_t count = end - first;

	for (size_t i = 0; i < count; i += stride) {
		struct pair *pair = &first[i];

		for (size_t j = 0; j < count; j += stride) {
			const struct pair *other = &first[j];
			double rate = other->flows[FLOW_INCAST].bytes_per_second;

			pair->incast_workers++;
			pair->incast_total += rate;
			if (!pair_is_within_host(other) &&
			    !strcmp(other->ends[AT_LANE].device, pair->ends[AT_LANE].device))
				pair->incast_at_port += rate;
		}
	}
}

static int measure_and_print(const struct settings *settings, const struct pair_rig *rig,
			     bool *verified)
{
	bool prints = rig->team->rank == 0;
	size_t count = rig->lane_count * (prints ? rig->team->workers : 1);
	struct pair *pairs = calloc(count, sizeof(*pairs));

	if (!pairs)
		return kvi_fail_memory("the pairs");
	if (prints && !settings->json) {
		printf("links: %zu pair%s, one at a time, which takes at least %.1f s\n", count,
		       plural(count),
		       in_seconds((count * PAIR_MEASUREMENTS + rig->lane_count) * rig->duration));
		fflush(stdout);
	}

	int status = take_turns(rig, pairs);
	if (!status)
		status = team_gather(rig->team, pairs, rig->lane_count * sizeof(*pairs));
	if (!status && prints)
		status = check_pairs(pairs, count, verified);
	if (!status && prints) {
		for (size_t lane = 0; lane < rig->lane_count; lane++)
			add_up_incast(pairs + lane, pairs + count, rig->lane_count);
		status = pairs_print(pairs, count, settings->json, settings->label);
	}
	free(pairs);
	return status;
}

static int run_pairs(const void *context, struct team *team, bool *verified)
{
	const struct settings *settings = context;
	struct pair_rig rig;
	int status = pair_rig_open(&rig, team, settings->milliseconds * MILLISECOND);

	if (!status)
		status = measure_and_print(settings, &rig, verified);
	pair_rig_close(&rig);
	return status;
}

int bench_links(int argc, char **argv)
{
	struct settings settings = {.milliseconds = 200};
	struct bench_job job = {-1, -1, run_pairs, .context = &settings};
	const struct flag flags[] = {
		JOB_FLAGS(job),
		{"milliseconds", .number = &settings.milliseconds, .low = 1,
		 .high = MAX_MILLISECONDS},
		{"json", .given = &settings.json},
		LABEL_FLAG(settings.label),
		{0},
	};

	command_parse(&(struct command){COMMAND, usage, .flags = flags}, argc, argv);
	return bench_enter_job(&job, COMMAND, argv);
}
