/* Looks after what is pending while a worker waits: stalls, dead paths and deadlocks. */
#pragma once

#include "collective/collective.h"
#include "worker/dispatcher.h"
#include "worker/objects.h"
#include "worker/segment.h"

struct watch {
	struct routes *routes;
	struct dispatcher *dispatcher;
	struct segments *segments;
	struct objects *objects;
	struct collectives *collectives;
	uint64_t next_path_check;
};

/* The op or segment that has waited longest. */
struct oldest {
	struct stall *stall;
	const struct piece *pieces;
	uint32_t kind;
	const char *key;
	bool awaits_device;
};

/* False if there is none. */
bool kvi_watch_find_oldest(const struct watch *watch, struct oldest *oldest);
/* "for server 0 to answer a push" */
void kvi_watch_describe(const struct watch *watch, const struct oldest *oldest, char *text,
			size_t size);

/* Logs a stall if one is due, and checks the links' paths. Returns when to call it again. */
uint64_t kvi_watch_pending(struct watch *watch, uint64_t now);
/* By a caller whose wait has no end; see stuck.h. Returns when to call it again. */
uint64_t kvi_watch_look_if_stuck(struct watch *watch, uint64_t now);
