/*
 * Finding the host's ports. A RoCE port's addresses are its GIDs. An InfiniBand port needs none,
 * but its IPoIB interfaces tell its subnets and partitions, and let rdma_cm ask the subnet manager
 * for paths.
 */
#include <hwloc/linux.h>
#include <limits.h>
#include <stdio.h>

#include "link/rdma/internal.h"
#include "net/ethtool.h"

struct scan {
	const struct options *options;
	struct interface *interfaces;
	int interface_count;
	struct link_devices *found;

	/* Only these addresses count, if either is set. */
	struct ip advertised;
	bool by_interface;
};

static uint32_t verbs_megabits(const struct ibv_port_attr *port)
{
	/* Both fields are one bit, whose place indexes these. Speeds are in Mb/s per lane. */
	static const unsigned widths[8] = {1, 4, 8, 12, 2};
	static const unsigned speeds[8] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000};

	if (!port->active_width || !port->active_speed)
		return 0;
	return widths[__builtin_ctz(port->active_width)] *
	       speeds[__builtin_ctz(port->active_speed)];
}

/* Verbs gives a bond one member's speed, some fast ports 100 Gb/s, and XDR half of its own. */
static uint32_t port_megabits(const struct link_device *device, const char *interface,
			      const struct ibv_port_attr *port)
{
	uint32_t megabits = interface[0] ? kvi_interface_megabits(interface) : 0;

	if (!megabits)
		megabits = kvi_rdma_port_rate(device->name, device->port);
	return megabits ? megabits : verbs_megabits(port);
}

static void find_near_cpus(struct link_device *device)
{
	hwloc_cpuset_t cpus = hwloc_bitmap_alloc();
	char path[PATH_MAX];

	snprintf(path, sizeof(path), RDMA_DEVICES "/%s/device/local_cpus", device->name);
	if (cpus && hwloc_linux_read_path_as_cpumask(path, cpus) == 0)
		for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++)
			if (hwloc_bitmap_isset(cpus, cpu))
				CPU_SET(cpu, &device->cpus);
	hwloc_bitmap_free(cpus);
}

static const struct interface *interface_with(const struct scan *scan, const struct ip *ip)
{
	for (int i = 0; i < scan->interface_count; i++) {
		struct ip own = kvi_ip_of(&scan->interfaces[i].address);

		if (ip_equal(&own, ip))
			return &scan->interfaces[i];
	}
	return NULL;
}

static bool counts(const struct scan *scan, const struct interface *interface)
{
	struct ip ip = kvi_ip_of(&interface->address);

	if (!ip_is_none(&scan->advertised))
		return ip_equal(&scan->advertised, &ip);
	return !scan->by_interface ||
	       kvi_list_place(scan->options->interface, interface->name) >= 0;
}

/* A table lists an address once for each version of RoCE. */
static void add_address(const struct scan *scan, const struct interface *interface,
			uint8_t roce_version, struct link_port *port)
{
	struct ip ip = kvi_ip_of(&interface->address);
	unsigned at = 0;

	while (at < port->address_count && !ip_equal(&port->addresses[at].ip, &ip))
		at++;
	if (at == MAX_PORT_ADDRESSES || !counts(scan, interface))
		return;
	port->address_count += at == port->address_count;
	port->addresses[at] = (struct port_address){
		.ip = ip,
		.prefix_bits = interface->prefix_bits,
		.roce_version = max_u64(port->addresses[at].roce_version, roce_version),
		.partition = interface->partition};
}

/*
 * IPv4 comes first. A GID with no interface here is link-local, or another network namespace's.
 * Gives the interface of the first address.
 */
