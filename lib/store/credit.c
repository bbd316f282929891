#include "store/credit.h"

#include "base/error.h"

/* The credit that workers may leave unused on one table is at most this share of what is free. */
enum { SPARE_DIVISOR = 32 };

int kvi_credit_init(struct credit *credit, const struct store_context *context)
{
	credit->budget = context->budget;
	credit->by_rank = calloc(context->workers, sizeof(*credit->by_rank));
	credit->workers = credit->by_rank ? context->workers : 0;
	return credit->by_rank ? 0 : kvi_fail_memory("a table");
}

void kvi_credit_free(struct credit *credit)
{
	for (unsigned rank = 0; rank < credit->workers; rank++)
		kvi_credit_expect_nothing(credit, rank);
	free(credit->by_rank);
}

int kvi_credit_expect(struct credit *credit, unsigned rank, uint64_t bytes)
{
	int status = kvi_budget_expect(credit->budget, bytes);

	credit->by_rank[rank].expected += status ? 0 : bytes;
	return status;
}

void kvi_credit_expect_nothing(struct credit *credit, unsigned rank)
{
	uint64_t *expected = &credit->by_rank[rank].expected;

	if (*expected)
		kvi_budget_expect_less(credit->budget, *expected);
	*expected = 0;
}

void kvi_credit_take_back(struct credit *credit, unsigned rank, uint64_t count)
{
	count = min_u64(count, credit->by_rank[rank].rows);
	credit->by_rank[rank].rows -= count;
	credit->promised -= count;
}

int kvi_credit_grant(struct credit *credit, struct rows *rows, unsigned rank, uint64_t count)
{
	int status = count ? kvi_rows_make_room(rows, credit->promised + count, "more rows") : 0;

	if (status)
		return status;
	credit->by_rank[rank].rows += count;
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
	uint64_t count = min_u64(most, share - min_u64(share, credit->by_rank[rank].rows));

	return count >= least && !kvi_credit_grant(credit, rows, rank, count) ? count : 0;
}
