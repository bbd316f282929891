/* What sysfs knows of a device and its ports. */
#include <arpa/inet.h>
#include <limits.h>
#include <stdio.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/file.h"
#include "link/rdma/internal.h"

/* A port has only its own driver's. Retries come first, so that a full list holds them all. */
static const struct {
	const char *path;
	bool is_retry;
} port_counters[] = {
	/* mlx5 */
	{"hw_counters/local_ack_timeout_err", true},
	{"hw_counters/packet_seq_err", true},
	{"hw_counters/implied_nak_seq_err", true},
	{"hw_counters/rnr_nak_retry_err", true},
	{"hw_counters/roce_adp_retrans", true},
	/* bnxt_re */
	{"hw_counters/to_retransmits", true},
	{"hw_counters/seq_err_naks_rcvd", true},
	{"hw_counters/rnr_naks_rcvd", true},
	/* rxe */
	{"hw_counters/completer_retry_err", true},
	{"hw_counters/rcvd_rnr_err", true},
	{"hw_counters/rcvd_seq_err", false},
	{"hw_counters/out_of_seq_request", false},
	{"hw_counters/send_err", false},
	/* rxe and mlx5 */
	{"hw_counters/duplicate_request", false},
	/* mlx5 */
	{"hw_counters/out_of_sequence", false},
	{"hw_counters/out_of_buffer", false},
	{"hw_counters/np_ecn_marked_roce_packets", false},
	{"hw_counters/np_cnp_sent", false},
	{"hw_counters/rp_cnp_handled", false},
	/* bnxt_re */
	{"hw_counters/oos_drop_count", false},
	{"hw_counters/rx_ecn_marked_pkts", false},
	{"hw_counters/rx_cnp_pkts", false},
	/* irdma */
	{"hw_counters/RxECNMrkd", false},
	{"hw_counters/cnpSent", false},
	{"hw_counters/cnpHandled", false},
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

/* False if there is no such file, or it is empty. */
static bool read_line(const char *folder, const char *name, struct phrase *line)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", folder, name);
	if (kvi_file_read_text("file", path, line->text, sizeof(line->text), NULL))
		return false;
	line->text[strcspn(line->text, "\n")] = '\0';
	return line->text[0];
}

/* False unless the file starts with a digit: a port without a counter may say "N/A (no PMA)". */
static bool read_figure(const char *folder, const char *name, struct phrase *figure)
{
	return read_line(folder, name, figure) && figure->text[0] >= '0' && figure->text[0] <= '9';
}

void kvi_link_info_device(const char *folder, struct link_info *info)
{
	char path[PATH_MAX], target[PATH_MAX] = "";
	struct utsname system;
	struct phrase line;

	if (read_line(folder, "fw_ver", &line))
		kvi_text_copy(info->firmware, sizeof(info->firmware), line.text);

	snprintf(path, sizeof(path), "%s/device/driver", folder);
	if (read_line(folder, "parent", &line)) /* Soft-RoCE is on no bus */
		kvi_text_copy(info->driver, sizeof(info->driver), "rdma_rxe");
	else if (readlink(path, target, sizeof(target) - 1) > 0)
		kvi_text_copy(info->driver, sizeof(info->driver), basename(target));
	else
		return;
	/* A vendor's build has a version. For the kernel's own, ethtool too gives the kernel's. */
	if (read_line(path, "module/version", &line))
		kvi_text_append(info->driver, sizeof(info->driver), " %s", line.text);
	else if (uname(&system) == 0)
		kvi_text_append(info->driver, sizeof(info->driver), " %s", system.release);
}

static uint32_t read_rate(const char *folder)
{
	struct phrase figure;
	char *rest;

	if (!read_figure(folder, "rate", &figure)) /* "2.5 Gb/sec (1X SDR)", in any locale */
		return 0;

	uint32_t megabits = strtoul(figure.text, &rest, 10) * 1000;

	return *rest == '.' ? megabits + strtoul(rest + 1, NULL, 10) * 100 : megabits;
}

uint32_t kvi_rdma_port_rate(const char *device, unsigned port)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), RDMA_DEVICES "/%s/ports/%u", device, port);
	return read_rate(path);
}

void kvi_link_info_port(const char *folder, struct link_info *info)
{
	struct phrase figure;

	info->megabits = read_rate(folder);
	for (size_t i = 0; i < ARRAY_SIZE(port_counters); i++)
		if (info->counter_count < MAX_LINK_INFO_COUNTERS &&
		    read_figure(folder, port_counters[i].path, &figure))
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
	char path[PATH_MAX];

	if (!link->qp)
		return;

	const struct link_device *device = link->nic->device;

	snprintf(info->device, sizeof(info->device), "%s", device->offered.name);
	if (!ip_is_none(&link->own.ip))
		kvi_text_copy(info->address, sizeof(info->address),
			      kvi_ip_text(&link->own.ip).text);
	info->mtu = 128U << link->own.path.mtu;
	info->emulated = device->emulated;
	inet_ntop(AF_INET6, link->own.gid, info->gid, sizeof(info->gid));
	snprintf(path, sizeof(path), RDMA_DEVICES "/%s", device->name);
	kvi_link_info_device(path, info);
	snprintf(path, sizeof(path), RDMA_DEVICES "/%s/ports/%u", device->name, device->port);
	kvi_link_info_port(path, info);
	info->megabits = device->megabits;
}
