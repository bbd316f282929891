/*
 * The parts of an object that are on a device. A pump moves them through a few slots of pinned
 * memory, so copies and transfers overlap, and an object of any size pins little. Unlike a round,
 * no put or get waits for another worker, so bounded room can't deadlock.
 */
#pragma once

#include "worker/object_route.h"

/* One of the caller's parts or rooms. */
struct object_part {
	char *start;
	uint64_t bytes;
	struct buffer *buffer; /* that holds it, or NULL */
	bool is_on_device;
};

struct object_pump;

/* Marks the parts that are on a device. If none is, there is no pump. Releases the lock. */
int kvi_object_pump_open(struct object_routes *routes, struct stager *stager,
			 const struct kvl_op *args, struct object_part *parts, size_t count,
			 struct object_pump **opened);
/* When this returns no copy is in flight. Harmless on NULL. */
void kvi_object_pump_close(struct object_pump *pump);

/* A write or a read whose buffer is at `device`. Each part has at most one for each lane. */
void kvi_object_pump_add(struct object_pump *pump, struct object_request request, unsigned lane,
			 const char *device);
/*
 * Its pieces have the owner of `last`, an idle piece, which is skipped when all is moved, or once
 * `*give_up` is set.
 */
void kvi_object_pump_start(struct object_pump *pump, struct object_piece *last, const int *give_up);
/* For an answered piece that is idle again. False if it isn't one of the pump's own. */
bool kvi_object_pump_take(struct object_pump *pump, const struct object_piece *piece);
bool kvi_object_pump_awaits_stream(const struct object_pump *pump);
