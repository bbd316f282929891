#include "links_pair.h"

#include "pattern.h"

#define ROUND_BYTES (ROUND_KEYS * LANE_KEY_BYTES)
/* The kernel may answer from a reading of an RDMA port's counters that is 10 ms and a tick old. */
#define COUNTER_LIFESPAN (25 * MILLISECOND)

enum { SMALL_BYTES = 8, MIN_ROUND_TRIPS = 10, MAX_ROUND_TRIPS = 1000000 };

/* A faster lane takes more keys, so a slow one may wait for up to this many times its turn. */
enum { MAX_SHARE_RATIO = 32 };

/* A new key goes to the lane that holds the least for its share, so all the lanes fill. */
static int declare_keys(const struct pair_rig *rig, enum kvl_mode mode, struct lane_keys *lanes)
{
	size_t wanted = rig->lane_count * ROUND_KEYS, missing = wanted;

	for (size_t number = 0; missing && number < MAX_SHARE_RATIO * wanted; number++) {
		const struct phrase name = phrase_of("bench/links/%d/%zu", mode, number);
		kvl_key *key;
		int status = kvl_declare(rig->team->node,
					 KVL_KEY(.name = name.text, .mode = mode,
						 .count = LANE_KEY_BYTES / sizeof(float)),
					 &key);
		if (status)
			return status;

		int lane = kvl_key_link(key, 0);
		if (lane >= 0 && kvl_key_link(key, 1) == -ENOENT &&
		    lanes[lane].count < ROUND_KEYS) {
			lanes[lane].keys[lanes[lane].count++] = key;
			missing--;
		}
	}
	return missing ? kvi_fail(-EINVAL, "some lane gets none of the benchmark's keys: run it in "
					   "a job that holds no others")
		       : 0;
}

/* A worker's links to the lanes come before those of its own server, if it runs one. */
static size_t count_lanes(kvl_node *node)
{
	struct kvl_link_counters link = {.size = sizeof(link)};
	size_t count = 1; /* every job has one */

	while (!kvl_counters(node, count, &link) && link.role == KVL_ROLE_SERVER)
		count++;
	return count;
}

int pair_rig_open(struct pair_rig *rig, struct team *team, uint64_t duration)
{
	size_t lanes = count_lanes(team->node);
	void *buffer;

	*rig = (struct pair_rig){
		.team = team,
		.duration = duration,
		.lane_count = lanes,
		.sync = calloc(lanes, sizeof(*rig->sync)),
		.async = calloc(lanes, sizeof(*rig->async)),
		.samples = calloc(MAX_ROUND_TRIPS, sizeof(*rig->samples)),
	};
	if (!rig->sync || !rig->async || !rig->samples)
		return kvi_fail_memory("the measurements");
	int status = kvl_alloc(team->node, 2 * ROUND_BYTES, &buffer);
	if (status)
		return status;
	rig->sent = buffer;
	rig->received = rig->sent + ROUND_BYTES;
	status = declare_keys(rig, KVL_MODE_SYNC, rig->sync);
	return status ? status : declare_keys(rig, KVL_MODE_ASYNC, rig->async);
}

void pair_rig_close(struct pair_rig *rig)
{
	free(rig->sync);
	free(rig->async);
	free(rig->samples);
}

/* ---- Rounds --------------------------------------------------------------------------------- */

/* A round sets `up` and pulls `down`, either of which may be NULL. */
struct round {
	const struct lane_keys *up, *down;
	size_t first, step; /* which of their keys */
	size_t bytes;       /* at the start of each */
};

struct timing {
	uint64_t rounds, elapsed;
};

static struct round whole_round(const struct lane_keys *up, const struct lane_keys *down)
{
	return (struct round){up, down, .step = 1, .bytes = LANE_KEY_BYTES};
}

static size_t keys_of(struct round round)
{
	return div_up(ROUND_KEYS - round.first, round.step);
}

static void compare(struct pair *pair, const char *got, const char *expected, size_t bytes)
{
	if (!pair->verified || !memcmp(got, expected, bytes))
		return;
	pair->verified = false;
	fprintf(stderr, "kvlane-bench: wrong data between worker %u and lane %u of server %u\n",
		pair->worker, pair->lane, pair->server);
}

/* Repeats the round for the duration, and at least once. What it pulls must be what was sent. */
static int repeat(const struct pair_rig *rig, struct round round, uint64_t duration,
		  struct pair *pair, struct timing *timing)
{
	struct kvl_op ops[2 * ROUND_KEYS];
	size_t count = 0;
	int status;

