/*
 * What decides whether a RoCE packet finds the right port: IPv4's addresses, ARP settings and
 * routes. Routes are asked of the kernel, which alone knows the effect of rules, tables and VRFs.
 * IPv6 needs none of this, since an interface answers only for its own addresses there.
 */
#include "facts.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <stdalign.h>

const char *const ip_setting_names[IP_SETTING_COUNT] = {
	[ARP_IGNORE] = "arp_ignore", [ARP_ANNOUNCE] = "arp_announce", [ARP_FILTER] = "arp_filter",
	[RP_FILTER] = "rp_filter",   [ACCEPT_LOCAL] = "accept_local",
};

bool is_in_subnet(const struct ip_facts *ip, struct in_addr address)
{
	return (uint64_t)ntohl(ip->address.s_addr ^ address.s_addr) >> (32 - ip->prefix) == 0;
}

static bool is_of_port(const struct ip_facts *ip, const struct port_facts *port)
{
	struct in_addr address;

	return port->fabric == FABRIC_ROCE && !strcmp(ip->interface, port->interface) &&
	       inet_pton(AF_INET, port->address, &address) == 1 &&
	       address.s_addr == ip->address.s_addr;
}

const struct ip_facts *ip_of_port(const struct rdma_facts *rdma, const struct port_facts *port)
{
	for (unsigned i = 0; i < rdma->ip_count; i++)
		if (is_of_port(&rdma->ips[i], port))
			return &rdma->ips[i];
	return NULL;
}

/* ---- Routes --------------------------------------------------------------------------------- */

struct route_request {
	struct nlmsghdr header;
	struct rtmsg route;
	struct route_attribute {
		struct rtattr header;
		uint32_t value;
	} interface, source, destination; /* a dump has only the first */
};

struct route {
	unsigned type, scope, interface;
};

static struct route route_in(const struct nlmsghdr *message)
{
	const struct rtmsg *body = NLMSG_DATA(message);
	struct route route = {body->rtm_type, body->rtm_scope, 0};
	int left = RTM_PAYLOAD(message);

	for (const struct rtattr *at = RTM_RTA(body); RTA_OK(at, left); at = RTA_NEXT(at, left))
		if (at->rta_type == RTA_OIF)
			memcpy(&route.interface, RTA_DATA(at), sizeof(route.interface));
	return route;
}

/*
 * The answer to a lookup, or a dump's first route through a gateway. RTN_UNSPEC if there is none.
 */
static struct route receive_route(int fd, bool is_dump)
{
	alignas(struct nlmsghdr) char buffer[32 * KiB];

	for (;;) {
		ssize_t left = recv(fd, buffer, sizeof(buffer), 0);

		if (left <= 0)
			return (struct route){.type = RTN_UNSPEC};
		for (const struct nlmsghdr *message = (void *)buffer; NLMSG_OK(message, left);
		     message = NLMSG_NEXT(message, left)) {
			if (message->nlmsg_type != RTM_NEWROUTE) /* an error, or the end */
				return (struct route){.type = RTN_UNSPEC};

			struct route route = route_in(message);

			if (!is_dump ||
			    (route.type == RTN_UNICAST && route.scope == RT_SCOPE_UNIVERSE))
				return route;
		}
	}
}

static struct route ask_kernel(const struct route_request *request)
{
	int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE), on = 1;
	struct route route = {.type = RTN_UNSPEC};

	/* Has a dump keep to the interface. Before Linux 4.20 any interface's gateway counts. */
	setsockopt(fd, SOL_NETLINK, NETLINK_GET_STRICT_CHK, &on, sizeof(on));
	if (fd >= 0 && send(fd, request, request->header.nlmsg_len, 0) > 0)
		route = receive_route(fd, request->header.nlmsg_flags & NLM_F_DUMP);
	close_fd(&fd);
	return route;
}

static struct route_attribute attribute(unsigned short type, uint32_t value)
{
	return (struct route_attribute){{sizeof(struct route_attribute), type}, value};
}

/* As `ip route get TO from FROM oif INTERFACE`. An interface of 0 is any. */
static struct route look_up(struct in_addr from, struct in_addr to, unsigned interface,
			    unsigned flags)
{
	return ask_kernel(&(struct route_request){
		.header = {sizeof(struct route_request), RTM_GETROUTE,
			   .nlmsg_flags = NLM_F_REQUEST},
		.route = {AF_INET, .rtm_dst_len = 32, .rtm_src_len = 32, .rtm_flags = flags},
		.interface = attribute(RTA_OIF, interface),
		.source = attribute(RTA_SRC, from.s_addr),
		.destination = attribute(RTA_DST, to.s_addr),
	});
}

