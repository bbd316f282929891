/* What one end of a link knows of the network under it. */
#pragma once

#include "wire/wire.h"

enum { LINK_INFO_TEXT = 64, LINK_INFO_GID_TEXT = 48, MAX_LINK_INFO_COUNTERS = 24 };

/* Whatever is unknown, or has no meaning on shm, is zero. */
struct link_info {
	char host[LINK_INFO_TEXT];
	char address[ADDRESS_TEXT];
	char device[LINK_INFO_TEXT]; /* "eth0", or "mlx5_0:1" with the port */
	char firmware[LINK_INFO_TEXT], driver[LINK_INFO_TEXT];
	char gid[LINK_INFO_GID_TEXT];
	uint32_t megabits, mtu;
	uint32_t emulated; /* the device is Soft-RoCE */
	uint32_t counter_count;
	struct kvl_device_counter counters[MAX_LINK_INFO_COUNTERS];
};
WIRE_SIZE(struct link_info, 1728);

/* Makes one that came from a peer safe to use. */
void kvi_link_info_sanitize(struct link_info *info);
/* Into as much of the public form as its `size` has room for. That field stays. */
void kvi_link_info_publish(const struct link_info *info, struct kvl_link_end *end);
