/*
 * A process's cards, model0 and on, their ports, and the interfaces behind those. The interfaces
 * replace the real ones, so that the tests need no network. Their addresses, from the ranges for
 * benchmarks and for documentation, are only names: no packet is sent to them.
 */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netpacket/packet.h>

#include "fabric.h"

/* An IPv4 address is 198.18.0.0, with 4 bits of subnet, 4 of port and 9 of machine. */
enum { MACHINE_BITS = 9, PORT_BITS = 4, HOST_BITS = MACHINE_BITS + PORT_BITS };
enum { LOOPBACK_INTERFACE = 1, FIRST_INTERFACE = 1000 };
enum { FIRST_ROUTER_LID = 1 << HOST_BITS, FIRST_FLOATING_LID = 2 << HOST_BITS };
#define FIRST_IPV4 UINT32_C(0xc6120000)
#define IPV6_PREFIX UINT64_C(0x20010db800000000)
#define LINK_LOCAL_PREFIX UINT64_C(0xfe80000000000000)

static union ibv_gid make_gid(uint64_t prefix, uint64_t interface)
{
	return (union ibv_gid){.global = {htobe64(prefix), htobe64(interface)}};
}

static union ibv_gid ipv4_gid(uint32_t address)
{
	return make_gid(0, UINT64_C(0xffff) << 32 | address);
}

union ibv_gid gid_of_address(const struct sockaddr *address)
{
	union ibv_gid gid;

	if (address->sa_family == AF_INET)
		return ipv4_gid(ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr));
	memcpy(&gid, &((const struct sockaddr_in6 *)address)->sin6_addr, sizeof(gid));
	return gid;
}

const struct ibv_gid_entry *gid_at(const struct port *port, unsigned index)
{
	return index < GID_TABLE_LENGTH && port->gids[index].port_num ? &port->gids[index] : NULL;
}

static void add_roce_gids(struct port *port, union ibv_gid gid, uint64_t *random)
{
	for (unsigned version = 1; version <= 2; version++) {
		unsigned index;

		if (port->plan->only_roce_version && port->plan->only_roce_version != version)
			continue;
		do
			index = next_random(random) % GID_TABLE_LENGTH;
		while (gid_at(port, index));
		port->gids[index] = (struct ibv_gid_entry){gid, index, port->number,
							   version == 1 ? IBV_GID_TYPE_ROCE_V1
									: IBV_GID_TYPE_ROCE_V2,
							   FIRST_INTERFACE + port->index};
	}
}

static void add_partitions(struct port *port, uint64_t *random)
{
	for (unsigned i = 0; i < MAX_MODEL_PARTITIONS && port->plan->pkeys[i]; i++) {
		unsigned index = 0;

		while (i && port->pkeys[index])
			index = next_random(random) % PKEY_TABLE_LENGTH;
		port->pkeys[index] = port->plan->pkeys[i];
	}
}

uint16_t router_lid(const struct port *port)
{
	return (uint16_t)(FIRST_ROUTER_LID + port->plan->prefix);
}

uint16_t floating_lid(const struct port *port)
{
	return fabric->profile.network.has_floating_lids ? FIRST_FLOATING_LID + port->lid : 0;
}

static void add_infiniband_gid(struct port *port, unsigned index, uint64_t floating)
{
	port->gids[index] = (struct ibv_gid_entry){
		make_gid(LINK_LOCAL_PREFIX | floating << 16 | port->plan->prefix, port->lid), index,
		port->number, IBV_GID_TYPE_IB, 0};
}

static void address_port(struct port *port, uint64_t *random)
{
	const struct port_plan *plan = port->plan;
	uint32_t own = port->index << MACHINE_BITS | (port->machine + 1);

	if (plan->address == IPV4)
		port->ip = ipv4_gid(FIRST_IPV4 | plan->subnet << HOST_BITS | own);
	else if (plan->address == IPV6)
		port->ip = make_gid(IPV6_PREFIX | plan->subnet, own);
	port->pkeys[0] = FULL_MEMBER | DEFAULT_PARTITION;
	if (plan->is_infiniband) {
		port->lid = (uint16_t)own;
		add_infiniband_gid(port, 0, 0);
		if (floating_lid(port))
			add_infiniband_gid(port, 1, floating_lid(port));
		add_partitions(port, random);
		return;
	}
	add_roce_gids(port, make_gid(LINK_LOCAL_PREFIX, own), random);
	if (plan->address != NO_ADDRESS)
		add_roce_gids(port, port->ip, random);
	if (plan->has_foreign_gids) /* with the number of a port that no machine has */
		add_roce_gids(port,
			      ipv4_gid(FIRST_IPV4 | plan->subnet << HOST_BITS |
				       MAX_MODEL_PORTS << MACHINE_BITS),
			      random);
}

