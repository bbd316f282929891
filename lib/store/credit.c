#include "store/credit.h"

#include "base/error.h"

/* The credit that workers may leave unused on one table is at most this share of what is free. */
enum { SPARE_DIVISOR = 32 };

int kvi_credit_init(struct credit *credit, unsigned workers)
{
	credit->by_rank = calloc(workers, sizeof(*credit->by_rank));
	return credit->by_rank ? 0 : kvi_fail_memory("a table");
}

void kvi_credit_free(struct credit *credit)
{
	free(credit->by_rank);
}

void kvi_credit_take_back(struct credit *credit, unsigned rank, uint64_t count)
{
	count = min_u64(count, credit->by_rank[rank]);
	credit->by_rank[rank] -= (uint32_t)count;
	credit->promised -= count;
}

int kvi_credit_grant(struct credit *credit, struct rows *rows, unsigned rank, uint64_t count)
{
	int status = count ? kvi_rows_make_room(rows, credit->promised + count, "more rows") : 0;

	if (status)
		return status;
	credit->by_rank[rank] += (uint32_t)count;
	credit->promised += count;
	return 0;
}

uint64_t kvi_credit_offer(struct credit *credit, struct rows *rows, unsigned rank, uint64_t least,
			  uint64_t most)
{
	const struct store_context *context = rows->planes.store.context;
	uint64_t takers = (uint64_t)context->workers * context->lanes;
	uint64_t share = kvi_budget_left(context->budget) /
			 (SPARE_DIVISOR * takers * kvi_rows_bytes_each(rows));
	uint64_t count = min_u64(most, share - min_u64(share, credit->by_rank[rank]));

	return count >= least && !kvi_credit_grant(credit, rows, rank, count) ? count : 0;
}
