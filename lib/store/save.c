#include "store/save.h"

#include "base/array.h"
#include "checkpoint/key.h"

struct shards {
	struct shard *list;
	size_t count, capacity;
};

static int take_snapshots(struct store *const *stores, size_t count, bool only_changes,
			  struct shards *shards)
{
	shards->count = 0;
	for (size_t i = 0; i < count; i++) {
		if (!array_reserve(shards->list, shards->capacity,
				   shards->count + MAX_STORE_SHARDS))
			return kvi_fail_memory("a checkpoint");
		shards->count += stores[i]->ops->snapshot(stores[i], only_changes,
							  shards->list + shards->count);
	}
	return 0;
}

/* Changes pile up from one save to the next, so at some size a new base costs less. */
static bool saves_much(const struct shards *shards)
{
	uint64_t in_base = 0, to_write = 0;

	for (size_t i = 0; i < shards->count * PLANE_COUNT; i++) {
		const struct shard *shard = &shards->list[i / PLANE_COUNT];
		enum plane plane = i % PLANE_COUNT;

		if (spec_is_table(shard->spec) && has_plane(shard->planes, plane))
			*(shard->scope.in_base ? &in_base : &to_write) +=
				shard->units * plane_unit_bytes(shard->spec, plane);
	}
	return in_base && to_write <= in_base / 2;
}

int kvi_stores_save(struct store *const *stores, size_t count, const struct saving *saving,
		    char **report)
{
	struct shards shards = {0};
	int status = take_snapshots(stores, count, saving->only_changes, &shards);
	bool in_full =
		status || !saves_much(&shards) || !kvi_base_link(saving->base, saving->draft);

	if (!status && in_full && saving->only_changes)
		status = take_snapshots(stores, count, false, &shards);
	if (!status)
		status = kvi_checkpoint_write(saving->draft, saving->server, shards.list,
					      shards.count, saving->base, saving->objects, report);
	for (size_t i = 0; !status && in_full && i < count; i++)
		if (stores[i]->ops->rebase)
			stores[i]->ops->rebase(stores[i]);
	free(shards.list);
	return status;
}
