/* SPDX-License-Identifier: Apache-2.0 */
/* Memory. */
#ifndef KVLANE_MEMORY_H
#define KVLANE_MEMORY_H

#include "base.h"

/*
 * Any host memory can be pushed and pulled. Memory from kvl_alloc is the fastest on every link: it
 * is shared with the servers on this host and registered for RDMA. It is aligned to 64 bytes, is
 * not cleared, isn't inherited by a forked child, and lives until kvl_free or kvl_close.
 */
KVL_API int kvl_alloc(kvl_node *node, size_t bytes, void **buffer);

/* -EBUSY while a request uses the buffer; -EINVAL unless kvl_alloc gave it. NULL is allowed. */
KVL_API int kvl_free(kvl_node *node, void *buffer);

/*
 * Registers the caller's own memory for RDMA. It must stay mapped until kvl_unregister or
 * kvl_close. Memory that can't be pinned still works, more slowly, and the log says why.
 *
 * flags: 0, for host memory. -EEXIST if it overlaps a registered or allocated buffer, and -EFAULT
 * if it isn't all mapped.
 */
KVL_API int kvl_register(kvl_node *node, void *buffer, size_t bytes, uint32_t flags);

/* -EBUSY while a request uses the buffer; -EINVAL unless it was given to kvl_register. */
KVL_API int kvl_unregister(kvl_node *node, void *buffer);

#endif
