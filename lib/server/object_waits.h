/* The calls that wait at a lane for a later version of an object. */
#pragma once

#include "server/object_peers.h"

struct object_waits {
	struct object_peers *peers;
	struct tree by_hash, by_deadline;
};

/* It is answered at once if it need not wait. `newest` may be NULL. */
void kvi_object_waits_add(struct object_waits *waits, struct object_call *call,
			  const struct blob *newest);
/* Answers those that a commit under the name has satisfied. */
void kvi_object_waits_wake(struct object_waits *waits, const char *name, uint64_t hash,
			   const struct blob *newest);
/* Returns the next deadline. */
uint64_t kvi_object_waits_expire(struct object_waits *waits, uint64_t now);
void kvi_object_waits_forget(struct object_waits *waits, unsigned rank);
