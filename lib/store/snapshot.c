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

int kvi_snapshot_adopt_updater(struct planes *planes, const struct saved_key *saved,
			       const struct custom_updater *custom)
{
	kvi_update_reset(planes);

	int status = kvi_update_change(planes, &saved->updater, custom, STATE_TEXT);

	/* Momentum that is switched off for now still has its state. */
	for (size_t i = 0; !status && !custom && i < saved->shard_count; i++)
		if (saved->updater.kind == KVL_UPDATE_SGD &&
		    saved->shards[i].planes >> PLANE_STATE0 & 1)
			status = kvi_planes_add(planes, PLANE_STATE0, STATE_TEXT);
	planes->step = saved->step;
	planes->store.written = saved->written;
	return status ? kvi_fail(status, "key \"%s\": %s", planes->store.spec.name, kvl_error())
		      : 0;
}