/* Each process has cards with limits of their own. */
static void add_device(struct host *host, struct port *first_port, uint64_t *random)
{
	static const uint32_t inline_limits[] = {0, 28, 60, 96, 101, 220, 828};
	static const uint8_t read_depths[] = {1, 2, 4, 16, 16, 128};
	struct device *device = &host->devices[host->device_count];

	device->host = host;
	device->ports = first_port;
	device->max_inline = inline_limits[next_random(random) % ARRAY_SIZE(inline_limits)];
	if (host->plan->inline_limit != ANY_INLINE_LIMIT)
		device->max_inline = (uint32_t)host->plan->inline_limit;
	device->max_reads_started = read_depths[next_random(random) % ARRAY_SIZE(read_depths)];
	device->max_reads_served = read_depths[next_random(random) % ARRAY_SIZE(read_depths)];
	if (host->plan->read_depth)
		device->max_reads_started = device->max_reads_served = host->plan->read_depth;
	device->completion_vectors = 1 + (int)(next_random(random) % 3);
	device->verbs.node_type = IBV_NODE_CA;
	device->verbs.transport_type = IBV_TRANSPORT_IB;
	snprintf(device->verbs.name, sizeof(device->verbs.name), "model%u", host->device_count++);
	list_init(&device->contexts);
}

void machine_build(struct host *host, unsigned machine, uint64_t random)
{
	host->plan = &fabric->profile.machines[machine < MAX_MODEL_MACHINES ? machine : 0];
	for (unsigned index = 0; index < host->plan->port_count; index++) {
		struct port *port = &host->ports[index];

		port->plan = &host->plan->ports[index];
		if (!index || !port->plan->shares_card)
			add_device(host, port, &random);
		port->device = &host->devices[host->device_count - 1];
		port->number = ++port->device->port_count;
		port->machine = machine;
		port->index = index;
		address_port(port, &random);
	}
}

unsigned planned_machine(const struct port *port)
{
	return port->machine < MAX_MODEL_MACHINES ? port->machine : 0;
}

unsigned port_mtu(const struct port *port)
{
	return port->plan->mtu ? port->plan->mtu : 1024;
}

unsigned pkey_count(const struct port *port)
{
	return port->plan->is_infiniband ? PKEY_TABLE_LENGTH : 1;
}

uint16_t interface_pkey(const struct port *port)
{
	return FULL_MEMBER |
	       (port->plan->ipoib_partition ? port->plan->ipoib_partition : port->pkeys[0]);
}

const struct port *port_of(const struct ibv_context *verbs, unsigned number)
{
	const struct device *device = container_of(verbs->device, struct device, verbs);

	return number && number <= device->port_count ? &device->ports[number - 1] : NULL;
}

const struct port *port_at(const struct host *host, const struct sockaddr *address)
{
	const union ibv_gid gid = gid_of_address(address);

	for (const struct port *port = host->ports; port < host->ports + host->plan->port_count;
	     port++)
		if (port->plan->address != NO_ADDRESS && same_gid(&port->ip, &gid))
			return port;
	return NULL;
}

/* ---- Interfaces ----------------------------------------------------------------------------- */

/* IPoIB's hardware addresses are longer than the field for them. */
enum { IPOIB_ADDRESS_BYTES = 20, IPOIB_GID_OFFSET = 4, IPOIB_PKEY_OFFSET = 8, MAC_BYTES = 6 };

union listed_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
	struct sockaddr_ll link;
	uint8_t bytes[offsetof(struct sockaddr_ll, sll_addr) + IPOIB_ADDRESS_BYTES];
};

struct listed_interface {
	struct ifaddrs entry;
	char name[IF_NAMESIZE];
	union listed_address address, mask, broadcast;
};

char *if_indextoname(unsigned int ifindex, char ifname[IF_NAMESIZE])
{
	if (ifindex == LOOPBACK_INTERFACE) {
		snprintf(ifname, IF_NAMESIZE, "lo");
	} else if (ifindex - FIRST_INTERFACE < this_host()->plan->port_count) {
		snprintf(ifname, IF_NAMESIZE, "modelnet%u", (uint8_t)(ifindex - FIRST_INTERFACE));
	} else {
		errno = ENXIO;
		return NULL;
	}
	return ifname;
}

