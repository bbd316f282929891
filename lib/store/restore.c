#include "store/restore.h"

#include <sys/mman.h>

#include "checkpoint/read.h"

static int compare_targets(const void *left, const void *right)
{
	const struct restore_target *a = left, *b = right;
	uint64_t first_a = a->store->hashes.offset, first_b = b->store->hashes.offset;

	if (a->saved != b->saved)
		return a->saved > b->saved ? 1 : -1;
	return (first_a > first_b) - (first_a < first_b);
}

/* Measures each key, or with no `growth` restores it. */
static int visit_keys(const struct checkpoint *checkpoint, struct restore_target *targets,
		      size_t count, int64_t *growth)
{
	struct store **stores = calloc(count + 1, sizeof(struct store *));
	struct reader reader;
	int status = 0;

	if (!stores)
		return kvi_fail_memory("a checkpoint");
	qsort(targets, count, sizeof(*targets), compare_targets);
	kvi_reader_open(&reader, checkpoint);
	for (size_t at = 0; at < count && !status;) {
		struct restoration key = {&reader, targets[at].saved, targets[at].custom, stores,
					  0};
		const struct store_ops *ops = targets[at].store->ops;

		for (; at < count && targets[at].saved == key.saved; at++)
			stores[key.count++] = targets[at].store;
		status = growth ? ops->measure(&key, growth) : ops->restore(&key);
	}
	kvi_reader_close(&reader);
	free(stores);
	return status;
}

/* Under `ulimit -v`, or with no overcommit, it may refuse what the budget allows. */
static bool kernel_allows(size_t bytes)
{
	void *memory =
		mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	return memory != MAP_FAILED && !munmap(memory, bytes);
}

int kvi_stores_check_restore(const struct checkpoint *checkpoint, struct restore_target *targets,
			     size_t count, uint64_t *needed)
{
	int64_t growth = 0;
	int status = visit_keys(checkpoint, targets, count, &growth);

	*needed = growth > 0 ? (uint64_t)growth : 0;
	if (status || growth <= 0)
		return status;

	struct budget *budget = targets->store->context->budget;

	kvi_budget_measure(budget);
	if ((uint64_t)growth <= kvi_budget_left(budget) && kernel_allows((size_t)growth))
		return 0;
	return kvi_fail(-ENOMEM,
			"its part of %s needs %s more, which is too much: %s; give it more memory, "
			"or add servers",
			checkpoint->path, kvi_bytes_text((uint64_t)growth).text,
			kvi_budget_text(budget).text);
}

int kvi_stores_restore(const struct checkpoint *checkpoint, struct restore_target *targets,
		       size_t count)
{
	/* One key may need the room that another gives up. */
	for (size_t i = 0; i < count; i++)
		targets[i].store->ops->vacate(targets[i].store);
	return visit_keys(checkpoint, targets, count, NULL);
}
