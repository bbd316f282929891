#include "cluster/shares.h"

#include "mem/placement.h"

/* Below this a stripe's extra messages cost more than its lane's help is worth. */
#define MIN_STRIPE_BYTES (256 * KiB)

_Static_assert((int)CORE_MEGABITS <= MAX_WEIGHT, "a weight is in Mb/s");

struct port_user {
	uint64_t nic;
	struct lane_entry *lane;
};

static int compare_ports(const void *left, const void *right)
{
	const struct port_user *a = left, *b = right;

	return (a->nic > b->nic) - (a->nic < b->nic);
}

bool kvi_shares_weigh(struct lane_entry *lanes, unsigned count)
{
	struct port_user *users = calloc(count, sizeof(*users));
	uint32_t lightest = CORE_MEGABITS;

	if (!users)
		return false;
	for (unsigned i = 0; i < count; i++)
		users[i] = (struct port_user){lanes[i].nic, &lanes[i]};
	qsort(users, count, sizeof(*users), compare_ports);
	for (unsigned first = 0, end = 0; first < count; first = end) {
		while (end < count && users[end].nic == users[first].nic)
			end++;
		for (unsigned i = first; i < end; i++) {
			struct lane_entry *lane = users[i].lane;

			lane->weight = min_u64(div_up(lane->megabits, end - first), CORE_MEGABITS);
			if (lane->weight)
				lightest = min_u64(lightest, lane->weight);
		}
	}
	for (unsigned i = 0; i < count; i++)
		lanes[i].weight = max_u64(lanes[i].weight, lightest);
	free(users);
	return true;
}

/* Nobody knows how large a table will be, so it goes on every lane. */
static uint64_t expected_bytes(const struct spec *spec)
{
	return spec_is_table(spec) ? MAX_VALUE_BYTES : spec_bytes(spec);
}

unsigned kvi_shares_count_stripes(const struct spec *spec, unsigned lane_count)
{
	return clamp_u64(expected_bytes(spec) / MIN_STRIPE_BYTES, 1,
			 min_u64(lane_count, MAX_STRIPES));
}

/* How long it would take over all that it holds, with so many more bytes. */
static double time_with(const struct lane_entry *lane, uint64_t bytes)
{
	return (double)(lane->load + bytes) / lane->weight;
}

/* Among equals, a first lane goes before a second one, which spreads the keys over servers. */
static bool goes_before(const struct lane_entry *a, const struct lane_entry *b, uint64_t bytes)
{
	double time_a = time_with(a, bytes), time_b = time_with(b, bytes);

	return time_a < time_b || (time_a == time_b && a->index < b->index);
}

void kvi_shares_choose(const struct lane_entry *lanes, unsigned lane_count, const struct spec *spec,
		       uint32_t *chosen, uint32_t *weights)
{
	unsigned stripes = kvi_shares_count_stripes(spec, lane_count), count = 0;
	uint64_t bytes = expected_bytes(spec) / stripes;

	/* An insertion sort that keeps only the best. */
	for (uint32_t id = 0; id < lane_count; id++) {
		unsigned at = count;

		for (; at && goes_before(&lanes[id], &lanes[chosen[at - 1]], bytes); at--)
			if (at < stripes)
				chosen[at] = chosen[at - 1];
		if (at < stripes)
			chosen[at] = id;
		count += count < stripes;
	}
	for (unsigned i = 0; i < count; i++)
		weights[i] = lanes[chosen[i]].weight;
}
