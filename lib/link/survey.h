/* Asks the kernel about the network under a link. This is slow, and no part of the data path. */
#pragma once

#include "link/link.h"
#include "wire/survey.h"

/* By the link's owner. `host` is the name of this end's. */
void kvi_link_survey(struct link *link, const char *host, struct survey *survey);

/* Adds the rate and the counters of an RDMA port, from its folder in sysfs. */
void kvi_survey_port(const char *folder, struct survey *survey);

/* With "*", whether any of this host's RDMA devices is. */
bool kvi_is_soft_roce(const char *device);
