/* What the commands that examine a host may ask about RDMA. The library uses link/devices.h. */
#pragma once

#include "link/devices.h"
#include "wire/link_info.h"

/* The ports that `device` and `interface` allow. Returns the status of `why_none`. */
int kvi_rdma_discover(const struct options *options, struct link_devices *devices);

/* Adds the firmware and the driver of a device, from its folder in sysfs. */
void kvi_link_info_device(const char *folder, struct link_info *info);
/* Adds the rate and the counters of a port, from its folder in sysfs. */
void kvi_link_info_port(const char *folder, struct link_info *info);

bool kvi_is_soft_roce(const char *device);
