/* Moves the bytes of a call about an object: in its records, by the engine, or not at all. */
#pragma once

#include "server/object_peers.h"

/* Not an errno: the call's task will come back from the engine. */
enum { OBJECT_IN_ENGINE = 1 };

/* Both are for a range of the blob that the call holds, and may fail with -EPROTO. */
int kvi_object_take_data(struct engine *engine, struct object_call *call);
/* A worker that can read the bytes by itself gets only their address, under a lease. */
int kvi_object_give_data(struct engine *engine, struct object_peers *peers,
			 struct object_call *call, uint64_t bytes);