	for (size_t key = round.first; key < ROUND_KEYS; key += round.step) {
		size_t place = key * LANE_KEY_BYTES;

		if (round.up)
			ops[count++] = KVL_OP(.kind = KVL_OP_SET, .key = round.up->keys[key],
					      .src = rig->sent + place, .bytes = round.bytes);
		if (round.down) {
			ops[count++] = KVL_OP(.kind = KVL_OP_PULL, .key = round.down->keys[key],
					      .dst = rig->received + place, .bytes = round.bytes);
			pattern_poison(rig->received + place, round.bytes);
		}
	}

	uint64_t start = clock_now();
	*timing = (struct timing){0};
	do {
		status = kvl_submit(rig->team->node, ops, count, NULL);
		timing->rounds++;
		timing->elapsed = clock_now() - start;
	} while (!status && timing->elapsed < duration);

	for (size_t key = round.first; key < ROUND_KEYS && round.down && !status; key += round.step)
		compare(pair, rig->received + key * LANE_KEY_BYTES,
			rig->sent + key * LANE_KEY_BYTES, round.bytes);
	return status;
}

static int run_once(const struct pair_rig *rig, struct round round, struct pair *pair)
{
	return repeat(rig, round, 0, pair, &(struct timing){0});
}

static struct flow_rate rate_of(struct round round, struct timing timing)
{
	uint64_t bytes = timing.rounds * keys_of(round) * round.bytes;

	return (struct flow_rate){bytes_per_second(bytes, timing.elapsed), timing.rounds};
}

/* Each rank and epoch has other data, so nothing that was sent before can pass a check. */
static void renew_data(const struct pair_rig *rig, int rank, uint32_t epoch)
{
	struct pattern pattern = {KVL_F32, rig->team->workers, .epoch = epoch};

	for (; pattern.key < ROUND_KEYS; pattern.key++)
		pattern_fill(&pattern, rank, rig->sent + pattern.key * LANE_KEY_BYTES,
			     LANE_KEY_BYTES);
}

/* ---- A pair's measurements ------------------------------------------------------------------ */

/* time_flows takes two epochs, and runs once to warm up. */
enum { WARM_UP_EPOCH = 0, TIMED_EPOCH = 2, INCAST_EPOCH = 4 };

static int time_flow(const struct pair_rig *rig, enum flow flow, struct round round,
		     uint64_t duration, struct pair *pair)
{
	struct timing timing;
	int status = repeat(rig, round, duration, pair, &timing);

	pair->flows[flow] = rate_of(round, timing);
	return status;
}

static int time_flows(const struct pair_rig *rig, size_t lane, uint64_t duration, uint32_t epoch,
		      struct pair *pair)
{
	const struct lane_keys *sync = &rig->sync[lane], *async = &rig->async[lane];

	renew_data(rig, rig->team->rank, epoch);
	int status = run_once(rig, whole_round(async, NULL), pair);
	if (!status)
		status = time_flow(rig, FLOW_WRITE, whole_round(NULL, async), duration, pair);
	if (!status)
		status = time_flow(rig, FLOW_BOTH, whole_round(sync, async), duration, pair);
	if (!status)
		status = run_once(rig, whole_round(NULL, sync), pair);
	if (status)
		return status;

	renew_data(rig, rig->team->rank, epoch + 1);
	status = time_flow(rig, FLOW_UP, whole_round(sync, NULL), duration, pair);
	return status ? status : time_flow(rig, FLOW_DOWN, whole_round(NULL, sync), duration, pair);
}

static int time_messages(const struct pair_rig *rig, size_t lane, struct pair *pair)
{
	const struct round round = {.down = &rig->sync[lane], .step = 1, .bytes = SMALL_BYTES};
	struct timing timing;
	int status = repeat(rig, round, rig->duration, pair, &timing);

	pair->messages_per_second = rate_of(round, timing).bytes_per_second / SMALL_BYTES;
	return status;
}

/* Each pulls another few bytes of what was sent last. */
static int time_round_trips(const struct pair_rig *rig, size_t lane, struct pair *pair)
{
	struct kvl_op op = KVL_OP(.kind = KVL_OP_PULL, .key = rig->sync[lane].keys[0],
				  .dst = rig->received, .bytes = SMALL_BYTES);
	uint64_t end = clock_now() + rig->duration, now = 0;
	uint32_t count = 0;

	for (; count < MIN_ROUND_TRIPS || (now < end && count < MAX_ROUND_TRIPS); count++) {
		op.offset = (uint64_t)count * SMALL_BYTES % LANE_KEY_BYTES;
		pattern_poison(op.dst, SMALL_BYTES);

		uint64_t start = clock_now();
		int status = kvl_submit(rig->team->node, &op, 1, NULL);
		if (status)
			return status;
		now = clock_now();
		rig->samples[count] = now - start;
		compare(pair, op.dst, rig->sent + op.offset, SMALL_BYTES);
	}
	pair->round_trips = count;
	pair->round_trip = percentiles_of(rig->samples, count);
	return 0;
}

