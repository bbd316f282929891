/* Each lane's share of the data: its weight, and which keys have a stripe on it. */
#pragma once

#include "wire/stripes.h"

struct lane_entry {
	struct client *server;
	uint32_t index;
	uint32_t megabits; /* of its port, as in its record */
	uint64_t nic;
	uint32_t weight;
	uint64_t load; /* bytes */
	uint64_t held; /* those of them whose keys have been granted */
};

/*
 * A lane weighs its part of its port's speed, which all of the host's lanes on that port divide, up
 * to what a core can sum. One of unknown speed weighs as much as the lightest of the others. False
 * when memory runs out.
 */
bool kvi_shares_weigh(struct lane_entry *lanes, unsigned count);

unsigned kvi_shares_count_stripes(const struct spec *spec, unsigned lane_count);
/* Gives each of the key's stripes a lane of its own, and that lane's weight. */
void kvi_shares_choose(const struct lane_entry *lanes, unsigned lane_count, const struct spec *spec,
		       uint32_t *chosen, uint32_t *weights);
