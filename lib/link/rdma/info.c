/* What sysfs knows of a port. */
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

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
_Static_assert(ARRAY_SIZE(port_counters) <= MAX_LINK_INFO_COUNTERS, "they all fit");

/* False unless the file starts with a digit: a port without a counter may say "N/A (no PMA)". */
static bool read_figure(const char *folder, const char *name, struct phrase *figure)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", folder, name);
	return !kvi_file_read_text("file", path, figure->text, sizeof(figure->text), NULL) &&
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
			kvi_link_info_add(info, strchr(port_counters[i].path, '/') + 1,
					  strtoull(figure.text, NULL, 10),
					  port_counters[i].is_retry);
}

bool kvi_is_soft_roce(const char *device)
{
	char path[128];

	snprintf(path, sizeof(path), RDMA_DEVICES "/%s/parent", device);
	return access(path, F_OK) == 0;
}

void kvi_rdma_get_info(struct link *base, struct link_info *info)
{
	const struct rdma_link *link = rdma_of(base);
	const char *device = nic_name(link->nic);
	unsigned number = link->id->port_num;
	struct ibv_port_attr port;
	struct address own;
	char path[PATH_MAX];

	snprintf(info->device, sizeof(info->device), "%s:%u", device, number);
	if (kvi_address_from(rdma_get_local_addr(link->id), &own))
		kvi_text_copy(info->address, sizeof(info->address), kvi_address_host(&own).text);
	if (ibv_query_port(link->nic->verbs, number, &port) == 0)
		info->mtu = 128U << port.active_mtu;
	info->emulated = kvi_is_soft_roce(device);
	snprintf(path, sizeof(path), RDMA_DEVICES "/%s/ports/%u", device, number);
	kvi_link_info_port(path, info);
}
