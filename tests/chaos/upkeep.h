/*
 * Random pushes, deletions, counts and scans of two async tables, each against a model. One is this
 * process's alone, and its rows expire. The other has rows of every process, lost ones included.
 */
#pragma once

#include "harness.h"

enum { MAX_UPKEEP_OWNERS = 32 };

struct upkeep;

/* `owner` differs in each process. Both return the first error, and fail on a wrong result. */
int upkeep_open(struct upkeep **opened, kvl_node *node, uint64_t seed, unsigned owner);
int upkeep_step(struct upkeep *upkeep);
/* NULL is allowed. */
void upkeep_close(struct upkeep *upkeep);
