/* The examination of this host: gather, judge, and try each link over loopback. */
#pragma once

#include "report.h"
#include "support/facts.h"

struct examination {
	struct host_facts host;
	struct rdma_facts rdma;
	bool opens_nodes; /* so that trials with other hosts make sense */
};

/* `timeout` is in seconds, for each step. */
void examine(struct report *report, int timeout, struct examination *found);

/* Gives a failed trial its remedy, if the error itself says what that is. */
bool advise_on_any_link(struct report *report, int error);

/* The `device` option can't name a port, so a device is tried once, by the first that works. */
bool is_first_usable_port(const struct rdma_facts *rdma, unsigned index);

static inline bool allows(enum transport option, enum transport link)
{
	return option == TRANSPORT_AUTO || option == link;
}
