/* Asks the kernel about the network under a link. This is slow, and no part of the data path. */
#pragma once

#include "link/link.h"
#include "wire/link_info.h"

/* By the link's owner. `host` is the name of this end's. */
void kvi_link_get_info(struct link *link, const char *host, struct link_info *info);
