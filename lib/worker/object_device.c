#include "worker/object_device.h"

enum { PUMP_SLOTS = 16 };
#define PUMP_SLOT_BYTES (2 * COPY_PART_BYTES)

/* What one slot moves at a time. */
struct run {
	struct object_request request;
	unsigned lane;
	const char *device;
};

struct slot {
	enum { SLOT_FREE, SLOT_COPIES, SLOT_AT_LANE } state;
	const struct run *run;
	struct copy *copy;
	struct object_piece *piece;
};

struct object_pump {
	struct object_routes *routes;
	struct stage *stage;
	enum direction direction;
	uint64_t slot_bytes;
	unsigned slot_count;
	struct slot slots[PUMP_SLOTS];

	struct object_piece *last; /* NULL unless it runs */
	const int *give_up;
	size_t count, started;
	struct run runs[];
};

static void copy(struct slot *slot)
{
	slot->state = SLOT_COPIES;
	kvi_stage_repeat_copy(slot->copy, slot->run->device, slot->run->request.bytes);
}

static void send_to_lane(struct object_pump *pump, struct slot *slot)
{
	slot->state = SLOT_AT_LANE;
	slot->piece->request = slot->run->request;
	kvi_object_piece_send(pump->routes, slot->piece, slot->run->lane);
}

/* After a failure it waits for no copy, since the stream might hold that back for long. */
static void advance(struct object_pump *pump)
{
	bool is_busy = false;

	for (struct slot *slot = pump->slots; slot < pump->slots + pump->slot_count; slot++) {
		if (slot->state == SLOT_COPIES && slot->copy->done == slot->copy->bytes) {
			slot->state = SLOT_FREE;
			if (pump->direction == TO_HOST && !*pump->give_up)
				send_to_lane(pump, slot);
		}
		if (slot->state == SLOT_FREE && pump->started < pump->count && !*pump->give_up) {
			slot->run = &pump->runs[pump->started++];
			if (pump->direction == TO_HOST)
				copy(slot);
			else
				send_to_lane(pump, slot);
		}
		is_busy |= slot->state == SLOT_AT_LANE || (slot->state && !*pump->give_up);
	}
	if (is_busy)
		return;
	kvi_object_piece_skip(pump->routes, pump->last);
	pump->last = NULL;
}

static void take_news(struct stage *stage)
{
	struct object_pump *pump = stage->owner;

	if (pump->last)
		advance(pump);
}

bool kvi_object_pump_take(struct object_pump *pump, const struct object_piece *piece)
{
	for (struct slot *slot = pump->slots; slot < pump->slots + pump->slot_count; slot++) {
		if (slot->piece != piece)
			continue;
		slot->state = SLOT_FREE;
		if (pump->direction == TO_DEVICE && !*pump->give_up)
			copy(slot);
		advance(pump);
		return true;
	}
	return false;
}

void kvi_object_pump_add(struct object_pump *pump, struct object_request request, unsigned lane,
			 const char *device)
{
	for (uint64_t at = 0; at < request.bytes; at += pump->slot_bytes) {
		struct run *run = &pump->runs[pump->count++];

		*run = (struct run){request, lane, device + at};
		run->request.offset += at;
		run->request.bytes = min_u64(request.bytes - at, pump->slot_bytes);
	}
}

static int compare_places(const void *left, const void *right)
{
	const struct run *a = left, *b = right;

	return (a->request.offset > b->request.offset) - (a->request.offset < b->request.offset);
}

/* In the order of their places in their stripes, the runs keep all the lanes busy. */
void kvi_object_pump_start(struct object_pump *pump, struct object_piece *last, const int *give_up)
{
	qsort(pump->runs, pump->count, sizeof(*pump->runs), compare_places);
	pump->last = last;
	pump->give_up = give_up;
	for (unsigned i = 0; i < pump->slot_count; i++)
		pump->slots[i].piece->owner = last->owner;
	advance(pump);
}

bool kvi_object_pump_awaits_stream(const struct object_pump *pump)
{
	return pump->last && !pump->stage->job.is_clear;
}

static int add_slots(struct object_pump *pump, unsigned count)
{
	const struct block *block = &pump->stage->block;

	for (; pump->slot_count < count; pump->slot_count++) {
		struct slot *slot = &pump->slots[pump->slot_count];
		char *room = block->start + pump->slot_count * pump->slot_bytes;

		slot->copy = kvi_stage_add_copy(pump->stage, pump->direction, room, NULL, 0);
		slot->piece = kvi_object_piece_new(pump->routes, pump);
		if (!slot->piece)
			return kvi_fail_memory("an op");
		slot->piece->buffer = (struct piece_buffer){room, block->region};
	}
	pump->stage->advance = take_news;
	pump->stage->owner = pump;
	return 0;
}

int kvi_object_pump_open(struct object_routes *routes, struct stager *stager,
			 const struct kvl_op *args, struct object_part *parts, size_t count,
			 struct object_pump **opened)
{
	struct stage_plan plan = {0};
	uint64_t largest = 0, runs = 0;
	int status = 0;

	lock_release(stager->lock);
	for (struct object_part *part = parts; !status && part < parts + count; part++) {
		status = kvi_stage_plan_add_any(stager, &plan, part->start, part->bytes,
						&part->is_on_device);
		if (part->is_on_device) {
			largest = max_u64(largest, part->bytes);
			runs += div_up(part->bytes, PUMP_SLOT_BYTES);
		}
	}
	kvi_lock(stager->lock);
	if (status || !runs)
		return status;

	/* The end of a stripe may cut one run in two. */
	size_t most_runs = runs + min_u64(routes->routes->count, MAX_STRIPES);
	struct object_pump *pump = *opened =
		calloc(1, sizeof(*pump) + most_runs * sizeof(struct run));
	unsigned slots = min_u64(runs, PUMP_SLOTS);

	if (!pump)
		return kvi_fail_memory("an op");
	pump->routes = routes;
	pump->direction = args->kind == KVL_OP_PUT ? TO_HOST : TO_DEVICE;
	pump->slot_bytes = stage_room(min_u64(largest, PUMP_SLOT_BYTES));
	plan.bytes = slots * pump->slot_bytes;
	plan.copies[pump->direction] = slots;
	status = kvi_stage_open(stager, &plan, args->stream, args->priority, &pump->stage);
	return status ? status : add_slots(pump, slots);
}

void kvi_object_pump_close(struct object_pump *pump)
{
	if (!pump)
		return;
	if (pump->stage)
		kvi_stage_close(pump->stage);
	for (unsigned i = 0; i < pump->slot_count; i++)
		kvi_object_piece_free(pump->routes, pump->slots[i].piece);
	free(pump);
}
