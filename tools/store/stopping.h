/* The signals that stop a store: INT, HUP, TERM, USR1 and USR2. */
#pragma once

#include "kvlane.h"

/* Before the process has threads. Until it has a node they end it, since nothing can be lost. */
int watch_for_stop(void);
/* From now on they stop that node's store. NULL before it is closed: they then do nothing. */
void stop_at_signal(kvl_node *node);
