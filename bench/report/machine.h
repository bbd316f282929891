/* This host, as the report lists it. */
#pragma once

#include "support/json.h"

struct machine {
	json_t *facts;           /* a row of a run's "hosts" */
	char no_rdma[ERROR_MAX]; /* why it can't use RDMA; empty if it can */
};

/* Call it while the process has one thread: the looking is done in a child, under a time limit. */
int machine_describe(struct machine *machine);
