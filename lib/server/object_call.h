/* A worker's request about an object, at a lane, from its record to its reply. */
#pragma once

#include "server/tasks.h"
#include "store/objects.h"

struct object_call {
	struct list node; /* on whatever it waits in */
	struct peer *peer;
	struct blob *blob; /* whose bytes it moves; held and pinned */
	/* An inline source, and then what follows the reply. Either may lie in `owned`. */
	const char *payload;
	size_t payload_bytes;
	char *owned;
	bool is_in_engine, is_answered; /* it is freed when it is only the second */
	struct object_reply reply;

	struct object_request request;
	uint64_t hash;
	char name[KVL_OBJECT_NAME_MAX + 1], after[KVL_OBJECT_NAME_MAX + 1];

	union {
		struct {
			struct lane_task task;
			struct participant participant;
		};
		struct {
			struct tree_node by_hash, by_deadline;
		};
	};
};

#define for_each_call(item, list) list_for_each(struct object_call, item, list, node)
