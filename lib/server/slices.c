#include "server/slices.h"

static struct op *apply(struct slices *slices, struct stripe *stripe, int *status)
{
	struct op *op = list_first(&stripe->applying, struct op, node);

	*status = stripe->store->ops->apply(stripe->store, &first_request(&op->requests)->body,
					    op->inputs);
	if (*status != STORE_MORE)
		list_shift(&stripe->applying);
	if (!list_empty(&stripe->applying))
		list_append(&slices->stripes, &stripe->slices_node);
	return *status == STORE_MORE ? NULL : op;
}

struct op *kvi_slices_start(struct slices *slices, struct op *op, int *status)
{
	struct stripe *stripe = op->stripe;
	struct store_request *first, **last = &first;
	bool is_busy = !list_empty(&stripe->applying);

	for_each_request(request, &op->requests) {
		request->state = REQUEST_RUNNING;
		*last = &request->body;
		last = &request->body.next;
	}
	list_append(&stripe->applying, &op->node);
	return is_busy ? NULL : apply(slices, stripe, status);
}

struct op *kvi_slices_run(struct slices *slices, int *status)
{
	return apply(slices, container_of(list_shift(&slices->stripes), struct stripe, slices_node),
		     status);
}
