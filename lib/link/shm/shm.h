/* Two rings in a memfd, and the worker's regions mapped into the lane. */
#pragma once

#include "link/driver.h"

/*
 * In both, *link must be closed if it is set, even on an error. Within one process nothing needs
 * to be shared, and the lane uses the worker's own addresses.
 */

/* Gives the descriptors to send with the welcome; they stay the link's. */
int kvi_shm_accept(const struct link_terms *terms, bool same_process, int fds[2],
		   struct link **link);
/* `fds` came with the welcome, and stay the caller's. */
int kvi_shm_connect(const struct link_terms *terms, bool same_process, const int fds[2],
		    struct link **link);
