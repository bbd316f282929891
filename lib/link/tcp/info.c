/* What the kernel knows of a connection, and of the interface under it. */
#include "link/tcp/info.h"

#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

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

/* Not from sysfs, which shows the network namespace of whoever mounted it. */
static uint32_t interface_megabits(int socket, const char *name)
{
	struct ethtool_cmd settings = {.cmd = ETHTOOL_GSET};
	struct ifreq request = {.ifr_data = (void *)&settings};

	kvi_text_copy(request.ifr_name, sizeof(request.ifr_name), name);
	if (ioctl(socket, SIOCETHTOOL, &request) < 0)
		return 0;

	uint32_t megabits = (uint32_t)settings.speed_hi << 16 | settings.speed;

	return megabits == (uint32_t)SPEED_UNKNOWN ? 0 : megabits;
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
		info->megabits = interface_megabits(socket, info->device);
	}
	if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &tcp, &size) == 0) {
		info->mtu = tcp.tcpi_pmtu;
		kvi_link_info_add(info, "tcpi_total_retrans", tcp.tcpi_total_retrans, true);
	}
}