unsigned int if_nametoindex(const char *ifname)
{
	char name[IF_NAMESIZE];

	if (strcmp(ifname, "lo") == 0)
		return LOOPBACK_INTERFACE;
	for (unsigned index = FIRST_INTERFACE; if_indextoname(index, name); index++)
		if (strcmp(ifname, name) == 0)
			return index;
	errno = ENODEV;
	return 0;
}

static void list_interface(struct listed_interface *listed, unsigned index, unsigned flags)
{
	listed->entry = (struct ifaddrs){
		.ifa_name = if_indextoname(index, listed->name),
		.ifa_flags = IFF_UP | flags,
		.ifa_addr = &listed->address.any,
		.ifa_netmask = &listed->mask.any,
	};
}

static void list_ipv4(struct listed_interface *listed, uint32_t address, unsigned host_bits)
{
	listed->address.v4 = (struct sockaddr_in){AF_INET, .sin_addr.s_addr = htonl(address)};
	listed->mask.v4 =
		(struct sockaddr_in){AF_INET, .sin_addr.s_addr = htonl(UINT32_MAX << host_bits)};
}

static unsigned flags_of(const struct port *port)
{
	return IFF_BROADCAST | (port->plan->health == DOWN ? 0 : IFF_RUNNING);
}

static void list_hardware(struct listed_interface *listed, const struct port *port)
{
	const size_t start = offsetof(struct sockaddr_ll, sll_addr);
	const uint16_t pkey = htons(interface_pkey(port));
	bool is_ipoib = port->plan->is_infiniband;

	list_interface(listed, FIRST_INTERFACE + port->index, flags_of(port));
	listed->entry.ifa_netmask = NULL;
	listed->entry.ifa_broadaddr = &listed->broadcast.any;
	listed->address.link =
		(struct sockaddr_ll){.sll_family = AF_PACKET,
				     .sll_ifindex = (int)(FIRST_INTERFACE + port->index),
				     .sll_hatype = is_ipoib ? ARPHRD_INFINIBAND : ARPHRD_ETHER,
				     .sll_halen = is_ipoib ? IPOIB_ADDRESS_BYTES : MAC_BYTES};
	listed->broadcast = listed->address;
	if (!is_ipoib)
		return;
	memcpy(&listed->address.bytes[start + IPOIB_GID_OFFSET], &port->gids[0].gid,
	       sizeof(union ibv_gid));
	memcpy(&listed->broadcast.bytes[start + IPOIB_PKEY_OFFSET], &pkey, sizeof(pkey));
}

static void list_port(struct listed_interface *listed, const struct port *port)
{
	list_interface(listed, FIRST_INTERFACE + port->index, flags_of(port));
	if (port->plan->address == IPV4) {
		list_ipv4(listed, (uint32_t)be64toh(port->ip.global.interface_id), HOST_BITS);
		return;
	}
	listed->address.v6.sin6_family = listed->mask.v6.sin6_family = AF_INET6;
	memcpy(&listed->address.v6.sin6_addr, &port->ip, sizeof(port->ip));
	memset(&listed->mask.v6.sin6_addr, UINT8_MAX, sizeof(port->ip.global.subnet_prefix));
}

int getifaddrs(struct ifaddrs **ifap)
{
	const struct host *host = this_host();
	struct listed_interface *all = calloc(1 + 2 * MAX_MODEL_PORTS, sizeof(*all)), *last = all;

	if (!all)
		return -1;
	list_interface(all, LOOPBACK_INTERFACE, IFF_RUNNING | IFF_LOOPBACK);
	list_ipv4(all, INADDR_LOOPBACK, IN_CLASSA_NSHIFT);
	for (unsigned index = 0; index < host->plan->port_count; index++) {
		if (host->ports[index].plan->address == NO_ADDRESS)
			continue;
		list_port(++last, &host->ports[index]);
		list_hardware(++last, &host->ports[index]);
	}
	for (struct listed_interface *listed = all; listed < last; listed++)
		listed->entry.ifa_next = &listed[1].entry;
	*ifap = &all->entry;
	return 0;
}

void freeifaddrs(struct ifaddrs *ifa)
{
	free(ifa);
}
