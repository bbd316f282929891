/* SPDX-License-Identifier: Apache-2.0 */
/* Tables. */
#ifndef KVLANE_TABLES_H
#define KVLANE_TABLES_H

#include "base.h"

/*
 * A table's ops name rows. Ids may come in any order and be repeated, and the list may be empty;
 * `bytes` must be `count` rows, and the ids are copied. A row that was never pushed or set has its
 * initial value and takes no memory. Many ops on an async table are in flight at once, in order.
 *
 * A push sums the rows given for one id, in rank order and then list order, and updates those rows
 * only. In a sync round each member has a list of its own, and counts as a contributor unless its
 * src is NULL, which needs an empty list. A kvl_op can set rows; the last of a repeated id wins.
 */
KVL_API int kvl_push_rows(kvl_key *table, const uint64_t *ids, size_t count, const void *src,
			  size_t bytes, kvl_request *request);
KVL_API int kvl_pull_rows(kvl_key *table, const uint64_t *ids, size_t count, void *dst,
			  size_t bytes, kvl_request *request);
KVL_API int kvl_pushpull_rows(kvl_key *table, const uint64_t *ids, size_t count, const void *src,
			      void *dst, size_t bytes, kvl_request *request);
/* The rows of the ids first, first + 1, ... */
KVL_API int kvl_pull_row_range(kvl_key *table, uint64_t first, size_t count, void *dst,
			       size_t bytes, kvl_request *request);

#endif
