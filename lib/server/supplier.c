#include "server/supplier.h"

#include "server/lane.h"

/* What the supplier brings a lane, and what it takes away. */
struct visit {
	struct space_zone *zone;
	struct failure refusal; /* of the starved call, should it still be that */

	struct list retired;
	uint64_t starved;      /* the handle of the call that these visits are for, or 0 */
	uint64_t wanted_bytes; /* by that call */
	uint64_t space_size;
	uint64_t pass;
};

static void visit_here(struct lane *lane, void *argument)
{
	struct lane_objects *objects = &lane->pipeline.objects;
	struct space *space = &objects->store.space;
	struct visit *visit = argument;

	if (visit->zone)
		kvi_space_add_zone(space, visit->zone);
	visit->zone = NULL;

	const struct object_call *call = kvi_lane_objects_feed(objects);

	/* The next call takes its turn after those of other lanes. */
	if (call && visit->starved && slab_handle(call) != visit->starved)
		call = NULL;
	if (call && kvi_failure_raise(&visit->refusal)) {
		kvi_lane_objects_refuse_starved(objects);
		call = NULL;
	}
	list_move_all(&visit->retired, &space->retired);
	visit->starved = call ? slab_handle(call) : 0;
	visit->wanted_bytes = call ? call->request.stripe_bytes : 0;
	visit->space_size = space->size;
	lane->awaits_supplier = call;
}

struct effort {
	uint64_t pass;
	uint64_t free_bytes;
	bool helped;
	struct list retired;
};

static void retire_spares_here(struct lane *lane, void *argument)
{
	struct space *space = &lane->pipeline.objects.store.space;
	struct effort *effort = argument;

	effort->helped |= kvi_space_retire_spares(space);
	effort->free_bytes += space->size - space->used;
	list_move_all(&effort->retired, &space->retired);
}

static void compact_here(struct lane *lane, void *argument)
{
	struct space *space = &lane->pipeline.objects.store.space;
	struct effort *effort = argument;

	effort->helped |= kvi_space_compact(space, effort->pass);
	list_move_all(&effort->retired, &space->retired);
}

/* The caller is about to map what the budget has got back, so that must be unmapped first. */
static bool call_all(const struct supplier *supplier, void (*function)(struct lane *, void *),
		     struct effort *effort)
{
	list_init(&effort->retired);
	for (unsigned i = 0; i < *supplier->lane_count; i++) {
		kvi_lane_call(supplier->lanes[i], function, effort);
		kvi_lane_unmap_zones(supplier->lanes[i], &effort->retired);
	}
	return effort->helped;
}

bool kvi_supplier_make_room(const struct supplier *supplier, const struct budget *budget,
			    uint64_t bytes, uint64_t pass)
{
	struct effort effort = {.pass = pass};

	if (call_all(supplier, retire_spares_here, &effort))
		return true;
	return bytes <= effort.free_bytes + kvi_budget_left(budget) &&
	       call_all(supplier, compact_here, &effort);
}

static void supply(struct supplier *supplier, struct lane *lane, struct visit *visit)
{
	struct budget *budget = lane->config.budget;
	int status =
		kvi_space_map_zone(budget, visit->space_size, visit->wanted_bytes, &visit->zone);

	if (!status) {
		kvi_lane_adopt_region(lane, &visit->zone->region,
				      REGION_LOCAL_WRITE | REGION_REMOTE_READ);
		kvi_failure_set(&visit->refusal, -ENOMEM, "%s; give it more memory, or add servers",
				kvi_budget_text(budget).text);
		return;
	}
	visit->zone = NULL;
	if (!kvi_supplier_make_room(supplier, budget, visit->wanted_bytes, visit->pass))
		kvi_failure_set(&visit->refusal, status, "%s", kvl_error());
}

static void serve(void *owner, const char *data, size_t bytes)
{
	struct supplier *supplier = owner;
	struct visit visit = {.pass = ++supplier->passes};
	unsigned index;

	memcpy(&index, data, bytes);

	struct lane *lane = supplier->lanes[index];

	list_init(&visit.retired);
	for (;;) {
		bool runs = kvi_lane_call(lane, visit_here, &visit);

		if (visit.zone)
			list_append(&visit.retired, &visit.zone->node);
		kvi_lane_unmap_zones(lane, &visit.retired);
		if (!runs || !visit.starved)
			return;
		supply(supplier, lane, &visit);
	}
}

int kvi_supplier_open(struct supplier *supplier, struct lane *const *lanes,
		      const unsigned *lane_count)
{
	*supplier = (struct supplier){.lanes = lanes, .lane_count = lane_count};
	kvi_workqueue_init(&supplier->queue, serve, supplier);
	return kvi_workqueue_start(&supplier->queue, "kvl-memory");
}

void kvi_supplier_close(struct supplier *supplier)
{
	kvi_workqueue_close(&supplier->queue);
}
