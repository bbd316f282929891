/*
 * One table of a file that `kvlane export` wrote. The file is read and never mapped, so that a
 * truncation is an error and not a signal. After opening, nothing here changes the struct.
 */
#pragma once

#include <time.h>

#include "checkpoint/id_list.h"
#include "wire/spec.h"

enum { EXPORTED_DIMENSIONS = 64 };

struct exported_table {
	struct input input;
	struct timespec modified;
	struct spec spec; /* its name, dtype, count, seed and init_range */
	uint64_t shape[EXPORTED_DIMENSIONS];
	size_t dimensions;

	uint64_t step;
	bool holds_changes; /* only, which are those after `since` */
	uint64_t since;
	uint64_t digest; /* of the whole table with those changes */
	uint64_t rows_offset;
	struct id_list ids, deleted;
};

/* As kvl_export_open, but for either kind of file. Close it even after a failure. */
int kvi_exported_open(struct exported_table *table, const char *path, const char *name);
void kvi_exported_close(struct exported_table *table);

enum row_fate { ROW_UNMENTIONED, ROW_STORED, ROW_DELETED };

/*
 * Settles each id whose fate is ROW_UNMENTIONED and that this file mentions, and reads its row if
 * it has one.
 */
int kvi_exported_read(const struct exported_table *table, const uint64_t *ids, size_t count,
		      char *rows, uint8_t *fates);
