#include "links_pair.h"

#include "pattern.h"

#define ROUND_BYTES (KEYS_PER_LANE * LANE_KEY_BYTES)
/* The kernel may answer from a reading of an RDMA port's counters that is 10 ms and a tick old. */
#define COUNTER_LIFESPAN (25 * MILLISECOND)

enum { SMALL_BYTES = 8, MIN_ROUND_TRIPS = 10, MAX_ROUND_TRIPS = 1000000 };

/* A new key goes to the lane that holds the least, so the lanes fill evenly. */
static int declare_keys(struct pair_rig *rig)
{
	size_t wanted = rig->lane_count * KEYS_PER_LANE, missing = wanted;

	for (size_t number = 0; missing && number < 2 * wanted; number++) {
		const struct phrase name = phrase_of("bench/links/%zu", number);
		kvl_key *key;
		int status = kvl_declare(
			rig->team->node,
			KVL_KEY(.name = name.text, .count = LANE_KEY_BYTES / sizeof(float)), &key);
		if (status)
			return status;

		int lane = kvl_key_link(key, 0);
		if (lane >= 0 && kvl_key_link(key, 1) == -ENOENT &&
		    rig->lanes[lane].count < KEYS_PER_LANE) {
			rig->lanes[lane].keys[rig->lanes[lane].count++] = key;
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
		.lanes = calloc(lanes, sizeof(*rig->lanes)),
		.samples = calloc(MAX_ROUND_TRIPS, sizeof(*rig->samples)),
	};
	if (!rig->lanes || !rig->samples)
		return kvi_fail_memory("the measurements");
	int status = kvl_alloc(team->node, 2 * ROUND_BYTES, &buffer);
	if (status)
		return status;
	rig->sent = buffer;
	rig->received = rig->sent + ROUND_BYTES;
	return declare_keys(rig);
}

void pair_rig_close(struct pair_rig *rig)
{
	free(rig->lanes);
	free(rig->samples);
}

/* Repeats a round for the duration, and at least once. */
static int stream(const struct pair_rig *rig, size_t lane, uint32_t kind, uint64_t duration,
		  double *rate)
{
	struct kvl_op ops[KEYS_PER_LANE];
	uint64_t start = clock_now(), elapsed, bytes = 0;
	int status;

	for (size_t i = 0; i < KEYS_PER_LANE; i++) {
		ops[i] = KVL_OP(.kind = kind, .key = rig->lanes[lane].keys[i],
				.bytes = LANE_KEY_BYTES);
		if (kind == KVL_OP_SET)
			ops[i].src = rig->sent + i * LANE_KEY_BYTES;
		else
			ops[i].dst = rig->received + i * LANE_KEY_BYTES;
	}
	do {
		status = kvl_submit(rig->team->node, ops, KEYS_PER_LANE, NULL);
		bytes += ROUND_BYTES;
		elapsed = clock_now() - start;
	} while (!status && elapsed < duration);
	*rate = bytes_per_second(bytes, elapsed);
	return status;
}

static void compare(struct pair *pair, const char *got, const char *expected, size_t bytes)
{
	if (!pair->verified || !memcmp(got, expected, bytes))
		return;
	pair->verified = false;
	fprintf(stderr, "kvlane-bench: wrong data between worker %u and lane %u of server %u\n",
		pair->worker, pair->lane, pair->server);
}

/* Sends data that the lane has never had, and then gets it back. */
static int stream_both_ways(const struct pair_rig *rig, size_t lane, uint64_t duration,
			    struct pair *pair)
{
	struct pattern pattern = {KVL_F32, rig->team->workers,
				  .epoch = (uint32_t)(2 * lane) + (duration > 0)};

	for (; pattern.key < KEYS_PER_LANE; pattern.key++)
		pattern_fill(&pattern, rig->team->rank, rig->sent + pattern.key * LANE_KEY_BYTES,
			     LANE_KEY_BYTES);
	pattern_poison(rig->received, ROUND_BYTES);

	int status = stream(rig, lane, KVL_OP_SET, duration, &pair->bytes_per_second[AT_WORKER]);
	if (!status)
		status = stream(rig, lane, KVL_OP_PULL, duration, &pair->bytes_per_second[AT_LANE]);
	if (!status)
		compare(pair, rig->received, rig->sent, ROUND_BYTES);
	return status;
}

/* Each pulls another few bytes of what was sent last. */
static int time_round_trips(const struct pair_rig *rig, size_t lane, struct pair *pair)
{
	struct kvl_op op = KVL_OP(.kind = KVL_OP_PULL, .key = rig->lanes[lane].keys[0],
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

	/* One round each way maps the pages and opens TCP's window. */
	status = stream_both_ways(rig, lane, 0, pair);
	if (!status)
		status = get_ends(rig, lane, pair, before);
	if (!status)
		status = time_round_trips(rig, lane, pair);
	if (!status)
		status = stream_both_ways(rig, lane, rig->duration, pair);
	if (!status)
		status = get_ends(rig, lane, pair, pair->ends);
	for (int end = 0; end < END_COUNT && !status; end++)
		subtract_counters(&pair->ends[end], &before[end]);
	return status;
}
