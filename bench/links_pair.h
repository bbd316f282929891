/* Measures the link between this worker and one lane, by sets and pulls of keys on that lane. */
#pragma once

#include "stats.h"
#include "team.h"

/* A round moves this many of a lane's keys. Each is too small to be striped. */
enum { ROUND_KEYS = 32 };
#define LANE_KEY_BYTES (256 * KiB)

enum { AT_WORKER, AT_LANE, END_COUNT };

/* What each is made of, and what that comes to on RDMA. */
enum flow {
	FLOW_UP,     /* sets: the lane READs */
	FLOW_DOWN,   /* pulls of sync keys that this worker set last: the worker READs */
	FLOW_WRITE,  /* pulls of async keys, which no worker may read by itself: the lane WRITEs */
	FLOW_BOTH,   /* up and write at once */
	FLOW_INCAST, /* up, from all the workers at once */
	FLOW_COUNT
};

/* pair_measure times the round trips, the message rate, and each flow before the incast. */
enum { PAIR_MEASUREMENTS = 2 + FLOW_INCAST };

struct flow_rate {
	double bytes_per_second; /* in one direction */
	uint64_t rounds;
};

/* It travels to worker 0 as it is. */
struct pair {
	uint32_t worker, server, lane;
	uint32_t transport, verified, round_trips;
	struct percentiles round_trip;
	double messages_per_second;
	struct flow_rate flows[FLOW_COUNT];
	/* With each counter's rise while the pair was alone, and during the incast. */
	struct kvl_link_end ends[END_COUNT], incast_ends[END_COUNT];

	/* Worker 0 adds up the incast's bytes a second: all, and those through this lane end's
	 * port. */
	double incast_total, incast_at_port;
	uint32_t incast_workers;
};

static inline bool pair_is_within_host(const struct pair *pair)
{
	return !strcmp(pair->ends[AT_WORKER].host, pair->ends[AT_LANE].host);
}

struct lane_keys {
	kvl_key *keys[ROUND_KEYS];
	unsigned count;
};

/* What a worker needs for all of its pairs. The node owns the keys and the buffers. */
struct pair_rig {
	struct team *team;
	uint64_t duration; /* of each measurement */
	size_t lane_count;
	struct lane_keys *sync, *async; /* by lane */
	char *sent, *received;
	uint64_t *samples;
};

/* Close it whatever opening returns. */
int pair_rig_open(struct pair_rig *rig, struct team *team, uint64_t duration);
void pair_rig_close(struct pair_rig *rig);

/* No other worker may be measuring. Wrong data is no error, but leaves `verified` 0. */
int pair_measure(const struct pair_rig *rig, size_t lane, struct pair *pair);

/* All the workers call this together, each for its pair that pair_measure has filled in. */
int pair_measure_incast(const struct pair_rig *rig, size_t lane, struct pair *pair);

/* As tables or as JSON, with the slow ones marked. `label` may be NULL. */
int pairs_print(const struct pair *pairs, size_t count, bool json, const char *label);
