/* The host's NICs that links can drive by themselves, without the kernel. */
#pragma once

#include <hwloc.h>

#include "base/error.h"
#include "mem/region.h"
#include "net/socket.h"

struct link_ops;

/* An active port, and its addresses. */
struct link_device {
	const struct link_ops *ops;
	void *context; /* the link's own handle, which lasts as long as the process */
	const char *name;
	uint8_t port;
	unsigned gigabits;
	struct address address;  /* its first */
	struct address_list all; /* a port often has one of IPv4 and one of IPv6 */
};

/* Zeroed until somebody looks for them. */
struct link_devices {
	struct link_device items[MAX_DEVICES];
	unsigned count;
	struct failure why_none;
};

/* Looks for those that the options allow, unless that has been done. Finding none is no error. */
void kvi_link_devices_find(const struct options *options, struct link_devices *devices);
/* Fails if the options demand a link that needs a device, and there is none. */
int kvi_link_devices_require(const struct options *options, struct link_devices *devices);
/* The CPUs near it; all, if that is unknown. */
void kvi_link_device_cpus(const struct link_device *device, hwloc_topology_t topology,
			  hwloc_cpuset_t cpus);
