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

/* The value of `device` that allows this port alone. */
struct phrase device_option_for(const struct rdma_facts *rdma, const struct port_facts *port);

static inline bool allows(enum transport option, enum transport link)
{
	return option == TRANSPORT_AUTO || option == link;
}
