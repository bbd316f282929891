#include <hwloc/openfabrics-verbs.h>

#include "link/rdma/internal.h"

void kvi_rdma_device_cpus(const struct link_device *device, hwloc_topology_t topology,
			  hwloc_cpuset_t cpus)
{
	const struct ibv_context *verbs = device->context;

	if (hwloc_ibv_get_device_cpuset(topology, verbs->device, cpus) < 0)
		hwloc_bitmap_fill(cpus);
}

static unsigned port_gigabits(const struct ibv_port_attr *port)
{
	/* Both fields are one bit, whose place indexes these. Speeds are in Mb/s per lane. */
	static const unsigned widths[8] = {1, 4, 8, 12, 2};
	static const unsigned speeds[8] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000};

	if (!port->active_width || !port->active_speed)
		return 0;
	return widths[__builtin_ctz(port->active_width)] *
	       speeds[__builtin_ctz(port->active_speed)] / 1000;
}

static bool list_has(const char *list, const char *name)
{
	while (*(list += strspn(list, ", "))) {
		size_t length = strcspn(list, ", ");

		if (length == strlen(name) && strncmp(list, name, length) == 0)
			return true;
		list += length;
	}
	return false;
}

static struct link_device *find_known(struct link_devices *devices, const struct rdma_cm_id *id)
{
	for (unsigned i = 0; i < devices->count; i++)
		if (devices->items[i].context == id->verbs &&
		    devices->items[i].port == id->port_num)
			return &devices->items[i];
	return NULL;
}

/* iWARP may lack WRITE with immediate, and EFA has no reliable connections. */
static bool has_our_verbs(const struct ibv_device *device)
{
	return device->transport_type == IBV_TRANSPORT_IB;
}

static void add_address(const struct options *options, const struct rdma_cm_id *id,
			const struct address *address, struct link_devices *devices)
{
	struct link_device *device = find_known(devices, id);
	struct ibv_port_attr port;

	if (!device && devices->count < MAX_DEVICES && has_our_verbs(id->verbs->device) &&
	    (!options->device[0] ||
	     list_has(options->device, ibv_get_device_name(id->verbs->device))) &&
	    ibv_query_port(id->verbs, id->port_num, &port) == 0 && port.state == IBV_PORT_ACTIVE) {
		device = &devices->items[devices->count++];
		*device = (struct link_device){&kvi_rdma_ops,
					       id->verbs,
					       ibv_get_device_name(id->verbs->device),
					       id->port_num,
					       port_gigabits(&port),
					       .address = *address};
	}
	if (device && device->all.count < MAX_ADDRESSES)
		device->all.items[device->all.count++] = *address;
}

/* A host with no device, or without rdma_ucm, gives ENODEV or ENOENT, and has a better message. */
static void note_refusal(struct link_devices *devices)
{
	if (errno == ENODEV || errno == ENOENT)
		return;
	kvi_error_set_errno("can't look for RDMA devices with rdma_cm");
	kvi_failure_set(&devices->why_none, -ENODEV, "%s", kvl_error());
}

/* Binding is the one way to find the port behind an address that serves both RoCE and IPoIB. */
static void try_address(const struct options *options, struct rdma_event_channel *events,
			struct address address, struct link_devices *devices)
{
	struct rdma_cm_id *id;

	/* rdma_cm binds loopback to any device, and then can't route from it. */
	if (!events || kvi_address_is_loopback(&address))
		return;
	if (rdma_create_id(events, &id, NULL, RDMA_PS_TCP) < 0) {
		note_refusal(devices);
		return;
	}
	if (rdma_bind_addr(id, &address.any) == 0 && id->verbs)
		add_address(options, id, &address, devices);
	rdma_destroy_id(id);
}

/* Lists the addresses in `tried`. */
static void try_interfaces(const struct options *options, struct rdma_event_channel *events,
			   struct link_devices *devices, struct phrase *tried)
{
	struct interface *interfaces = NULL;
	int count = kvi_interfaces_list(&interfaces);

	for (int i = 0; i < count; i++) {
		if (options->interface[0] && !options->device[0] &&
		    strcmp(options->interface, interfaces[i].name) != 0)
			continue;
		kvi_text_append(tried->text, sizeof(tried->text), "%s%s (%s)",
				tried->text[0] ? ", " : "",
				kvi_address_host(&interfaces[i].address).text, interfaces[i].name);
		try_address(options, events, interfaces[i].address, devices);
	}
	free(interfaces);
}

/* An advertised address with no device behind it is for TCP, and leaves the choice open. */
static void find_devices(const struct options *options, struct link_devices *devices,
			 struct phrase *tried)
{
	struct rdma_event_channel *events = rdma_create_event_channel();
	struct address advertised;

	if (!events)
		note_refusal(devices);
	if (!options->device[0] && kvi_address_advertised(options, &advertised))
		try_address(options, events, advertised, devices);
	if (!devices->count)
		try_interfaces(options, events, devices, tried);
	if (events)
		rdma_destroy_event_channel(events);
}

static struct phrase all_devices_text(void)
{
	struct phrase phrase = {""};
	struct ibv_device **list = ibv_get_device_list(NULL);

	for (size_t i = 0; list && list[i]; i++)
		kvi_text_append(phrase.text, sizeof(phrase.text), "%s%s%s", i ? ", " : "",
				ibv_get_device_name(list[i]),
				has_our_verbs(list[i]) ? "" : " (not InfiniBand or RoCE)");
	if (list)
		ibv_free_device_list(list);
	return phrase;
}

int kvi_rdma_discover(const struct options *options, struct link_devices *devices)
{
	struct phrase tried = {""};

	*devices = (struct link_devices){0};
	/* Kernels before 5.12 would otherwise give a forking parent new pages under its MRs. */
	if (ibv_is_fork_initialized() == IBV_FORK_DISABLED)
		ibv_fork_init();
	find_devices(options, devices, &tried);
	if (devices->count) {
		devices->why_none.status = 0;
		return 0;
	}

	struct phrase all = all_devices_text();

	kvi_failure_set(
		&devices->why_none, -ENODEV,
		"no active RDMA device%s%s is behind the address%s %s; this host's devices: "
		"%s. %s",
		options->device[0] ? " named " : "", options->device,
		strchr(tried.text, ',') ? "es" : "", tried.text[0] ? tried.text : "asked for",
		all.text[0] ? all.text : "none",
		all.text[0] ? "A port must be up, with an IP address (IPoIB on InfiniBand), "
			      "and rdma_ucm loaded"
			    : "With no card, Soft-RoCE can stand in for one");
	return kvi_failure_raise(&devices->why_none);
}