bool has_route(const struct ip_facts *from, struct in_addr to)
{
	/*
	 * The kernel takes what has no route to be on the link, which is right only in the subnet.
	 */
	return is_in_subnet(from, to) ||
	       look_up(from->address, to, from->index, RTM_F_FIB_MATCH).type == RTN_UNICAST;
}

static bool has_gateway(const struct ip_facts *ip)
{
	const struct route_request dump = {
		.header = {offsetof(struct route_request, source), RTM_GETROUTE,
			   .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
		.route = {.rtm_family = AF_INET},
		.interface = attribute(RTA_OIF, ip->index),
	};

	return ask_kernel(&dump).type == RTN_UNICAST;
}

/* By the route to the nearest address that isn't this host's, or the subnet's broadcast. */
static bool has_own_route(const struct ip_facts *ip)
{
	for (uint32_t step = 1; step <= MAX_IPS; step++) {
		struct in_addr neighbour = {ip->address.s_addr ^ htonl(step)};

		if (!is_in_subnet(ip, neighbour))
			break;

		struct route route = look_up(ip->address, neighbour, ip->vrf, 0);

		if (route.type == RTN_UNICAST)
			return route.interface == ip->index;
	}
	return true;
}

/* ---- Addresses ------------------------------------------------------------------------------ */

static void read_settings(const char *root, const char *interface, int settings[IP_SETTING_COUNT])
{
	for (enum ip_setting i = 0; i < IP_SETTING_COUNT; i++) {
		struct phrase value = read_kernel_file("%s/proc/sys/net/ipv4/conf/%s/%s", root,
						       interface, ip_setting_names[i]);

		settings[i] = (int)strtol(value.text, NULL, 10);
	}
}

/* False unless it is an IPv4 address on an interface that is up and does ARP. */
static bool describe_address(const struct ifaddrs *entry, struct ip_facts *ip)
{
	struct sockaddr_in address, mask;

	if (!entry->ifa_addr || entry->ifa_addr->sa_family != AF_INET ||
	    (entry->ifa_flags & (IFF_UP | IFF_NOARP | IFF_LOOPBACK)) != IFF_UP)
		return false;
	memcpy(&address, entry->ifa_addr, sizeof(address));
	memcpy(&mask, entry->ifa_netmask, sizeof(mask));
	*ip = (struct ip_facts){.address = address.sin_addr,
				.prefix = __builtin_popcount(mask.sin_addr.s_addr)};
	kvi_text_copy(ip->interface, sizeof(ip->interface), entry->ifa_name);
	ip->interface[strcspn(ip->interface, ":")] = '\0'; /* an alias */
	return true;
}

static bool is_a_ports(const struct rdma_facts *rdma, const struct ip_facts *ip)
{
	for (unsigned i = 0; i < rdma->port_count; i++)
		if (is_of_port(ip, &rdma->ports[i]))
			return true;
	return false;
}

/* The first `ports` of rdma->ips are the ports' own. */
static bool is_beside_a_port(const struct rdma_facts *rdma, unsigned ports,
			     const struct ip_facts *ip)
{
	for (unsigned i = 0; i < ports; i++)
		if (strcmp(ip->interface, rdma->ips[i].interface) != 0 &&
		    is_in_subnet(&rdma->ips[i], ip->address))
			return true;
	return false;
}

static void add_ip(const char *root, struct rdma_facts *rdma, struct ip_facts ip)
{
	if (rdma->ip_count == MAX_IPS)
		return;

	/* An interface that has both an address and a master is in a VRF. */
	struct phrase master =
		read_kernel_file("%s/sys/class/net/%s/master/ifindex", root, ip.interface);

	ip.index = if_nametoindex(ip.interface);
	ip.vrf = strtoul(master.text, NULL, 10);
	ip.has_own_route = has_own_route(&ip);
	ip.has_gateway = has_gateway(&ip);
	read_settings(root, ip.interface, ip.settings);
	rdma->ips[rdma->ip_count++] = ip;
}

void gather_ips(const char *root, struct rdma_facts *rdma)
{
	struct ifaddrs *all;
	struct ip_facts ip;

	rdma->ip_count = 0;
	read_settings(root, "all", rdma->all_settings);
	if (getifaddrs(&all) < 0) /* gather_host reports that */
		return;
	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
		if (describe_address(entry, &ip) && is_a_ports(rdma, &ip))
			add_ip(root, rdma, ip);

	unsigned ports = rdma->ip_count;

	for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
		if (describe_address(entry, &ip) && !is_a_ports(rdma, &ip) &&
		    is_beside_a_port(rdma, ports, &ip))
			add_ip(root, rdma, ip);
	freeifaddrs(all);
}
