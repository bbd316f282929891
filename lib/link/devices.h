/* The host's NICs that links can drive by themselves, without the kernel. They are plain data. */
#pragma once

#include <hwloc.h>
#include <sched.h>

#include "base/error.h"
#include "mem/region.h"
#include "net/socket.h"
#include "wire/port.h"

_Static_assert((int)MAX_DEVICES == MAX_PORTS_OFFERED, "a lane offers them all");

struct link_ops;

/* An active port. */
struct link_device {
	const struct link_ops *ops;
	char name[64];
	uint8_t port;
	bool emulated;
	uint32_t megabits; /* per second; 0 if unknown */
	cpu_set_t cpus;    /* those near it; none if that is unknown */
	struct link_port offered;

	/* kvi_link_devices_rank sets these, and `offered.spare`. */
	bool spare;
	bool far; /* from every CPU that this process may use */
};

/* Zeroed until somebody looks for them. */
struct link_devices {
	struct link_device items[MAX_DEVICES];
	unsigned count;
	unsigned in_use; /* the first ones, which aren't spare */
	struct failure why_none;
};

/* Looks for those that the options allow, unless that has been done. Finding none is no error. */
void kvi_link_devices_find(const struct options *options, struct link_devices *devices);
/* Fails if the options demand a link that needs a device, and there is none. */
int kvi_link_devices_require(const struct options *options, struct link_devices *devices);

/* When the list is full, the slowest gives way. */
void kvi_link_devices_add(struct link_devices *devices, const struct link_device *device);
/*
 * Sets the spare ones aside, unless the user has `chosen` them all: those of the link layer with
 * less speed in all, those with under half the speed of the best, and software beside a card.
 */
void kvi_link_devices_rank(struct link_devices *devices, bool chosen, const cpu_set_t *allowed);
/* Gives successive turns to the devices in use, the near ones if any, by their speeds. Or -1. */
int kvi_link_devices_take_turn(const struct link_devices *devices, unsigned turn);
/* The same among `count` speeds, of which one at least isn't 0. */
unsigned kvi_take_turn(const uint32_t *megabits, unsigned count, unsigned turn);

/* The CPUs near it; all, if that is unknown. */
void kvi_link_device_cpus(const struct link_device *device, hwloc_topology_t topology,
			  hwloc_cpuset_t cpus);

/* For weighing: an unknown speed counts as the least. */
static inline uint32_t link_device_speed(const struct link_device *device)
{
	return device->megabits ? device->megabits : 1;
}
