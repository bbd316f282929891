/* Frames on a TCP stream. The kernel's window is the credit. */
#pragma once

#include "link/driver.h"

/* If *link is set, it must be closed, even on an error. */
int kvi_tcp_open(const struct link_terms *terms, struct link **link);
