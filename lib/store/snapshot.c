#include "store/snapshot.h"

#include "base/error.h"
#include "store/update.h"

struct shard kvi_snapshot_take(const struct planes *planes, uint64_t first)
{
	struct shard shard = {
		.spec = &planes->store.spec,
		.updater = &planes->updater,
		.step = planes->step,
		.written = planes->store.written,
		.first = first,
		.units = planes->units,
		.planes = planes->set,
	};

	for (enum plane plane = 0; plane < PLANE_COUNT; plane++)
		shard.data[plane] = planes->data[plane];
	return shard;
}

int kvi_snapshot_adopt_updater(struct planes *planes, const struct saved_key *saved,
			       const struct custom_updater *custom)
{
	kvi_update_reset(planes);

	bool complete = kvi_update_change(planes, &saved->updater, custom);

	/* Momentum that is switched off for now still has its state. */
	for (size_t i = 0; complete && !custom && i < saved->shard_count; i++)
		if (saved->updater.kind == KVL_UPDATE_SGD &&
		    saved->shards[i].planes >> PLANE_STATE0 & 1)
			complete = kvi_planes_add(planes, PLANE_STATE0);
	planes->step = saved->step;
	planes->store.written = saved->written;
	return complete ? 0
			: kvi_fail(-ENOMEM, "key \"%s\": %s", planes->store.spec.name, kvl_error());
}
