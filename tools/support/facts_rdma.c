/* Every port that the kernel has, usable or not. Which are usable is the library's own answer. */
#include "facts.h"

#include <arpa/inet.h>
#include <glob.h>
#include <net/if_arp.h>

#include "link/rdma/calls.h"
#include "link/rdma/rdma.h"
#include "mem/placement.h"
#include "settings.h"

#define DEVICES "/sys/class/infiniband"
#define INTERFACES "/sys/class/net"

static unsigned interface_number(const char *interface, const char *name)
{
	return strtoul(read_kernel_file(INTERFACES "/%s/%s", interface, name).text, NULL, 0);
}

/* An IPoIB interface's hardware address ends in its port's GUID, as the port's first GID does. */
static bool is_ipoib_of(const char *interface, const union ibv_gid *gid)
{
	struct phrase hardware = read_kernel_file(INTERFACES "/%s/address", interface);
	char guid[32] = "";

	for (size_t i = 8; i < sizeof(gid->raw); i++)
		kvi_text_append(guid, sizeof(guid), ":%02x", gid->raw[i]);
	return interface_number(interface, "type") == ARPHRD_INFINIBAND &&
	       strstr(hardware.text, guid);
}

/* For a port that has no address, and so perhaps no GID that would name its interface. */
static bool is_ethernet_of(const char *interface, const struct port_facts *port)
{
	char path[PATH_MAX];

	if (!strcmp(interface, read_kernel_file(DEVICES "/%s/parent", port->device).text))
		return true;
	snprintf(path, sizeof(path), DEVICES "/%s/device/net/%s", port->device, interface);
	return access(path, F_OK) == 0 &&
	       interface_number(interface, "dev_port") + 1 == port->number;
}

static void find_interface(struct port_facts *port, const union ibv_gid *first_gid)
{
	struct if_nameindex *all = if_nameindex();

	for (struct if_nameindex *at = all; at && at->if_name && !port->interface[0]; at++)
		if (port->fabric == FABRIC_INFINIBAND ? is_ipoib_of(at->if_name, first_gid)
						      : is_ethernet_of(at->if_name, port))
			kvi_text_copy(port->interface, sizeof(port->interface), at->if_name);
	if (all)
		if_freenameindex(all);
}

/* Completes the pair of interface and address from whichever is known. */
static void pair_interface_and_address(struct port_facts *port)
{
	struct interface *list = NULL;
	int count = kvi_interfaces_list(&list);

	for (int i = 0; i < count; i++) {
		struct phrase address = kvi_address_host(&list[i].address);

		if (port->address[0] ? strcmp(port->address, address.text) != 0
				     : strcmp(port->interface, list[i].name) != 0)
			continue;
		kvi_text_copy(port->interface, sizeof(port->interface), list[i].name);
		kvi_text_copy(port->address, sizeof(port->address), address.text);
		break;
	}
	free(list);
	port->interface_up = interface_number(port->interface, "flags") & IFF_UP;
	port->interface_mtu = interface_number(port->interface, "mtu");
}

/* On RoCE a GID is an IP address, listed once for each version; links prefer v2. */
static void find_gid(struct ibv_context *verbs, int table_length, struct port_facts *port)
{
	struct ibv_gid_entry entry;
	char gid[INET6_ADDRSTRLEN], wanted[INET6_ADDRSTRLEN + 8];

	snprintf(wanted, sizeof(wanted), "%s%s",
		 strchr(port->address, ':') ? "" : "::ffff:", port->address);
	for (int i = 0; i < table_length; i++) {
		if (ibv_query_gid_ex(verbs, port->number, i, &entry, 0))
			continue;
		inet_ntop(AF_INET6, entry.gid.raw, gid, sizeof(gid));
		if (port->fabric == FABRIC_ROCE && strcmp(gid, wanted) != 0)
			continue;
		if (!(port->roce_versions & ROCE_V2)) {
			kvi_text_copy(port->gid, sizeof(port->gid), gid);
			port->gid_index = entry.gid_index;
		}
		if (port->fabric != FABRIC_ROCE)
			return;
		port->roce_versions |= entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? ROCE_V2 : ROCE_V1;
	}
}

struct scan {
	const struct host_facts *host;
	struct rdma_facts *rdma;
	hwloc_topology_t topology; /* or NULL */
	struct link_devices reachable, allowed;
};

static const struct link_device *find_port(const struct link_devices *devices,
					   const struct port_facts *port)
{
	for (unsigned i = 0; i < devices->count; i++)
		if (devices->items[i].port == port->number &&
		    !strcmp(devices->items[i].name, port->device))
			return &devices->items[i];
	return NULL;
}

static uint64_t near_nodes(const struct scan *scan, const struct link_device *device)
{
	hwloc_cpuset_t cpus = scan->topology ? hwloc_bitmap_alloc() : NULL;
	uint64_t near = 0;

	if (!cpus)
		return UINT64_MAX;
	kvi_link_device_cpus(device, scan->topology, cpus);
	for (unsigned i = 0; i < scan->host->node_count; i++) {
		hwloc_obj_t numa = hwloc_get_numanode_obj_by_os_index(scan->topology,
								      scan->host->nodes[i].index);

		if (numa && hwloc_bitmap_intersects(numa->cpuset, cpus))
			near |= UINT64_C(1) << i;
	}
	hwloc_bitmap_free(cpus);
	return near;
}

static void describe_port(const struct scan *scan, struct ibv_context *verbs,
			  struct port_facts *port)
{
	const struct link_device *device = find_port(&scan->allowed, port);
	struct ibv_port_attr attributes;
	struct ibv_gid_entry first = {0};

