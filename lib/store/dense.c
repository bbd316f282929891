/* The store of a span of a value. The value lies in an arena, where links can reach it. */
#include "base/error.h"
#include "checkpoint/key.h"
#include "checkpoint/read.h"
#include "store/snapshot.h"
#include "store/update.h"

struct dense {
	struct planes planes;
	struct block block;
};

static struct block *block_of(struct store *store)
{
	return &container_of(store, struct dense, planes.store)->block;
}

static struct arena *arena_of(const struct store *store)
{
	return store->spec.mode == KVL_MODE_SYNC ? &store->context->sync_values
						 : &store->context->async_values;
}

/* The elements of the stripe that a span of the whole value's bytes is. */
static struct span units_of(const struct store *store, struct span part)
{
	return (struct span){dtype_count(store->spec.dtype, part.offset - store->span.offset),
			     dtype_count(store->spec.dtype, part.bytes)};
}

static uint64_t first_element(const struct store *store)
{
	return dtype_count(store->spec.dtype, store->span.offset);
}

static int dense_init(struct store *store)
{
	struct planes *planes = planes_of(store);
	struct block *block = block_of(store);
	struct budget *budget = store->context->budget;

	kvi_planes_init(planes);
	if (kvi_budget_take(budget, store->span.bytes, "a value"))
		return -ENOMEM;

	int status = kvi_arena_alloc(arena_of(store), VERSION_OFFSET + store->span.bytes, block);

	if (status) {
		kvi_budget_give(budget, store->span.bytes);
		return kvi_fail(status, "%s; %s", kvl_error(), kvi_budget_text(budget).text);
	}
	store->region = block->region;
	store->version = (uint64_t *)block->start;
	*store->version = 1;
	store->value = block->start + VERSION_OFFSET;
	planes->data[PLANE_VALUE].chunks = &store->value; /* which the column doesn't own */
	planes->set = 1U << PLANE_VALUE;
	planes->capacity = dtype_count(store->spec.dtype, store->span.bytes);
	return kvi_update_init(planes);
}

static void dense_free(struct store *store)
{
	if (!store->value)
		return;
	kvi_update_release(planes_of(store));
	for (enum plane plane = PLANE_MASTER; plane < PLANE_IDS; plane++)
		kvi_planes_drop(planes_of(store), plane);
	kvi_budget_give(store->context->budget, store->span.bytes);
	if (!store->context->closing)
		kvi_arena_free(arena_of(store), block_of(store));
}

static int dense_check(const struct store *store, struct store_request *request)
{
	const struct request_record *record = request->record;
	const struct span range = {record->offset, record->bytes};

	if (op_needs_table(record->kind))
		return kvi_fail(-EPROTO, "the key is no table");
	if (is_rangeless(record))
		return kvi_update_check_rangeless(store, request);
	if (record->flags & REQUEST_ROWS)
		return kvi_fail(-EPROTO, "it mistakes a value for a table");
	if (!spec_has_range(&store->spec, range))
		return kvi_fail(-EPROTO, "its range is not within the value");
	if (!record->src_access && !spec_is_round(&store->spec, record->kind) &&
	    !op_is_pull(record->kind))
		return kvi_fail(-EPROTO, "it has no value");
	request->part = span_clip(range, store->span);
	request->sizes = request_sizes(&store->spec, record->kind, 0, request->part.bytes);
	request->contributes = record->src_access != ACCESS_NONE;
	request->buffered = op_is_on_state(record->kind);
	return 0;
}

static uint64_t unit_at(const struct sink *sink, uint64_t offset)
{
	const struct store *store = sink->owner;

	return dtype_count(store->spec.dtype, (uint64_t)(sink->memory - store->value) + offset);
}

static void aim_push(const struct sink *sink, uint64_t offset, struct update *scratch,
		     struct sum_pass *pass)
{
	const struct planes *planes = planes_of(sink->owner);
	uint64_t unit = unit_at(sink, offset);

	kvi_update_aim(planes, kvi_update_step(planes, sink->step, scratch), unit,
		       first_element(&planes->store) + unit, pass);
}

static void refresh_master(const struct sink *sink, uint64_t offset, size_t bytes)
{
	const struct store *store = sink->owner;

	kvi_planes_refresh_master(
		planes_of(store),
		(struct span){unit_at(sink, offset), dtype_count(store->spec.dtype, bytes)});
}

