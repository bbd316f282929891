/* The store of a table's rows on one lane. All of its ops are buffered. */
#pragma once

#include "store/credit.h"
#include "store/push.h"
#include "store/sweep.h"
#include "store/table_base.h"

/* How far the op that is being applied has got. */
struct table_op {
	struct store_request *first; /* NULL between ops */
	uint32_t inputs;
	unsigned stage;
	int64_t effort; /* what is left of this slice */

	/* Within the stage. */
	const struct store_request *request;
	uint64_t done;

	struct push push;

	/* Of a reservation. */
	struct row_index missing; /* the ids that it has found to be new */
	uint64_t needed;          /* how many those were */
	bool is_granted;
};

struct table {
	struct rows rows;
	struct credit credit;
	struct sweep sweep;
	uint64_t swept_at; /* one more than the step of the last whole lap */
	struct table_op op;
	struct table_base base;
};

static inline struct table *table_of(const struct store *store)
{
	return container_of(store, struct table, rows.planes.store);
}

/* As in struct store_ops. These are in table_op.c, */
int kvi_table_apply(struct store *store, struct store_request *first, uint32_t inputs);
/* Frees what an op holds, also one that will never finish. */
void kvi_table_end_op(struct table *table);

/* these in table_save.c, */
size_t kvi_table_snapshot(const struct store *store, bool only_changes, struct shard *shards);
void kvi_table_rebase(struct store *store);

/* and these in table_load.c. */
int kvi_table_measure(const struct restoration *key, int64_t *growth);
void kvi_table_vacate(struct store *store);
int kvi_table_restore(const struct restoration *key);
