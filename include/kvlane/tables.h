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
 *
 * A push or a set whose new rows a server has no room for fails with -ENOMEM and changes nothing,
 * on any server. In a round every member then gets that error.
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

/*
 * The rest are in no round, as a set is. A row that is deleted loses its state, and has its initial
 * value again. Ids with no row are passed over, but their counts towards admission are forgotten.
 */
KVL_API int kvl_delete_rows(kvl_key *table, const uint64_t *ids, size_t count,
			    kvl_request *request);
KVL_API int kvl_clear_rows(kvl_key *table);

/* How many rows it has. With `expire_after`, the servers look at every row's step for this. */
KVL_API int kvl_count_rows(kvl_key *table, uint64_t *rows);

/*
 * A table's step is how many pushes, or rounds with a contributor, it has had. Unlike the updater's
 * step count, only a restore takes it back. A set or a deletion belongs to the next step.
 */
KVL_API int kvl_get_table_step(kvl_key *table, uint64_t *step);

/*
 * Gives some of the ids of its rows, in no order. *cursor starts as 0. *count has the room in
 * `ids`, and gets their number, which is 0 only at the end.
 *
 * A scan gives every row that is there from its start to its end, unless the table is restored
 * meanwhile. It gives an id twice only if a row that it hadn't reached is deleted or expires.
 */
KVL_API int kvl_scan_rows(kvl_key *table, uint64_t *cursor, uint64_t *ids, size_t *count);

/*
 * Likewise: the rows that were written in a step after `since`; and the ids that were deleted or
 * expired in such a step and have no row now, which may repeat. To keep a copy of a table, get its
 * step, scan both since the step that you got last time, and pull the rows that changed.
 *
 * A table keeps its latest deletions, an eighth as many as it has rows and at least 65,536. -ESTALE
 * if those don't reach back to `since`, or if it was cleared or restored since: then copy it
 * afresh.
 */
KVL_API int kvl_scan_changes(kvl_key *table, uint64_t since, uint64_t *cursor, uint64_t *ids,
			     size_t *count);
KVL_API int kvl_scan_deletions(kvl_key *table, uint64_t since, uint64_t *cursor, uint64_t *ids,
			       size_t *count);

/*
 * As a kvl_op, a scan gets one page, from the cursor in `offset`. dst is an array of three or more
 * uint64_t, with `bytes` in all. It gets the next cursor, the number of ids, which may be 0, and
 * the ids. After the last page the cursor is KVL_SCAN_END.
 */
#define KVL_SCAN_END UINT64_MAX

#endif
