/* Who a process is, and what messages call it. */
#pragma once

#include "wire/control.h"

void kvi_identity_own(struct identity *identity);
/* A number that stands for this text on that host. */
uint64_t kvi_identity_digest(const struct identity *identity, const char *text);

static inline bool same_host(const struct identity *a, const struct identity *b)
{
	return memcmp(a->host_id, b->host_id, ID_BYTES) == 0;
}

/* "worker 1 (host gpu7, pid 4242)"; with a rank below 0, "a worker (...)". */
struct phrase kvi_node_name(enum kvl_role role, int rank, const struct identity *identity);
/* Likewise, for what has no rank. */
struct phrase kvi_process_name(const char *what, const struct identity *identity);
