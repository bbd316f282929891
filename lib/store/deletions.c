#include "store/deletions.h"

/*
 * That costs 1.5 bytes a row. A reader that is further behind reads at most eight times as much by
 * starting afresh.
 */
enum { ROWS_PER_DELETION = 8, LEAST_KEPT = 1 << 16 };

void kvi_deletions_init(struct deletions *deletions, struct budget *budget)
{
	*deletions = (struct deletions){.budget = budget};
	list_init(&deletions->blocks);
}

static void forget_step(struct deletions *deletions, uint64_t step)
{
	deletions->horizon = max_u64(deletions->horizon, step);
}

static struct deletion_block *oldest(const struct deletions *deletions)
{
	return list_first(&deletions->blocks, struct deletion_block, node);
}

static void forget_oldest(struct deletions *deletions)
{
	struct deletion_block *block =
		container_of(list_shift(&deletions->blocks), struct deletion_block, node);

	forget_step(deletions, block->newest);
	if (deletions->last_scanned == block)
		deletions->last_scanned = NULL;
	free(block);
	kvi_budget_give(deletions->budget, sizeof(*block));
}

void kvi_deletions_clear(struct deletions *deletions)
{
	while (!list_empty(&deletions->blocks))
		forget_oldest(deletions);
}

static struct deletion_block *add_block(struct deletions *deletions, uint64_t step, uint64_t rows)
{
	uint64_t kept = max_u64(rows / ROWS_PER_DELETION, LEAST_KEPT);
	struct deletion_block *block;

	while (!list_empty(&deletions->blocks) &&
	       deletions->total - oldest(deletions)->first >= kept + DELETIONS_PER_BLOCK)
		forget_oldest(deletions);
	while (!kvi_budget_try(deletions->budget, sizeof(*block))) {
		if (list_empty(&deletions->blocks))
			return NULL;
		forget_oldest(deletions);
	}
	if (!(block = malloc(sizeof(*block)))) {
		kvi_budget_give(deletions->budget, sizeof(*block));
		return NULL;
	}
	block->first = deletions->total;
	block->count = 0;
	block->base = block->newest = step;
	list_append(&deletions->blocks, &block->node);
	return block;
}

static struct deletion_block *block_with_room(const struct deletions *deletions, uint64_t step)
{
	if (list_empty(&deletions->blocks))
		return NULL;

	struct deletion_block *block =
		container_of(deletions->blocks.prev, struct deletion_block, node);
	int64_t offset = (int64_t)(step - block->base);

	return block->count < DELETIONS_PER_BLOCK && offset == (int32_t)offset ? block : NULL;
}

void kvi_deletions_add(struct deletions *deletions, uint64_t id, uint64_t step, uint64_t rows)
{
	struct deletion_block *block = block_with_room(deletions, step);

	if (!block && !(block = add_block(deletions, step, rows))) {
		forget_step(deletions, step);
		return;
	}
	block->ids[block->count] = id;
	block->offsets[block->count++] = (int32_t)(step - block->base);
	block->newest = max_u64(block->newest, step);
	deletions->total++;
}