static void add_roce_addresses(const struct scan *scan, const struct port_handle *handle,
			       struct link_port *port, char interface[IF_NAMESIZE])
{
	for (int v4 = 1; v4 >= 0; v4--) {
		for (int i = 0; i < handle->attributes.gid_tbl_len; i++) {
			struct ibv_gid_entry entry;
			struct ip ip;

			if (ibv_query_gid_ex(handle->verbs, handle->number, i, &entry, 0))
				continue; /* the table has holes */
			memcpy(&ip, &entry.gid, sizeof(ip));

			const struct interface *owner = interface_with(scan, &ip);
			uint8_t version = roce_version_of(&entry);
			int wanted = scan->options->roce_version;

			if (!owner || ip_is_v4(&ip) != v4 || (wanted && version != wanted))
				continue;
			add_address(scan, owner, version, port);
			if (port->address_count && !interface[0])
				if_indextoname(entry.ndev_ifindex, interface);
		}
	}
	memcpy(port->gid, &port->addresses[0].ip, GID_BYTES);
}

static void add_ipoib_addresses(const struct scan *scan, struct link_port *port)
{
	const uint8_t *guid = port->gid + GID_BYTES - GUID_BYTES;

	for (int i = 0; i < scan->interface_count; i++)
		if (scan->interfaces[i].partition &&
		    memcmp(scan->interfaces[i].port_guid, guid, GUID_BYTES) == 0)
			add_address(scan, &scan->interfaces[i], 0, port);
}

/* Returns whether the port can be reached, by what counts. */
static bool find_addresses(const struct scan *scan, const struct port_handle *handle,
			   struct link_device *device, char interface[IF_NAMESIZE])
{
	struct link_port *port = &device->offered;

	if (port->layer == LINK_LAYER_ETHERNET)
		add_roce_addresses(scan, handle, port, interface);
	else
		add_ipoib_addresses(scan, port);
	return port->address_count;
}

static bool is_chosen(const struct options *options, const struct link_device *device)
{
	return !options->device[0] || kvi_list_place(options->device, device->name) >= 0 ||
	       kvi_list_place(options->device, device->offered.name) >= 0;
}

/* Which ports one pass over the devices takes. */
enum wanted { WITH_ADDRESSES, WITHOUT_ADDRESSES, ALL };

static void add_port(const struct scan *scan, const struct port_handle *handle, enum wanted wanted)
{
	const struct ibv_port_attr *attributes = &handle->attributes;
	bool is_roce = attributes->link_layer == IBV_LINK_LAYER_ETHERNET;
	struct link_device device = {
		.ops = &kvi_rdma_ops,
		.port = handle->number,
		.offered = {.layer = is_roce ? LINK_LAYER_ETHERNET : LINK_LAYER_INFINIBAND,
			    .manager_lid = attributes->sm_lid}};
	const struct scan unfiltered = {scan->options, scan->interfaces, scan->interface_count,
					.found = scan->found};
	char interface[IF_NAMESIZE] = "";
	int gid_index;

	kvi_text_copy(device.name, sizeof(device.name), ibv_get_device_name(handle->verbs->device));
	kvi_text_append(device.offered.name, sizeof(device.offered.name), "%.35s:%u", device.name,
			device.port);
	if (attributes->state != IBV_PORT_ACTIVE || !is_chosen(scan->options, &device))
		return;
	if (!is_roce && kvi_rdma_find_gid(handle, NULL, 0, device.offered.gid, &gid_index))
		return;

	bool has_address = find_addresses(scan, handle, &device, interface);

	/* On a device that was named, `interface` picks the addresses only if it has any there. */
	if (!has_address && scan->options->device[0] && scan->by_interface)
		has_address = find_addresses(&unfiltered, handle, &device, interface);
	if (has_address ? wanted == WITHOUT_ADDRESSES : is_roce || wanted == WITH_ADDRESSES)
		return;
	device.emulated = kvi_is_soft_roce(device.name);
	device.megabits = port_megabits(&device, interface, attributes);
	find_near_cpus(&device);
	kvi_link_devices_add(scan->found, &device);
}

/* iWARP may lack WRITE with immediate, and EFA has no reliable connections. */
static bool has_our_verbs(const struct ibv_device *device)
{
	return device->transport_type == IBV_TRANSPORT_IB;
}

