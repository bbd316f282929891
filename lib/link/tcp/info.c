/* What the kernel knows of a connection, and of the interface under it. */
#include "link/tcp/info.h"

#include <netinet/tcp.h>

#include "net/ethtool.h"

/* The one that has our address, unless the peer's is this host's too. */
static void find_interface(const struct address *own, const struct address *peer,
			   struct link_info *info)
{
	struct interface *list = NULL;
	int count = kvi_interfaces_list(&list);
	bool stays_here = kvi_address_is_loopback(peer);

	for (int i = 0; i < count; i++) {
		stays_here |= kvi_address_same_host(&list[i].address, peer);
		if (kvi_address_same_host(&list[i].address, own))
			kvi_text_copy(info->device, sizeof(info->device), list[i].name);
	}
	if (stays_here)
		kvi_text_copy(info->device, sizeof(info->device), "lo");
	free(list);
}

void kvi_tcp_get_info(struct link *link, struct link_info *info)
{
	int socket = link->socket;
	struct address own, peer = {.size = sizeof(peer.v6)};
	struct tcp_info tcp;
	socklen_t size = sizeof(tcp);

	if (!kvi_socket_address(socket, &own) && !getpeername(socket, &peer.any, &peer.size)) {
		kvi_text_copy(info->address, sizeof(info->address), kvi_address_host(&own).text);
		find_interface(&own, &peer, info);
		info->megabits = kvi_interface_megabits(info->device);
		kvi_interface_driver(info->device, info);
	}
	if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &tcp, &size) == 0) {
		info->mtu = tcp.tcpi_pmtu;
		kvi_link_info_add(info, "tcpi_total_retrans", tcp.tcpi_total_retrans, true);
	}
}
