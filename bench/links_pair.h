/* Measures the link between this worker and one lane, by sets and pulls of keys on that lane. */
#pragma once

#include "stats.h"
#include "team.h"

/* A round of the bandwidth moves all of a lane's keys. Each is too small to be striped. */
enum { KEYS_PER_LANE = 32 };
#define LANE_KEY_BYTES (256 * KiB)

enum { AT_WORKER, AT_LANE, END_COUNT };

/* It travels to worker 0 as it is. */
struct pair {
	uint32_t worker, server, lane;
	uint32_t transport, verified, round_trips;
	struct percentiles round_trip;
	double bytes_per_second[END_COUNT];  /* by the end that sends */
	struct kvl_link_end ends[END_COUNT]; /* with each counter's rise over the measurement */
};

struct lane_keys {
	kvl_key *keys[KEYS_PER_LANE];
	unsigned count;
};

/* What a worker needs for all of its pairs. The node owns the keys and the buffers. */
struct pair_rig {
	struct team *team;
	uint64_t duration; /* of each of a pair's three measurements */
	size_t lane_count;
	struct lane_keys *lanes;
	char *sent, *received;
	uint64_t *samples;
};

/* Close it whatever opening returns. */
int pair_rig_open(struct pair_rig *rig, struct team *team, uint64_t duration);
void pair_rig_close(struct pair_rig *rig);

/* No other worker may be measuring. Wrong data is no error, but leaves `verified` 0. */
int pair_measure(const struct pair_rig *rig, size_t lane, struct pair *pair);

/* As a table or as JSON, with the slow ones marked. */
int pairs_print(const struct pair *pairs, size_t count, bool json);
