/* What a worker may know of the hosts and the links of its job. */
#include <sodium.h>

#include "base/sized.h"
#include "node.h"

static void describe_host(const struct identity *identity, const char *address,
			  struct kvl_host *host)
{
	_Static_assert(sizeof(host->id) == ID_BYTES, "a host's id is that of the protocol");
	memcpy(host->id, identity->host_id, ID_BYTES);
	kvi_text_copy(host->name, sizeof(host->name), identity->host);
	kvi_text_copy(host->address, sizeof(host->address), address);
}

int kvl_get_host(kvl_node *node, int server, struct kvl_host *host)
{
	struct address address;
	int status = check_call(node, host, "host", __func__);

	if (status || (status = sized_check(kvl_host, host->size)))
		return status;

	const struct control_client *control = &node->control;

	if (server == KVL_THIS_NODE) {
		status = kvi_address_for_lanes(&node->options, &control->local, &address);
		if (!status)
			describe_host(&control->identity, kvi_address_host(&address).text, host);
		return status;
	}
	for (size_t i = 0; i < control->lane_count; i++) {
		if (control->lanes[i].server == (uint32_t)server) {
			describe_host(&control->servers[server].identity, control->lanes[i].host,
				      host);
			return 0;
		}
	}
	return kvi_fail(-EINVAL, "%s: the job has %d servers, and so no server %d", __func__,
			kvl_num_servers(node), server);
}

int kvl_derive_secret(kvl_node *node, const char *purpose, char secret[KVL_SECRET_TEXT])
{
	uint8_t hash[(KVL_SECRET_TEXT - 1) / 2];
	crypto_generichash_state state;
	int status = check_call(node, purpose, "purpose", __func__);

	if (status || (status = check_given(secret, "secret", __func__)))
		return status;

	const struct secret *of_job = &node->control.lane_secret;

	/* The prefix keeps these apart from every other use of that key. */
	crypto_generichash_init(&state, of_job->key, sizeof(of_job->key), sizeof(hash));
	crypto_generichash_update(&state, (const uint8_t *)__func__, sizeof(__func__));
	crypto_generichash_update(&state, (const uint8_t *)purpose, strlen(purpose));
	crypto_generichash_final(&state, hash, sizeof(hash));
	sodium_bin2hex(secret, KVL_SECRET_TEXT, hash, sizeof(hash));
	return 0;
}

/* The links to other workers come after those to the lanes, and those of this node's server. */
static bool get_peer_info(kvl_node *node, size_t link, struct link_info *info)
{
	size_t first =
		node->control.lane_count + (node->server ? kvi_server_link_count(node->server) : 0);

	return link >= first && kvi_worker_peer_info(node->worker, link - first, info);
}

int kvl_link_ends(kvl_node *node, size_t link, struct kvl_link_end *own, struct kvl_link_end *lane)
{
	struct link_info near, far;
	int status = check_call(node, own, "own", __func__);

	if (!status)
		status = sized_check(kvl_link_end, own->size);
	if (!status && lane)
		status = sized_check(kvl_link_end, lane->size);
	if (!status && !lane && get_peer_info(node, link, &near)) {
		kvi_link_info_publish(&near, own);
		return 0;
	}
	if (!status && link >= node->control.lane_count)
		status = kvi_fail(-ENOENT, "%s: %s has %zu links to lanes, and so no link %zu",
				  __func__, node->logger.name, node->control.lane_count, link);
	if (status)
		return status;
	status = kvi_worker_link_info(node->worker, link, &near, lane ? &far : NULL);
	if (status)
		return node_returns(node, status);
	kvi_link_info_publish(&near, own);
	if (lane)
		kvi_link_info_publish(&far, lane);
	return 0;
}

int kvl_key_link(kvl_key *key, size_t stripe)
{
	int status = check_key(key, __func__);

	return status ? status : kvi_key_link(key, stripe);
}