	port->open_error = ibv_query_port(verbs, port->number, &attributes);
	if (port->open_error)
		return;
	if (verbs->device->transport_type != IBV_TRANSPORT_IB) {
		port->fabric = FABRIC_OTHER;
		return;
	}
	port->fabric =
		attributes.link_layer == IBV_LINK_LAYER_ETHERNET ? FABRIC_ROCE : FABRIC_INFINIBAND;
	port->state = attributes.state;
	port->physical_state = attributes.phys_state;
	port->mtu = 128U << attributes.active_mtu;
	port->max_mtu = 128U << attributes.max_mtu;
	port->allowed = device;
	port->spare = device && device->spare;
	if (!device)
		device = find_port(&scan->reachable, port);
	if (device) {
		port->reachable = true;
		port->megabits = device->megabits;
		port->near_nodes = near_nodes(scan, device);
	}
	if (device && device->offered.address_count) {
		kvi_text_copy(port->address, sizeof(port->address),
			      kvi_ip_text(&device->offered.addresses[0].ip).text);
	} else {
		ibv_query_gid_ex(verbs, port->number, 0, &first, 0);
		find_interface(port, &first.gid);
	}
	pair_interface_and_address(port);
	find_gid(verbs, attributes.gid_tbl_len, port);
	gather_port_files("", port);
}

static struct port_facts *add_port(struct rdma_facts *rdma, const char *device, unsigned number)
{
	if (rdma->port_count == MAX_PORTS)
		return NULL;

	struct port_facts *port = &rdma->ports[rdma->port_count++];

	kvi_text_copy(port->device, sizeof(port->device), device);
	port->number = number;
	port->emulated = kvi_is_soft_roce(device);
	port->has_device_file = true;
	return port;
}

static void describe_device(const struct scan *scan, struct ibv_device *device)
{
	const char *name = ibv_get_device_name(device);
	struct ibv_context *verbs = ibv_open_device(device);
	struct ibv_device_attr attributes = {0};
	int cause = verbs ? ibv_query_device(verbs, &attributes) : errno;
	struct port_facts *port;

	if (cause && (port = add_port(scan->rdma, name, 1)))
		port->open_error = cause;
	for (unsigned number = 1; verbs && !cause && number <= attributes.phys_port_cnt; number++)
		if ((port = add_port(scan->rdma, name, number)))
			describe_port(scan, verbs, port);
	if (verbs)
		ibv_close_device(verbs);
}

static bool has_device_file(const char *device)
{
	char path[PATH_MAX];
	glob_t found = {0};
	bool has = false;

	glob("/sys/class/infiniband_verbs/uverbs*", 0, NULL, &found);
	for (size_t i = 0; i < found.gl_pathc; i++) {
		snprintf(path, sizeof(path), "/dev/infiniband/%s", basename(found.gl_pathv[i]));
		has |= !strcmp(device, read_kernel_file("%s/ibdev", found.gl_pathv[i]).text) &&
		       access(path, F_OK) == 0;
	}
	globfree(&found);
	return has;
}

/* Verbs leaves out a device that has no provider, or no file in /dev, as in many containers. */
static void add_unlisted_devices(struct rdma_facts *rdma)
{
	glob_t found = {0};

	glob(DEVICES "/*", 0, NULL, &found);
	for (size_t i = 0; i < found.gl_pathc; i++) {
		const char *name = basename(found.gl_pathv[i]);
		struct port_facts *port;
		bool listed = false;

		for (unsigned k = 0; k < rdma->port_count; k++)
			listed |= !strcmp(rdma->ports[k].device, name);
		if (!listed && (port = add_port(rdma, name, 1)))
			port->has_device_file = has_device_file(name);
	}
	globfree(&found);
}

static void try_cm(struct rdma_facts *rdma)
{
	if (kvi_rdma_load_cm()) {
		kvi_text_copy(rdma->no_cm_library, sizeof(rdma->no_cm_library), kvl_error());
		rdma->cm_error = ELIBACC;
		return;
	}

	struct rdma_event_channel *events = rdma_create_event_channel();

	if (events)
		rdma_destroy_event_channel(events);
	else
		rdma->cm_error = errno;
}

void gather_rdma(const struct host_facts *host, struct rdma_facts *rdma)
{
	struct scan scan = {.host = host, .rdma = rdma};
	struct ibv_device **devices = NULL;
	struct options options;

	*rdma = (struct rdma_facts){0};
	if (kvi_rdma_load_verbs())
		kvi_text_copy(rdma->no_verbs_library, sizeof(rdma->no_verbs_library), kvl_error());
	else
		devices = ibv_get_device_list(NULL);
	try_cm(rdma);
	load_settings(&options); /* gather_host reports a bad one */
	rdma->traffic_class = options.traffic_class;
	rdma->roce_version = options.roce_version;
	rdma->uses_cm = options.rdma_cm && !rdma->cm_error;
	if (kvi_rdma_discover(&options, &scan.allowed))
		kvi_text_copy(rdma->fault, sizeof(rdma->fault), kvl_error());
	options.device[0] = options.interface[0] = '\0';
	options.roce_version = 0;
	kvi_rdma_discover(&options, &scan.reachable);
	kvi_topology_load(&scan.topology);

	for (size_t i = 0; devices && devices[i]; i++)
		describe_device(&scan, devices[i]);
	add_unlisted_devices(rdma);
	gather_ips("", rdma);
	if (devices)
		ibv_free_device_list(devices);
	if (scan.topology)
		hwloc_topology_destroy(scan.topology);
}
