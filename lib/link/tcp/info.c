/* What the kernel knows of a connection, and of the interface under it. */
#include "link/tcp/info.h"

#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdio.h>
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
static bool ask_ethtool(int socket, const char *interface, void *command)
{
	struct ifreq request = {.ifr_data = command};

	kvi_text_copy(request.ifr_name, sizeof(request.ifr_name), interface);
	return ioctl(socket, SIOCETHTOOL, &request) == 0;
}

static void describe_interface(int socket, struct link_info *info)
{
	struct ethtool_cmd settings = {.cmd = ETHTOOL_GSET};
	struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};

	if (ask_ethtool(socket, info->device, &settings)) {
		uint32_t megabits = (uint32_t)settings.speed_hi << 16 | settings.speed;

		info->megabits = megabits == (uint32_t)SPEED_UNKNOWN ? 0 : megabits;
	}
	if (ask_ethtool(socket, info->device, &driver)) {
		snprintf(info->driver, sizeof(info->driver), "%.31s %.31s", driver.driver,
			 driver.version);
		if (strcmp(driver.fw_version, "N/A") != 0)
			snprintf(info->firmware, sizeof(info->firmware), "%.31s",
				 driver.fw_version);
	}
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
		describe_interface(socket, info);
	}
	if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &tcp, &size) == 0) {
		info->mtu = tcp.tcpi_pmtu;
		kvi_link_info_add(info, "tcpi_total_retrans", tcp.tcpi_total_retrans, true);
	}
}
