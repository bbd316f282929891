/*
 * A lane's side of the protocol in wire/object.h: what each step does to the store.
 *
 * A call that needs memory which the lane lacks is starved. It waits, and no other does, while the
 * server's supplier maps a zone or gives up; see supplier.h.
 */
#pragma once

#include "server/object_waits.h"
#include "store/object_snapshot.h"

/* Which calls wait for a checkpoint. Reads under a lease, releases and drops never do. */
enum object_hold { HOLD_NOTHING, HOLD_WRITES, HOLD_NAMES /* writes, and reads by name */ };

struct lane_objects {
	struct control_client *control;
	struct engine *engine;
	struct object_store store;
	struct object_peers peers;
	struct object_waits waits;
	struct list early; /* calls that came before the lane's start */
	struct list starved;
	enum object_hold hold;
	struct list held;
	struct object_snapshot snapshot;
	uint64_t next_tick; /* of the space, or 0 */
};

/* Close them whatever this returns, once the links are closed. That retires the space's zones. */
int kvi_lane_objects_open(struct lane_objects *objects, struct control_client *control,
			  struct engine *engine, struct budget *budget, unsigned lane);
void kvi_lane_objects_close(struct lane_objects *objects);
void kvi_lane_objects_start(struct lane_objects *objects);

/* As kvi_object_call_open. */
int kvi_lane_objects_receive(struct lane_objects *objects, struct peer *peer,
			     const struct record *record);
/* For one that `moves_object`, each time that it comes back from the engine. */
void kvi_lane_objects_end_task(struct lane_objects *objects, struct lane_task *task);
/* Once its link is closed. Only what it has in the engine remains, and comes to nothing. */
void kvi_lane_objects_forget(struct lane_objects *objects, unsigned rank);

/* Runs the calls that need wait no longer. */
void kvi_lane_objects_hold(struct lane_objects *objects, enum object_hold hold);
/* Makes a restored version the newest, as a put would. */
int kvi_lane_objects_publish(struct lane_objects *objects, const struct arrival *arrival);

static inline bool lane_objects_have_timers(const struct lane_objects *objects)
{
	return objects->waits.by_deadline.root || space_needs_ticks(&objects->store.space);
}

/* Returns when the next is due. */
uint64_t kvi_lane_objects_run_timers(struct lane_objects *objects, uint64_t now);

static inline bool lane_objects_need_supplier(const struct lane_objects *objects)
{
	return !list_empty(&objects->starved) || !list_empty(&objects->store.space.retired);
}

/* Tries the starved calls again, in order. Gives the first that still is, or NULL. */
const struct object_call *kvi_lane_objects_feed(struct lane_objects *objects);
/* Refuses that one, with this thread's error. */
void kvi_lane_objects_refuse_starved(struct lane_objects *objects);
