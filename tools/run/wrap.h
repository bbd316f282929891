/* --wrap ROLE:RANK=COMMAND */
#pragma once

#include "launch.h"

/* A flag's `take`; the context is the plan. */
int wrap_take(void *context, const char *name, const char *value);

/* Once the plan has its counts: checks the ranks, and turns the job's time-outs off. */
int wraps_apply(const struct plan *plan);
void wraps_free(struct plan *plan);
