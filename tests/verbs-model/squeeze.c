#include "squeeze.h"

#include "node.h"
#include "server/server.h"

void squeeze_server(kvl_node *node, uint64_t bytes)
{
	if (node->server)
		node->server->budget.allowed = node->server->budget.held + bytes;
}
