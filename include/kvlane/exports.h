/* SPDX-License-Identifier: Apache-2.0 */
/* Exported tables. */
#ifndef KVLANE_EXPORTS_H
#define KVLANE_EXPORTS_H

#include "base.h"

/* One table of a file that `kvlane export` wrote. It needs no node and no job. */
typedef struct kvl_export kvl_export;

/*
 * Reads and checks the file's header and the table's ids, and keeps one byte for every 16 rows.
 * Rows are read when they are asked for. `name` may be NULL if the file has just one table.
 *
 * -ENOENT if there is no such file or table, -EBADMSG for damage, -ENOTSUP for the format of a
 * later release, and -EINVAL for an export of changes.
 */
KVL_API int kvl_export_open(const char *path, const char *name, kvl_export **table);

/*
 * Lays an export of changes over the table, and keeps that file open too. A look-up in another
 * thread sees all of the changes or none. A failure changes nothing.
 *
 * -ERANGE if the changes begin after the table's step or end before it, and -EINVAL if they are of
 * another type, width, seed or init_range. -ESTALE if the result wouldn't be the table that was
 * saved. To check that, the first call reads all the rows, and later ones those that they change.
 */
KVL_API int kvl_export_apply(kvl_export *table, const char *path);

/*
 * Gives the rows that a pull gave when the checkpoint was saved, so a row that isn't in the file
 * has its initial value. `bytes` must be `count` rows. `stored` may be NULL; otherwise it gets 1
 * for each row that is in the file, and 0 for the others.
 *
 * A file may be removed, or replaced by a rename as `kvlane export` does, and its rows stay as they
 * were. One that has been written to or truncated gives -ESTALE.
 */
KVL_API int kvl_export_pull(kvl_export *table, const uint64_t *ids, size_t count, void *dst,
			    size_t bytes, uint8_t *stored);

/* The caller sets `size`. The pointers are valid until the table is closed. */
struct kvl_export_info {
	uint32_t size, dtype;
	const char *name;
	uint64_t count;        /* of a row's elements */
	const uint64_t *shape; /* of a row */
	uint64_t dimensions;
	uint64_t step; /* the table's own, as of the last changes that were applied */
};

KVL_API int kvl_export_describe(kvl_export *table, struct kvl_export_info *info);

/* Nothing may run beside or after it. NULL is allowed. */
KVL_API void kvl_export_close(kvl_export *table);

#endif
