/* kvlane-bench pushpull, push and pull. */
#pragma once

#include <jansson.h>

#include "team.h"

/* argv[0] is the operation. Returns the exit status. */
int bench_transfer(int argc, char **argv);

/* The sweep of pushpull, in a job that is running. Each worker gets the objects of --json. */
int transfer_collect(struct team *team, uint64_t max_size, int milliseconds, json_t *results);