static int get_ends(const struct pair_rig *rig, size_t lane, const struct pair *pair,
		    struct kvl_link_end ends[END_COUNT])
{
	if (pair->transport == TRANSPORT_RDMA)
		nanosleep(&(struct timespec){.tv_nsec = COUNTER_LIFESPAN}, NULL);
	ends[AT_WORKER].size = ends[AT_LANE].size = sizeof(*ends);
	return kvl_link_ends(rig->team->node, lane, &ends[AT_WORKER], &ends[AT_LANE]);
}

/* A counter that wasn't there before, or was reset meanwhile, has no known rise and is dropped. */
static void subtract_counters(struct kvl_link_end *after, const struct kvl_link_end *before)
{
	unsigned kept = 0;

	for (unsigned i = 0; i < after->counter_count; i++) {
		struct kvl_device_counter counter = after->counters[i];

		for (unsigned j = 0; j < before->counter_count; j++) {
			const struct kvl_device_counter *old = &before->counters[j];

			if (!strcmp(old->name, counter.name) && old->value <= counter.value) {
				counter.value -= old->value;
				after->counters[kept++] = counter;
				break;
			}
		}
	}
	after->counter_count = kept;
}

static int get_risen_ends(const struct pair_rig *rig, size_t lane, const struct pair *pair,
			  const struct kvl_link_end before[END_COUNT],
			  struct kvl_link_end ends[END_COUNT])
{
	int status = get_ends(rig, lane, pair, ends);

	for (int end = 0; end < END_COUNT && !status; end++)
		subtract_counters(&ends[end], &before[end]);
	return status;
}

int pair_measure(const struct pair_rig *rig, size_t lane, struct pair *pair)
{
	struct kvl_link_counters link = {.size = sizeof(link)};
	struct kvl_link_end before[END_COUNT];
	int status = kvl_counters(rig->team->node, lane, &link);

	if (status)
		return status;
	*pair = (struct pair){rig->team->rank, link.rank, link.lane, .verified = true};
	for (enum transport each = TRANSPORT_RDMA; each <= TRANSPORT_TCP; each++)
		if (!strcmp(link.transport, kvi_transport_name(each)))
			pair->transport = each;

	/* One round of each flow maps the pages and opens TCP's window. */
	status = time_flows(rig, lane, 0, WARM_UP_EPOCH, pair);
	if (!status)
		status = get_ends(rig, lane, pair, before);
	if (!status)
		status = time_round_trips(rig, lane, pair);
	if (!status)
		status = time_messages(rig, lane, pair);
	if (!status)
		status = time_flows(rig, lane, rig->duration, TIMED_EPOCH, pair);
	return status ? status : get_risen_ends(rig, lane, pair, before, pair->ends);
}

/*
 * Sets of one key would wait for each other, so the workers divide the keys. Where there are more
 * workers than keys they share them, which is why all send the same data.
 */
int pair_measure_incast(const struct pair_rig *rig, size_t lane, struct pair *pair)
{
	struct team *team = rig->team;
	struct round round = {.up = &rig->sync[lane],
			      .first = team->rank % ROUND_KEYS,
			      .step = team->workers,
			      .bytes = LANE_KEY_BYTES};
	struct kvl_link_end before[END_COUNT];
	struct timing timing = {0};

	renew_data(rig, 0, INCAST_EPOCH);
	int status = get_ends(rig, lane, pair, before);
	if (!status)
		status = kvl_barrier(team->node);
	if (!status)
		status = repeat(rig, round, rig->duration, pair, &timing);

	/* Over the slowest worker's time, the workers' rates add up to the lane's. */
	uint64_t slowest[TEAM_VALUES] = {timing.elapsed};
	if (!status)
		status = team_max(team, slowest);
	timing.elapsed = slowest[0];
	pair->flows[FLOW_INCAST] = rate_of(round, timing);
	if (!status)
		status = get_risen_ends(rig, lane, pair, before, pair->incast_ends);
	/* The check's traffic is to show in no worker's counters. */
	if (!status)
		status = kvl_barrier(team->node);
	round.down = round.up;
	round.up = NULL;
	if (!status)
		status = run_once(rig, round, pair);
	return status ? status : kvl_barrier(team->node);
}