static void dense_bind(struct store *store, const struct store_request *first, uint32_t inputs,
		       struct sink *sink)
{
	struct planes *planes = planes_of(store);
	const struct spec *spec = &store->spec;
	bool has_master = spec->flags & KVL_KEY_MASTER_COPY;

	*sink = (struct sink){
		.memory = store->value + (first->part.offset - store->span.offset),
		.region = store->region,
		.dtype = KVL_U8,
		.owner = store,
	};
	if (!op_is_push(first->record->kind)) {
		sink->written = has_master ? refresh_master : NULL;
		return;
	}
	sink->dtype = spec->dtype;
	sink->compression = spec->compression;
	sink->threshold = spec->threshold;
	sink->mean = spec->reduce == KVL_REDUCE_MEAN;
	sink->aim = store->assigns && !has_master ? NULL : aim_push;
	sink->step = planes->step += inputs > 0;
}

static int dense_apply(struct store *store, struct store_request *first, uint32_t inputs)
{
	struct planes *planes = planes_of(store);
	enum plane plane = plane_of_state(first->record);
	int status = 0;

	if (!op_is_on_state(first->record->kind))
		return kvi_update_apply_setting(planes, first);

	const struct span units = units_of(store, first->part);

	if (!inputs) {
		kvi_planes_read(planes, plane, units, first->result);
		kvi_update_reveal_initial(planes, plane, first->result, units.bytes);
	} else if (!(status = kvi_update_check_has(planes, plane))) {
		kvi_planes_write(planes, plane, units, first->input);
	}
	return status;
}

static void dense_settle(struct store *store, struct store_request *request, bool was_applied)
{
	(void)was_applied;
	kvi_update_settle(planes_of(store), request);
}

static void dense_forget(struct store *store, unsigned rank)
{
	kvi_update_forget(planes_of(store), rank);
}

static size_t dense_snapshot(const struct store *store, bool only_changes, struct shard *shard)
{
	const struct planes *planes = planes_of(store);

	(void)only_changes;
	*shard = kvi_snapshot_take(planes, first_element(store), planes->capacity);
	for_each_plane(plane, planes->set)
		shard->data[plane] = plane_at(planes, plane, 0);
	return 1;
}

static int dense_measure(const struct restoration *key, int64_t *growth)
{
	for (size_t i = 0; i < key->count; i++) {
		const struct planes *planes = planes_of(key->stores[i]);

		*growth += (int64_t)(kvi_planes_bytes(planes, kvi_snapshot_planes(planes, key)) -
				     kvi_planes_bytes(planes, planes->set));
	}
	return 0;
}

static void dense_vacate(struct store *store)
{
	kvi_update_reset(planes_of(store));
}

static int restore_stripe(struct store *store, const struct restoration *key)
{
	const struct saved_key *saved = key->saved;
	struct planes *planes = planes_of(store);
	const struct span own = {first_element(store), planes->capacity};
	int status = kvi_snapshot_adopt_updater(planes, key);

	store_begin_write(store);
	for (size_t i = 0; !status && i < saved->shard_count; i++) {
		const struct saved_shard *shard = &saved->shards[i];
		const struct span part = span_clip((struct span){shard->first, shard->units}, own);
		const struct span units = {part.offset - own.offset, part.bytes};

		for (enum plane plane = 0; part.bytes && !status && plane < PLANE_IDS; plane++)
			if (has_plane(shard->planes & planes->set, plane))
				status = kvi_reader_read(key->reader, saved, shard, plane,
							 part.offset - shard->first, part.bytes,
							 plane_at(planes, plane, units.offset));
		if (!has_plane(shard->planes, PLANE_MASTER))
			kvi_planes_refresh_master(planes, units);
	}
	return status;
}

static int dense_restore(const struct restoration *key)
{
	int status = 0;

	for (size_t i = 0; i < key->count && !status; i++)
		status = restore_stripe(key->stores[i], key);
	return status;
}

const struct store_ops kvi_dense_store = {
	.size = sizeof(struct dense),
	.init = dense_init,
	.free = dense_free,
	.check = dense_check,
	.bind = dense_bind,
	.apply = dense_apply,
	.settle = dense_settle,
	.forget = dense_forget,
	.snapshot = dense_snapshot,
	.measure = dense_measure,
	.vacate = dense_vacate,
	.restore = dense_restore,
};
