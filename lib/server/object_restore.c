#include "server/object_restore.h"

#include "server/lane.h"

/* No lane's own ids have it. */
#define RESTORED_ID_BIT (UINT64_C(1) << 63)

/* So many keep a lane for about a millisecond. */
enum { NAMES_PER_CALL = 1024 };

/* The larger objects are staged first, so that the others fill the ends of their zones. */
#define SMALL_OBJECT_BYTES (64 * KiB)

struct object_restore {
	struct object_lanes lanes;
	struct reader reader;
	uint64_t last_id, last_version;
	uint64_t pass; /* of compaction */
	bool takes_small, has_small;
	struct object_store stores[]; /* for each lane */
};

/* NULL if memory is short. */
static struct blob *try_blob(struct object_store *store, uint64_t id, struct span stripe,
			     uint64_t object_bytes)
{
	if (stripe.offset)
		return kvi_blob_away(store, id, stripe.bytes);
	store->last_id = id - 1;
	return kvi_blob_at_home(store, stripe.bytes, object_bytes);
}

static bool add_zone(struct lane *lane, struct space *space, uint64_t block_bytes)
{
	struct space_zone *zone;

	if (kvi_space_map_zone(space->budget, space->size, block_bytes, &zone))
		return false;
	kvi_lane_adopt_region(lane, &zone->region, REGION_LOCAL_WRITE | REGION_REMOTE_READ);
	kvi_space_add_zone(space, zone);
	return true;
}

/* NULL if there is no room, even once the lanes have closed the gaps between their objects. */
static struct blob *make_blob(struct object_restore *restore, unsigned lane, struct span stripe,
			      uint64_t object_bytes)
{
	struct object_store *store = &restore->stores[lane];
	struct blob *blob;

	for (bool has_new_zone = false;
	     !(blob = try_blob(store, restore->last_id, stripe, object_bytes));) {
		if (!has_new_zone &&
		    add_zone(restore->lanes.own[lane], &store->space, stripe.bytes))
			has_new_zone = true;
		else if (!kvi_supplier_make_room(restore->lanes.supplier, store->space.budget,
						 stripe.bytes, restore->pass))
			break;
	}
	return blob;
}

static int fail_for_room(const struct object_restore *restore, const struct budget *budget)
{
	return kvi_fail(-ENOMEM,
			"it has no room for its part of the objects in %s, beside those that it "
			"holds: %s; delete objects first, give it more memory, or add servers",
			restore->reader.checkpoint->path, kvi_budget_text(budget).text);
}

static int stage_stripe(struct object_restore *restore, unsigned lane,
			const struct saved_object *object, uint64_t hash, struct span stripe)
{
	struct object_store *store = &restore->stores[lane];
	struct blob *replaced = NULL;
	struct blob *blob = make_blob(restore, lane, stripe, object->bytes);

	if (!blob)
		return fail_for_room(restore, store->space.budget);
	blob->missing = 0;

	int status = kvi_saved_object_read(&restore->reader, object, stripe, blob->block.start);

	if (stripe.offset)
		return status;
	if (!status && kvi_object_commit(store, object->name, hash, blob, &replaced))
		status = fail_for_room(restore, store->space.budget);
	kvi_blob_let_go(store, blob);
	if (!replaced)
		return status;
	kvi_blob_let_go(store, replaced);
	return kvi_saved_object_fail_repeated(&restore->reader, object);
}

/* Every server visits the same objects in the same order, and so gives each the same id. */
static int stage_object(void *context, const struct saved_object *object)
{
	struct object_restore *restore = context;
	bool is_small = object->bytes <= SMALL_OBJECT_BYTES;

	restore->has_small |= is_small;
	if (is_small != restore->takes_small)
		return 0;

	uint64_t hash;
	unsigned home = kvi_object_lanes_home(&restore->lanes, object->name, &hash);
	int status = 0;

	restore->last_id = (restore->last_id + 1) | RESTORED_ID_BIT;
	restore->last_version = max_u64(restore->last_version, object->version);
	for (unsigned lane = 0; lane < restore->lanes.count && !status; lane++) {
		struct span stripe;

		if (kvi_object_lanes_stripe(&restore->lanes, lane, home, object->bytes, &stripe))
			status = stage_stripe(restore, lane, object, hash, stripe);
	}
	return status;
}

