#include "server/object_waits.h"

static void answer(struct object_waits *waits, struct object_call *call, const struct blob *newest)
{
	if (newest) {
		call->reply.version = newest->version;
		call->reply.bytes = newest->object_bytes;
	} else {
		call->reply.status = -ETIME;
	}
	kvi_object_call_reply(waits->peers, call);
}

static void unlink_call(struct object_waits *waits, struct object_call *call)
{
	kvi_tree_remove(&waits->by_hash, &call->by_hash);
	if (call->request.timeout_ms > 0)
		kvi_tree_remove(&waits->by_deadline, &call->by_deadline);
	list_remove(&call->node);
}

static void link_call(struct object_waits *waits, struct object_call *call)
{
	kvi_tree_insert(&waits->by_hash, &call->by_hash);
	if (call->request.timeout_ms > 0)
		kvi_tree_insert(&waits->by_deadline, &call->by_deadline);
	list_append(&waits->peers->items[call->peer->rank].waits, &call->node);
}

void kvi_object_waits_add(struct object_waits *waits, struct object_call *call,
			  const struct blob *newest)
{
	if (newest && newest->version > call->request.version) {
		answer(waits, call, newest);
	} else if (!call->request.timeout_ms) {
		answer(waits, call, NULL);
	} else {
		call->by_hash.key = call->hash;
		call->by_deadline.key =
			clock_now() + (uint64_t)call->request.timeout_ms * MILLISECOND;
		link_call(waits, call);
	}
}

void kvi_object_waits_wake(struct object_waits *waits, const char *name, uint64_t hash,
			   const struct blob *newest)
{
	struct list unsatisfied;

	list_init(&unsatisfied);
	for (struct tree_node *node;
	     (node = tree_at_least(&waits->by_hash, hash)) && node->key == hash;) {
		struct object_call *call = container_of(node, struct object_call, by_hash);

		unlink_call(waits, call);
		if (newest->version > call->request.version && strcmp(call->name, name) == 0)
			answer(waits, call, newest);
		else
			list_append(&unsatisfied, &call->node);
	}
	list_drain(struct object_call, call, &unsatisfied, node)
		link_call(waits, call);
}

uint64_t kvi_object_waits_expire(struct object_waits *waits, uint64_t now)
{
	for (struct tree_node *node; (node = tree_at_least(&waits->by_deadline, 0));) {
		struct object_call *call = container_of(node, struct object_call, by_deadline);

		if (node->key > now)
			return node->key;
		unlink_call(waits, call);
		answer(waits, call, NULL);
	}
	return NEVER;
}

void kvi_object_waits_forget(struct object_waits *waits, unsigned rank)
{
	for_each_call(call, &waits->peers->items[rank].waits)
	{
		unlink_call(waits, call);
		kvi_object_call_drop(waits->peers, call);
	}
}
