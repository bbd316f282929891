/* The servers' memory as Linux counts it, which a worker asks them for. */
#pragma once

#include "team.h"

/* In bytes, of all the servers together. */
struct server_memory {
	uint64_t resident, peak;
};

int resident_ask(const struct team *team, struct server_memory *sum);

/* Every node's message handler, with the node as its context. */
void resident_tell(void *node, struct kvl_message *request);
