/* kvlane-bench pushpull, push and pull. */
#pragma once

#include "support/json.h"
#include "team.h"

/* The sweep of pushpull, in a job that is running. Each worker gets the objects of --json. */
int transfer_collect(struct team *team, uint64_t max_size, int milliseconds, json_t *results);
