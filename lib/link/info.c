#include "link/info.h"

#include <glob.h>
#include <limits.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/ioctl.h>

#include "base/file.h"
#include "link/rdma/internal.h"

#define RDMA_DEVICES "/sys/class/infiniband"

static const struct {
	const char *path;
	bool is_retry;
} port_counters[] = {
	/* rxe */
	{"hw_counters/completer_retry_err", true},
	{"hw_counters/rcvd_rnr_err", true},
	{"hw_counters/rcvd_seq_err", false},
	{"hw_counters/out_of_seq_request", false},
	{"hw_counters/send_err", false},
	/* rxe and mlx5 */
	{"hw_counters/duplicate_request", false},
	/* mlx5 */
	{"hw_counters/local_ack_timeout_err", true},
	{"hw_counters/packet_seq_err", true},
	{"hw_counters/implied_nak_seq_err", true},
	{"hw_counters/rnr_nak_retry_err", true},
	{"hw_counters/roce_adp_retrans", true},
	{"hw_counters/out_of_sequence", false},
	{"hw_counters/out_of_buffer", false},
	{"hw_counters/np_ecn_marked_roce_packets", false},
	{"hw_counters/np_cnp_sent", false},
	{"hw_counters/rp_cnp_handled", false},
	/* InfiniBand's standard ones */
	{"counters/symbol_error", false},
	{"counters/link_error_recovery", false},
	{"counters/link_downed", false},
	{"counters/port_rcv_errors", false},
	{"counters/port_xmit_discards", false},
	{"counters/port_xmit_wait", false},
	{"counters/local_link_integrity_errors", false},
	{"counters/excessive_buffer_overrun_errors", false},
};
_Static_assert(ARRAY_SIZE(port_counters) <= MAX_LINK_INFO_COUNTERS, "a survey holds them all");

static void add_counter(struct link_info *info, const char *name, uint64_t value, bool is_retry)
{
	struct link_info_counter *counter = &info->counters[info->counter_count++];

	kvi_text_copy(counter->name, sizeof(counter->name), name);
	counter->value = value;
	counter->is_retry = is_retry;
}

/* False unless the file starts with a digit: a port without a counter may say "N/A (no PMA)". */
static bool read_figure(const char *folder, const char *name, struct phrase *figure)
{
	char path[PATH_MAX];
	struct stat file;

	snprintf(path, sizeof(path), "%s/%s", folder, name);
	return !kvi_file_read_text("file", path, figure->text, sizeof(figure->text), &file) &&
	       figure->text[0] >= '0' && figure->text[0] <= '9';
}

void kvi_link_info_port(const char *folder, struct link_info *info)
{
	struct phrase figure;
	char *rest;

	if (read_figure(folder, "rate", &figure)) { /* "2.5 Gb/sec (1X SDR)", in any locale */
		info->megabits = strtoul(figure.text, &rest, 10) * 1000;
		if (*rest == '.')
			info->megabits += strtoul(rest + 1, NULL, 10) * 100;
	}
	for (size_t i = 0; i < ARRAY_SIZE(port_counters); i++)
		if (read_figure(folder, port_counters[i].path, &figure))
			add_counter(info, strchr(port_counters[i].path, '/') + 1,
				    strtoull(figure.text, NULL, 10), port_counters[i].is_retry);
}

/* Only a Soft-RoCE device has a parent: the network interface that it runs on. */
bool kvi_is_soft_roce(const char *device)
{
	char pattern[128];
	glob_t found;

	snprintf(pattern, sizeof(pattern), RDMA_DEVICES "/%s/parent", device);
	if (glob(pattern, 0, NULL, &found))
		return false;
	globfree(&found);
	return true;
}

static void note_address(struct link_info *info, const struct address *address)
{
	kvi_text_copy(info->address, sizeof(info->address), kvi_address_host(address).text);
}

static void describe_rdma(const struct rdma_link *link, struct link_info *info)
{
	const char *device = device_name(link->domain);
	unsigned number = link->id->port_num;
	struct ibv_port_attr port;
	struct address own;
	char path[PATH_MAX];

	snprintf(info->device, sizeof(info->device), "%s:%u", device, number);
	if (kvi_address_from(rdma_get_local_addr(link->id), &own))
		note_address(info, &own);
	if (ibv_query_port(link->domain->verbs, number, &port) == 0)
		info->mtu = 128U << port.active_mtu;
	info->emulated = kvi_is_soft_roce(device);
	snprintf(path, sizeof(path), RDMA_DEVICES "/%s/ports/%u", device, number);
	kvi_link_info_port(path, info);
}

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

static void describe_tcp(int socket, struct link_info *info)
{
	struct address own, peer = {.size = sizeof(peer.v6)};
	struct tcp_info tcp;
	socklen_t size = sizeof(tcp);

	if (!kvi_socket_address(socket, &own) && !getpeername(socket, &peer.any, &peer.size)) {
		note_address(info, &own);
		find_interface(&own, &peer, info);
		info->megabits = interface_megabits(socket, info->device);
	}
	if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &tcp, &size) == 0) {
		info->mtu = tcp.tcpi_pmtu;
		add_counter(info, "tcpi_total_retrans", tcp.tcpi_total_retrans, true);
	}
}

void kvi_link_get_info(struct link *link, const char *host, struct link_info *info)
{
	*info = (struct link_info){0};
	kvi_text_copy(info->host, sizeof(info->host), host);
	if (!link || link->failure.status)
		return;
	if (link->transport == TRANSPORT_RDMA)
		describe_rdma(rdma_of(link), info);
	else if (link->transport == TRANSPORT_TCP)
		describe_tcp(link->socket, info);
}
