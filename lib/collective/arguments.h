/* Checks what a caller gives. */
#pragma once

#include "collective/state.h"

/* Finds this worker's rank in the list. */
int kvi_check_members(const struct control_client *control, const int *workers, size_t count,
		      unsigned *rank);
/* Fills in a new op, and holds its buffers. */
int kvi_group_op_read(struct group_op *op, const struct kvl_op *args);
