/* `kvlane-bench links`: the workers take turns, and worker 0 prints what all have found. */
#include "benchmarks.h"
#include "entry.h"
#include "links_pair.h"
#include "support/command.h"

#define COMMAND "kvlane-bench links"

enum { MAX_MILLISECONDS = 60000 };

static const char usage[] =
	"Usage: kvlane-bench links [FLAG]...\n"
	"Measures each pair of a worker and a lane by itself, with no summing, and marks the "
	"slow.\n"
	"Shows both ends' hosts, devices, link rates, MTUs and retries, and checks the data.\n"
	"Starts its own job on this machine, unless it is run inside one.\n"
	"\n"
	"  -n, --num-workers W   default: 2\n"
	"  -s, --num-servers S   default: 1. With 0, worker 0 hosts scheduler and server\n"
	"      --milliseconds T  for a pair's round trips, and for each direction; default: 200\n"
	"      --json            one object a line, for each pair\n"
	"  -h, --help\n"
	"\n"
	"Examples:\n"
	"  kvlane-bench links --transport tcp --lanes 2\n"
	"  kvlane run -n 8 -H hosts kvlane-bench links\n";

struct settings {
	int milliseconds;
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
	return status;
}

/* Worker 0 has room for every worker's pairs after its own. */
static int gather(const struct pair_rig *rig, struct pair *pairs)
{
	const struct team *team = rig->team;
	size_t share = rig->lane_count * sizeof(*pairs), bytes = team->workers * share;
	struct kvl_op op = KVL_OP(.kind = KVL_OP_SET, .src = pairs, .offset = team->rank * share,
				  .bytes = share);
	int status = kvl_declare(team->node,
				 KVL_KEY(.name = "bench/links", .dtype = KVL_U8, .count = bytes),
				 &op.key);

	if (!status)
		status = kvl_submit(team->node, &op, 1, NULL);
	if (!status)
		status = kvl_barrier(team->node);
	return status || team->rank ? status : kvl_pull(op.key, pairs, bytes, NULL);
}

/* It has come from another worker. */
static void sanitize_end(struct kvl_link_end *end)
{
	kvi_text_sanitize(end->host, sizeof(end->host));
	kvi_text_sanitize(end->address, sizeof(end->address));
	kvi_text_sanitize(end->device, sizeof(end->device));
	end->counter_count = min_u64(end->counter_count, ARRAY_SIZE(end->counters));
	for (unsigned i = 0; i < end->counter_count; i++)
		kvi_text_sanitize(end->counters[i].name, sizeof(end->counters[i].name));
}

static int check_pairs(struct pair *pairs, size_t count, bool *verified)
{
	for (struct pair *pair = pairs; pair < pairs + count; pair++) {
		if (pair->transport < TRANSPORT_RDMA || pair->transport > TRANSPORT_TCP)
			return kvi_fail(-EPROTO, "a worker's results make no sense");
		for (int end = 0; end < END_COUNT; end++)
			sanitize_end(&pair->ends[end]);
		*verified &= pair->verified != 0;
	}
	return 0;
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
		       plural(count), in_seconds(count * 3 * rig->duration));
		fflush(stdout);
	}

	int status = take_turns(rig, pairs);
	if (!status)
		status = gather(rig, pairs);
	if (!status && prints)
		status = check_pairs(pairs, count, verified);
	if (!status && prints)
		status = pairs_print(pairs, count, settings->json);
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
		{0},
	};

	command_parse(&(struct command){COMMAND, usage, .flags = flags}, argc, argv);
	return bench_enter_job(&job, COMMAND, argv);
}
