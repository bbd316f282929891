/* The network ports that a team's traffic crosses, and which of them is nearest to its line rate.
 */
#pragma once

#include "team.h"

struct busiest_port {
	struct phrase name; /* "HOST DEVICE"; empty if no share of a line rate is known */
	double share;       /* of its rate, in its busier direction, counting only payload */
};

/*
 * Every worker makes these calls, in the same order. ports_open takes the links that the workers
 * have by then, and leaves them in the team. Only those between hosts count, and none does if any
 * of them is emulated or has no known rate.
 */
int ports_open(struct team *team);
void ports_close(struct team *team);

/* Starts to count the bytes. */
int ports_mark(const struct team *team);

/* Takes the bytes since the mark to have crossed in that time. Only worker 0 gets the answer. */
int ports_find_busiest(struct team *team, uint64_t nanoseconds, struct busiest_port *busiest);
