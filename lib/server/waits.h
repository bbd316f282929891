/* What a lane's requests wait for, in words, and its part in the search for a deadlock. */
#pragma once

#include "server/stripe.h"
#include "wire/control.h"

/* Of a stripe on the list of stalls. */
const struct request *kvi_waits_first(const struct stripe *stripe);
/* "for worker 2 in round 7; in it: workers 0, 1". Returns a worker that is missing, or -1. */
int kvi_waits_describe(const struct ordering *ordering, const struct stripe *stripe, char *text,
		       size_t size);

/* Adds to a CONTROL_FINDINGS; cluster/deadlock.c explains. */
void kvi_waits_probe(const struct ordering *ordering, const struct control_probe *probe,
		     struct control_message *answer);
