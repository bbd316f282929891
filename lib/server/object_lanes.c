#include "server/object_lanes.h"

#include "server/lane.h"
#include "wire/message.h"

/* False unless each makes sense, and this server's are in a row. */
static bool read_weights(struct object_lanes *lanes, const char *listed, size_t count,
			 uint32_t *weights)
{
	unsigned found = 0;

	for (size_t i = 0; i < count; i++) {
		struct listed_lane lane;

		memcpy(&lane, listed + i * sizeof(lane), sizeof(lane));
		weights[i] = lane.weight;
		if (!lane.weight || lane.weight > MAX_WEIGHT)
			return false;
		if (lane.server != (uint32_t)lanes->control->assign.server)
			continue;
		if (!found)
			lanes->first = (unsigned)i;
		if (i != lanes->first + found++)
			return false;
	}
	return found == lanes->count;
}

int kvi_object_lanes_place(struct object_lanes *lanes, struct kvl_part listed)
{
	size_t count = listed.bytes / sizeof(struct listed_lane);
	uint32_t *weights = calloc(count + 1, sizeof(*weights));
	int status = 0;

	if (weights && (count > (size_t)MAX_SERVERS * MAX_LANES ||
			!read_weights(lanes, listed.data, count, weights)))
		status = kvi_fail(-EPROTO, "a list of the job's lanes makes no sense");
	else if (!weights || !kvi_object_map_init(&lanes->map, weights, (unsigned)count))
		status = kvi_fail_memory("the list of lanes");
	free(weights);
	return status;
}

static void hold_here(struct lane *lane, void *hold)
{
	kvi_lane_objects_hold(&lane->pipeline.objects, *(const enum object_hold *)hold);
}

void kvi_object_lanes_hold(const struct object_lanes *lanes, enum object_hold hold)
{
	for (unsigned i = 0; i < lanes->count; i++)
		kvi_lane_call(lanes->own[i], hold_here, &hold);
}

int kvi_object_lanes_call(const struct object_lanes *lanes, unsigned index,
			  void (*function)(struct lane *, void *), void *argument)
{
	return kvi_lane_call(lanes->own[index], function, argument)
		       ? 0
		       : kvi_fail(-ECANCELED, "the job has ended");
}

unsigned kvi_object_lanes_home(const struct object_lanes *lanes, const char *name, uint64_t *hash)
{
	*hash = kvi_object_hash(lanes->control->assign.job_id, name, strlen(name));
	return kvi_object_home(&lanes->map, *hash);
}

bool kvi_object_lanes_stripe(const struct object_lanes *lanes, unsigned index, unsigned home,
			     uint64_t object_bytes, struct span *stripe)
{
	const struct object_map *map = &lanes->map;
	unsigned place = (lanes->first + index + map->lanes - home) % map->lanes;

	if (place >= kvi_object_stripe_count(map, object_bytes))
		return false;
	*stripe = kvi_object_stripe(map, home, object_bytes, place);
	return stripe->bytes || !place;
}