/* Every server frees the stripes that it has staged. */
static void ignore_orphan(struct object_store *store, uint64_t stripes_id)
{
	(void)store;
	(void)stripes_id;
}

int kvi_object_restore_stage(const struct object_lanes *lanes, struct kvl_part listed_lanes,
			     uint64_t id_seed, const struct checkpoint *checkpoint,
			     struct object_restore **staged)
{
	struct object_restore *restore = *staged =
		calloc(1, sizeof(*restore) + lanes->count * sizeof(restore->stores[0]));

	if (!restore)
		return kvi_fail_memory("a checkpoint");
	restore->lanes = *lanes;
	restore->last_id = id_seed;
	restore->pass = ++lanes->supplier->passes;
	for (unsigned i = 0; i < lanes->count; i++) {
		restore->stores[i].orphaned = ignore_orphan;
		kvi_object_store_init(&restore->stores[i], lanes->own[i]->config.budget);
	}

	int status = kvi_object_lanes_place(&restore->lanes, listed_lanes);

	kvi_reader_open(&restore->reader, checkpoint);
	if (!status)
		status = kvi_saved_objects_walk(&restore->reader, stage_object, restore);
	restore->takes_small = true;
	if (!status && restore->has_small)
		status = kvi_saved_objects_walk(&restore->reader, stage_object, restore);
	kvi_reader_close(&restore->reader);
	return status;
}

static void place_here(struct lane *lane, void *argument)
{
	struct object_restore *restore = argument;
	struct object_store *store = &lane->pipeline.objects.store;

	kvi_lane_objects_hold(&lane->pipeline.objects, HOLD_NAMES);
	kvi_object_store_absorb(store, &restore->stores[lane->config.index]);
	/* The clock of the host that made a saved version may have been ahead of this one's. */
	store->last_version = max_u64(store->last_version, restore->last_version);
}

void kvi_object_restore_place(struct object_restore *restore)
{
	for (unsigned i = 0; i < restore->lanes.count; i++)
		kvi_lane_call(restore->lanes.own[i], place_here, restore);
}

struct publishing {
	bool discards;
	bool is_over;
	struct failure failure;
};

static void publish_here(struct lane *lane, void *argument)
{
	struct lane_objects *objects = &lane->pipeline.objects;
	struct publishing *publishing = argument;
	struct arrival arrival;

	for (unsigned i = 0; i < NAMES_PER_CALL && !publishing->is_over; i++) {
		publishing->is_over = !kvi_object_take_arrival(&objects->store, &arrival);
		if (publishing->is_over)
			return;

		int status = publishing->discards ? 0 : kvi_lane_objects_publish(objects, &arrival);

		kvi_blob_let_go(&objects->store, arrival.blob);
		if (status)
			kvi_failure_set(&publishing->failure, status, "%s", kvl_error());
		publishing->is_over = status;
	}
}

static int empty_arrivals(const struct object_lanes *lanes, bool discards)
{
	int status = 0;

	for (unsigned i = 0; i < lanes->count && !status; i++) {
		struct publishing publishing = {.discards = discards};

		while (!status && !publishing.is_over)
			status = kvi_object_lanes_call(lanes, i, publish_here, &publishing);
		if (!status)
			status = kvi_failure_raise(&publishing.failure);
	}
	return status;
}

int kvi_object_restore_publish(struct object_restore *restore)
{
	return empty_arrivals(&restore->lanes, false);
}

void kvi_object_restore_end(struct object_restore *restore)
{
	if (!restore)
		return;
	empty_arrivals(&restore->lanes, true);
	for (unsigned i = 0; i < restore->lanes.count; i++) {
		kvi_object_store_close(&restore->stores[i]);
		kvi_lane_unmap_zones(restore->lanes.own[i], &restore->stores[i].space.retired);
	}
	kvi_object_map_destroy(&restore->lanes.map);
	free(restore);
}
