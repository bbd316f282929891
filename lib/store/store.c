#include "store/store.h"

#include <stdio.h>

#include "base/error.h"

int kvi_store_context_open(struct store_context *context)
{
	kvi_arena_init(&context->sync_values);
	kvi_arena_init(&context->async_values);
	/* Pages of these that no key needs are never touched. */
	context->carry = malloc(SUM_CARRY_FACTOR * MAX_ROW_BYTES);
	context->sum = malloc(2 * MAX_ROW_BYTES);
	return context->carry && context->sum ? 0 : kvi_fail_memory("a lane");
}

void kvi_store_context_close(struct store_context *context)
{
	kvi_arena_destroy(&context->sync_values);
	kvi_arena_destroy(&context->async_values);
	free(context->carry);
	free(context->sum);
	kvi_buffer_cache_destroy(&context->batches);
}

int kvi_store_create(struct store_context *context, const struct control_create *order,
		     struct store **created)
{
	const struct store_ops *ops =
		spec_is_table(&order->spec) ? &kvi_table_store : &kvi_dense_store;
	struct store *store = calloc(1, ops->size);

	if (!store)
		return kvi_fail_memory("a stripe");
	*store = (struct store){.ops = ops,
				.context = context,
				.spec = order->spec,
				.span = order->stripe,
				.hashes = order->hashes};

	int status = ops->init(store);

	if (status)
		kvi_store_free(store);
	else
		*created = store;
	return status;
}

void kvi_store_free(struct store *store)
{
	if (store)
		store->ops->free(store);
	free(store);
}

static struct phrase type_text(const struct spec *spec)
{
	struct phrase phrase;

	snprintf(phrase.text, sizeof(phrase.text), "%" PRIu64 " x %s", spec->count,
		 dtype_name(spec->dtype));
	if (spec_is_table(spec))
		kvi_text_append(phrase.text, sizeof(phrase.text),
				" a row, init_range %g, seed %" PRIu64, spec->init_range,
				spec->seed);
	return phrase;
}

int kvi_store_check_saved(const struct store *store, const struct saved_key *saved)
{
	const struct spec *a = &store->spec, *b = &saved->spec;

	if (spec_is_table(a) == spec_is_table(b) && !kvi_shapes_agree(a->shape, b->shape))
		return kvi_fail(-EINVAL, "key \"%s\" is declared with %s %s, but was saved with %s",
				a->name, spec_is_table(a) ? "rows of shape" : "shape", a->shape,
				b->shape);
	if (a->dtype == b->dtype && a->count == b->count && spec_is_table(a) == spec_is_table(b) &&
	    a->init_range == b->init_range && a->seed == b->seed)
		return 0;
	return kvi_fail(-EINVAL, "key \"%s\" is declared as %s, but was saved as %s", a->name,
			type_text(a).text, type_text(b).text);
}
