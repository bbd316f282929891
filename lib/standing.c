#include "standing.h"

#include "node.h"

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

int kvi_standing_restore(kvl_node *node, const char *folder)
{
	int status = kvi_service_claim(&node->server->service, folder);

	if (status)
		return status;
	status = kvl_restore(node, folder, NULL, NULL);
	/* A first save shows at once whether all the servers can write there. */
	return status == -ENOENT ? kvl_save(node, folder, NULL, 0) : status;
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

int kvi_standing_serve(kvl_node *node, bool again)
{
	give_order(node, again ? STORE_ORDER_RESUME : STORE_ORDER_OPEN);
	if (kvi_scheduler_await_stop(node->scheduler))
		return 0;
	return node_returns(node, kvi_node_await_end(node));
}
