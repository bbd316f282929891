/* One server's part in a save. */
#pragma once

#include "checkpoint/base.h"
#include "store/store.h"

struct saving {
	const struct draft *draft;
	unsigned server;
	struct base *base;
	const struct saved_file *objects; /* which has been written */
	bool only_changes;                /* since the base, where that is right and saves much */
};

/* Of all the server's stores, while nothing writes them. The report is kvi_checkpoint_write's. */
int kvi_stores_save(struct store *const *stores, size_t count, const struct saving *saving,
		    char **report);
