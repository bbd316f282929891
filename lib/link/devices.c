#include "link/devices.h"

#include <hwloc/glibc-sched.h>

/* Speeds are compared in sixteenths of the best. */
enum { ROUNDS = 16 };

void kvi_link_devices_add(struct link_devices *devices, const struct link_device *device)
{
	struct link_device *slowest = devices->items;

	if (devices->count < MAX_DEVICES) {
		devices->items[devices->count++] = *device;
		return;
	}
	for (unsigned i = 1; i < MAX_DEVICES; i++)
		if (devices->items[i].megabits <= slowest->megabits)
			slowest = &devices->items[i];
	if (device->megabits > slowest->megabits)
		*slowest = *device;
}

static void spare_software(struct link_devices *devices)
{
	bool has_card = false;

	for (unsigned i = 0; i < devices->count; i++)
		has_card |= !devices->items[i].emulated;
	for (unsigned i = 0; i < devices->count; i++)
		devices->items[i].spare = has_card && devices->items[i].emulated;
}

/* At a tie InfiniBand is kept, since Ethernet beside it is usually for storage. */
static void spare_lesser_layer(struct link_devices *devices)
{
	uint64_t totals[LINK_LAYER_ETHERNET + 1] = {0};

	for (unsigned i = 0; i < devices->count; i++)
		if (!devices->items[i].spare)
			totals[devices->items[i].offered.layer] +=
				link_device_speed(&devices->items[i]);

	unsigned kept = totals[LINK_LAYER_ETHERNET] > totals[LINK_LAYER_INFINIBAND]
				? LINK_LAYER_ETHERNET
				: LINK_LAYER_INFINIBAND;

	for (unsigned i = 0; i < devices->count; i++)
		devices->items[i].spare |= devices->items[i].offered.layer != kept;
}

static void spare_slow_ones(struct link_devices *devices)
{
	uint64_t best = 0;

	for (unsigned i = 0; i < devices->count; i++)
		if (!devices->items[i].spare)
			best = max_u64(best, devices->items[i].megabits);
	for (unsigned i = 0; i < devices->count; i++)
		devices->items[i].spare |= 2 * (uint64_t)devices->items[i].megabits < best;
}

static void put_spares_last(struct link_devices *devices)
{
	devices->in_use = 0;
	for (unsigned i = 0; i < devices->count; i++) {
		if (devices->items[i].spare)
			continue;

		struct link_device device = devices->items[i];
		struct link_device *place = &devices->items[devices->in_use];

		memmove(place + 1, place, (i - devices->in_use++) * sizeof(*place));
		*place = device;
	}
}

void kvi_link_devices_rank(struct link_devices *devices, bool chosen, const cpu_set_t *allowed)
{
	if (!chosen) {
		spare_software(devices);
		spare_lesser_layer(devices);
		spare_slow_ones(devices);
	}
	for (unsigned i = 0; i < devices->count; i++) {
		struct link_device *device = &devices->items[i];
		cpu_set_t shared;

		CPU_AND(&shared, &device->cpus, allowed);
		device->far = CPU_COUNT(&device->cpus) && !CPU_COUNT(&shared);
		device->offered.spare = device->spare;
	}
	put_spares_last(devices);
}

/* The turns go round and round, and a slower one sits some rounds out, at even intervals. */
unsigned kvi_take_turn(const uint32_t *megabits, unsigned count, unsigned turn)
{
	uint64_t best = 1, period = 0;

	for (unsigned i = 0; i < count; i++)
		best = max_u64(best, megabits[i]);
	for (unsigned i = 0; i < count; i++)
		period += div_up((uint64_t)megabits[i] * ROUNDS, best);
	turn %= max_u64(period, 1);
	for (unsigned round = 0; round < ROUNDS; round++) {
		for (unsigned i = 0; i < count; i++) {
			uint64_t share = div_up((uint64_t)megabits[i] * ROUNDS, best);

			if (round * share % ROUNDS < share && !turn--)
				return i;
		}
	}
	return 0;
}

int kvi_link_devices_take_turn(const struct link_devices *devices, unsigned turn)
{
	uint32_t megabits[MAX_DEVICES] = {0};
	bool all_far = true;

	for (unsigned i = 0; i < devices->in_use; i++)
		all_far &= devices->items[i].far;
	for (unsigned i = 0; i < devices->in_use; i++)
		if (all_far || !devices->items[i].far)
			megabits[i] = link_device_speed(&devices->items[i]);
	return devices->in_use ? (int)kvi_take_turn(megabits, devices->in_use, turn) : -1;
}

void kvi_link_device_cpus(const struct link_device *device, hwloc_topology_t topology,
			  hwloc_cpuset_t cpus)
{
	if (CPU_COUNT(&device->cpus))
		hwloc_cpuset_from_glibc_sched_affinity(topology, cpus, &device->cpus,
						       sizeof(device->cpus));
	else
		hwloc_bitmap_fill(cpus);
}