static void add_device(const struct scan *scan, struct ibv_device *device, enum wanted wanted)
{
	struct port_handle handle = {.verbs = ibv_open_device(device)};
	struct ibv_device_attr limits;

	if (handle.verbs)
		errno = ibv_query_device(handle.verbs, &limits);
	if (!handle.verbs || errno) {
		kvi_error_set_errno("can't open the RDMA device %s", ibv_get_device_name(device));
		kvi_failure_set(&scan->found->why_none, -ENODEV, "%s", kvl_error());
		limits.phys_port_cnt = 0;
	}
	for (unsigned number = 1; number <= limits.phys_port_cnt; number++) {
		handle.number = (uint8_t)number;
		if (ibv_query_port(handle.verbs, handle.number, &handle.attributes) == 0)
			add_port(scan, &handle, wanted);
	}
	if (handle.verbs)
		ibv_close_device(handle.verbs);
}

static bool add_devices(const struct scan *scan, struct ibv_device **list, enum wanted wanted)
{
	for (size_t i = 0; list[i]; i++)
		if (has_our_verbs(list[i]))
			add_device(scan, list[i], wanted);
	return scan->found->count;
}

/*
 * An advertised address with no device behind it is for TCP, and leaves the choice open. So does an
 * `interface` with none, but only to the ports that no interface could have named.
 */
static void find_devices(struct scan *scan, struct ibv_device **list)
{
	const struct options *options = scan->options;
	struct address advertised;

	if (!options->device[0] && kvi_address_advertised(options, &advertised)) {
		scan->advertised = kvi_ip_of(&advertised);
		if (add_devices(scan, list, WITH_ADDRESSES))
			return;
		scan->advertised = (struct ip){{0}};
	}
	scan->by_interface = options->interface[0];
	if (options->device[0] || !scan->by_interface) {
		add_devices(scan, list, ALL);
	} else if (!add_devices(scan, list, WITH_ADDRESSES)) {
		scan->by_interface = false;
		add_devices(scan, list, WITHOUT_ADDRESSES);
	}
}

static void explain_none(const struct options *options, struct ibv_device **list,
			 struct failure *why_none)
{
	bool by_interface = options->interface[0] && !options->device[0];
	struct phrase all = {""};

	for (size_t i = 0; list && list[i]; i++)
		kvi_text_append(all.text, sizeof(all.text), "%s%s%s", i ? ", " : "",
				ibv_get_device_name(list[i]),
				has_our_verbs(list[i]) ? "" : " (not InfiniBand or RoCE)");
	kvi_failure_set(why_none, -ENODEV,
			"no active RDMA device%s%s%s%s; this host's devices: %s. %s%s",
			options->device[0] ? " named " : "", options->device,
			by_interface ? " is behind the interface " : " is usable",
			by_interface ? options->interface : "", all.text[0] ? all.text : "none",
			all.text[0] ? "A port must be up, and on RoCE have an IP address"
				    : "With no card, Soft-RoCE can stand in for one",
			all.text[0] && options->roce_version ? " with a GID of roce_version" : "");
}

int kvi_rdma_discover(const struct options *options, struct link_devices *devices)
{
	struct scan scan = {.options = options, .found = devices};
	cpu_set_t allowed;

	*devices = (struct link_devices){0};
	if (kvi_rdma_load_verbs()) {
		kvi_failure_set(&devices->why_none, -ENODEV, "%s", kvl_error());
		return -ENODEV;
	}
	/* Kernels before 5.12 would otherwise give a forking parent new pages under its MRs. */
	if (ibv_is_fork_initialized() == IBV_FORK_DISABLED)
		ibv_fork_init();

	struct ibv_device **list = ibv_get_device_list(NULL);

	if (list && list[0]) {
		scan.interface_count = kvi_interfaces_list(&scan.interfaces);
		find_devices(&scan, list);
		free(scan.interfaces);
	}
	if (sched_getaffinity(0, sizeof(allowed), &allowed) < 0)
		memset(&allowed, 0xff, sizeof(allowed));
	kvi_link_devices_rank(devices, options->device[0], &allowed);
	if (devices->count)
		devices->why_none.status = 0;
	else
		explain_none(options, list, &devices->why_none);
	if (list)
		ibv_free_device_list(list);
	return kvi_failure_raise(&devices->why_none);
}
