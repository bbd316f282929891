#include "standing.h"

#include "node.h"

/* So that saving takes at most a tenth of the time. */
enum { PAUSE_PER_SAVE = 9 };

int kvi_standing_found(kvl_node **node, const struct options *options, int servers, int max_clients)
{
	struct options own = *options;

	own.rank = STORE_FOUNDER;
	own.also_server = true;
	own.servers = servers;
	own.max_workers = 1 + max_clients;

	int status = kvi_node_open(node, &own);

	if (!status)
		kvi_node_seal(*node);
	return status;
}

int kvi_standing_join(kvl_node **node, const struct options *options)
{
	struct options own = *options;

	own.role = KVL_ROLE_SERVER;
	own.observer = false;
	return kvi_node_open(node, &own);
}

int kvi_standing_restore(kvl_node *node, struct store_saves *saves)
{
	struct kvl_object_usage usage = {0};
	int status = kvi_service_claim(&node->server->service, saves->folder);

	if (status)
		return status;
	status = kvl_restore(node, saves->folder, NULL, NULL);
	/* A first save shows at once whether all the servers can write there. */
	if (status == -ENOENT)
		status = kvl_save(node, saves->folder, NULL, 0);
	if (!status)
		status = kvl_get_object_usage(node, &usage, NULL);
	saves->saved_changes = usage.changes;
	return status;
}

static void give_order(kvl_node *node, enum store_order order)
{
	kvi_control_post(&node->control,
			 &(struct control_message){.type = CONTROL_STORE, .item.id = order});
}

void kvi_standing_request_stop(kvl_node *node)
{
	give_order(node, STORE_ORDER_STOP);
}

/* Returns how long to wait before the next call. */
static uint64_t save_if_changed(kvl_node *node, struct store_saves *saves)
{
	struct kvl_object_usage usage;
	/* Counted first, so a put that the save may have missed is a change the next time. */
	int status = kvl_get_object_usage(node, &usage, NULL);
	uint64_t start = clock_now();

	if (!status && usage.changes == saves->saved_changes)
		return saves->interval;
	if (!status)
		status = kvl_save(node, saves->folder, NULL, 0);

	uint64_t duration = clock_now() - start;
	/* One save that a disk held up for an hour must not put off the next by nine. */
	uint64_t pause =
		max_u64(saves->interval, PAUSE_PER_SAVE * min_u64(duration, saves->last_duration));

	if (status) {
		kvi_log(node->control.logger, LOG_WARN,
			"the store couldn't save, and tries again in %.1f s: %s", in_seconds(pause),
			kvl_error());
	} else {
		kvi_log(node->control.logger, saves->last_failed ? LOG_WARN : LOG_INFO,
			"the store has saved %s to %s in %.3f s", kvi_bytes_text(usage.bytes).text,
			saves->folder, in_seconds(duration));
		saves->saved_changes = usage.changes;
	}
	saves->last_duration = duration;
	saves->last_failed = status != 0;
	return pause;
}

int kvi_standing_serve(kvl_node *node, struct store_saves *saves, bool again)
{
	give_order(node, again ? STORE_ORDER_RESUME : STORE_ORDER_OPEN);
	for (uint64_t pause = saves->interval;; pause = save_if_changed(node, saves)) {
		int status = kvi_scheduler_await_stop(node->scheduler,
						      pause ? clock_now() + pause : NEVER);

		if (status != -ETIMEDOUT)
			return status ? node_returns(node, kvi_node_await_end(node)) : 0;
	}
}
