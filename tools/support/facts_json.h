/* The facts as a report carries them, for somebody who can't log in to the host. */
#pragma once

#include "facts.h"
#include "json.h"

/* It holds nothing of the token. NULL if memory runs out. */
json_t *facts_json(const struct host_facts *host, const struct rdma_facts *rdma);
