#include "store/snapshot.h"

#include "base/error.h"
#include "store/update.h"

struct shard kvi_snapshot_take(const struct planes *planes, uint64_t first, uint64_t units)
{
	return (struct shard){
		.spec = &planes->store.spec,
		.updater = &planes->updater,
		.step = planes->step,
		.written = planes->store.written,
		.first = first,
		.units = units,
		.planes = planes->set,
	};
}

unsigned kvi_snapshot_planes(const struct planes *planes, const struct restoration *key)
{
	const struct saved_key *saved = key->saved;
	unsigned set = (planes->set & (1U << PLANE_VALUE | 1U << PLANE_MASTER)) |
		       kvi_update_state_planes(&saved->updater, key->custom);

	/* Momentum that is switched off for now still has its state. */
	for (size_t i = 0; saved->updater.kind == KVL_UPDATE_SGD && i < saved->shard_count; i++)
		set |= saved->shards[i].planes & 1U << PLANE_STATE0;
	return set;
}

int kvi_snapshot_adopt_updater(struct planes *planes, const struct restoration *key)
{
	const struct saved_key *saved = key->saved;
	int status = kvi_update_change(planes, &saved->updater, key->custom, NULL);
	unsigned lacking = kvi_snapshot_planes(planes, key) & ~planes->set;

	for_each_plane(plane, lacking)
		status = status ? status : kvi_planes_add(planes, plane, NULL);
	planes->step = saved->step;
	planes->store.written = saved->written;
	return status ? kvi_fail(status, "key \"%s\": %s", planes->store.spec.name, kvl_error())
		      : 0;
}
