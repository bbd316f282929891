/* The slow part of the tcp link's table. */
#pragma once

#include "link/driver.h"

void kvi_tcp_get_info(struct link *link, struct link_info *info);
