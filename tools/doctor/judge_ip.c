/*
 * ARP and routes on a host with several RoCE ports. Linux takes an address to be the host's, so by
 * default any interface answers for it. A card takes only what is sent to its own GID, so a peer
 * that has learnt another port's MAC address sends into nothing. InfiniBand links use no ARP.
 */
#include "judge.h"

#include <arpa/inet.h>

enum { STRICT = 1, LOOSE = 2 }; /* rp_filter */

/* With these, ports work whatever the routes. */
static const int advised[IP_SETTING_COUNT] = {
	[ARP_IGNORE] = 1,    [ARP_ANNOUNCE] = 2, [ARP_FILTER] = 0,
	[RP_FILTER] = LOOSE, [ACCEPT_LOCAL] = 1,
};

/* Some of rdma_facts.ips. */
struct ip_set {
	bool has[MAX_IPS];
	unsigned count;
};

struct list_text {
	char text[JSON_TEXT_MAX - 200];
};

static void add_to_set(struct ip_set *set, const struct rdma_facts *rdma, const struct ip_facts *ip)
{
	/* An interface with two addresses is named once. */
	for (unsigned i = 0; i < rdma->ip_count; i++)
		if (set->has[i] && !strcmp(rdma->ips[i].interface, ip->interface))
			return;
	set->has[ip - rdma->ips] = true;
	set->count++;
}

/* "eth0, eth1 and eth2" */
static struct phrase names_of(const struct rdma_facts *rdma, const struct ip_set *set)
{
	enum { SHOWN = 8 };
	struct phrase names = {""};

	for (unsigned i = 0, seen = 0; i < rdma->ip_count && seen <= SHOWN; i++) {
		if (!set->has[i])
			continue;

		bool is_last = ++seen == set->count || seen > SHOWN;

		kvi_text_append(names.text, sizeof(names.text), "%s%s",
				seen == 1 ? "" : (is_last ? " and " : ", "),
				seen > SHOWN ? "more" : rdma->ips[i].interface);
	}
	return names;
}

/* The kernel takes the larger of the interface's value and that of `all`; for a switch, either. */
static int in_effect(const struct rdma_facts *rdma, const struct ip_facts *ip,
		     enum ip_setting which)
{
	int own = ip->settings[which], all = rdma->all_settings[which];

	if (which == ARP_FILTER || which == ACCEPT_LOCAL)
		return own || all;
	return own > all ? own : all;
}

/* Adds it only if it fits whole. The doctor's next run then names what was left out. */
static void add_assignment(struct list_text *list, const char *interface, enum ip_setting which)
{
	struct phrase name = phrase_of("%s", interface);

	for (char *dot; (dot = strchr(name.text, '.'));) /* as sysctl spells a VLAN */
		*dot = '/';

	struct phrase word = phrase_of(" net.ipv4.conf.%s.%s=%d", name.text,
				       ip_setting_names[which], advised[which]);

	if (strlen(list->text) + strlen(word.text) < sizeof(list->text))
		kvi_text_append(list->text, sizeof(list->text), "%s", word.text);
}

/* Adds what makes the advised value take effect on those interfaces, and no more. */
static void add_assignments(struct list_text *list, const struct rdma_facts *rdma,
			    const struct ip_set *set, enum ip_setting which)
{
	if (set->count && rdma->all_settings[which] > advised[which])
		add_assignment(list, "all", which);
	for (unsigned i = 0; i < rdma->ip_count; i++)
		if (set->has[i] && rdma->ips[i].settings[which] != advised[which])
			add_assignment(list, rdma->ips[i].interface, which);
}

static void advise_sysctl(struct report *report, const char *condition,
			  const struct list_text *list)
{
	report_remedy(report,
		      "%s`sysctl -w%s`, and keep that in /etc/sysctl.d. Then `ip neigh flush all` "
		      "on every host",
		      condition, list->text);
}

static void advise_setting(struct report *report, const char *condition,
			   const struct rdma_facts *rdma, const struct ip_set *set,
			   enum ip_setting which)
{
	struct list_text list = {""};

	add_assignments(&list, rdma, set, which);
	advise_sysctl(report, condition, &list);
}

/* Whether it drops an ARP request unless the route back to the sender leaves by it. */
static bool checks_way_back(const struct rdma_facts *rdma, const struct ip_facts *ip)
{
	return in_effect(rdma, ip, ARP_FILTER) || in_effect(rdma, ip, RP_FILTER) == STRICT;
}

static bool ignores_others(const struct rdma_facts *rdma, const struct ip_facts *ip)
{
	int ignore = in_effect(rdma, ip, ARP_IGNORE);

	return ignore == 1 || ignore == 2 || ignore == 8;
}

/* Checking the way back does as well as arp_ignore, but only if each has a route of its own. */
static bool answers_for(const struct rdma_facts *rdma, const struct ip_facts *other,
			const struct ip_facts *port)
{
	return !ignores_others(rdma, other) &&
	       !(port->has_own_route && other->has_own_route && checks_way_back(rdma, other));
}

struct arp_faults {
	unsigned pairs;            /* of a port and another interface, which could be confused */
	struct ip_set answer;      /* for a port of their own subnet */
	struct ip_set answer_afar; /* for a port of another */
	struct ip_set announce;    /* a port's address as their own */
	struct ip_set strict, filtered; /* ports that drop requests for their own address */

	/*
	 * Ports that drop those of the host's other ports, and for each setting, those to change.
	 */
	struct ip_set refuse_own, change[IP_SETTING_COUNT];
};

static bool is_used_port(const struct rdma_facts *rdma, const struct ip_facts *ip)
{
	for (unsigned i = 0; i < rdma->port_count; i++)
		if (is_in_use(&rdma->ports[i]) && ip_of_port(rdma, &rdma->ports[i]) == ip)
			return true;
	return false;
}

/* The way back to an address of this host is loopback, so any check of it drops the request. */
static void examine_own_requests(const struct rdma_facts *rdma, const struct ip_facts *port,
				 struct arp_faults *faults)
{
	const bool to_change[IP_SETTING_COUNT] = {
		[ACCEPT_LOCAL] = !in_effect(rdma, port, ACCEPT_LOCAL),
		[RP_FILTER] = in_effect(rdma, port, RP_FILTER) == STRICT,
		[ARP_FILTER] = in_effect(rdma, port, ARP_FILTER),
		[ARP_IGNORE] = checks_way_back(rdma, port) && !ignores_others(rdma, port),
	};

	for (enum ip_setting which = 0; which < IP_SETTING_COUNT; which++) {
		if (!to_change[which])
			continue;
		add_to_set(&faults->change[which], rdma, port);
		add_to_set(&faults->refuse_own, rdma, port);
	}
}

static void examine_pair(const struct rdma_facts *rdma, const struct ip_facts *port,
			 const struct ip_facts *other, struct arp_faults *faults)
{
	bool together = is_in_subnet(port, other->address);

	if (!together && !is_used_port(rdma, other))
		return;
	faults->pairs++;
	if (answers_for(rdma, other, port))
		add_to_set(together ? &faults->answer : &faults->answer_afar, rdma, other);
	if (!together)
		return;
	/* TCP from the port's address then leaves by another interface, which asks in its name. */
	if (!port->has_own_route && in_effect(rdma, other, ARP_ANNOUNCE) != 2)
		add_to_set(&faults->announce, rdma, other);
	if (is_used_port(rdma, other))
		examine_own_requests(rdma, port, faults);
}

static void find_arp_faults(const struct rdma_facts *rdma, struct arp_faults *faults)
{
	const struct ip_facts *end = rdma->ips + rdma->ip_count;

	for (const struct ip_facts *port = rdma->ips; port < end; port++) {
		if (!is_used_port(rdma, port))
			continue;
		for (const struct ip_facts *other = rdma->ips; other < end; other++)
			if (other->index != port->index && other->vrf == port->vrf)
				examine_pair(rdma, port, other, faults);
		if (!port->has_own_route && in_effect(rdma, port, RP_FILTER) == STRICT)
			add_to_set(&faults->strict, rdma, port);
		if (!port->has_own_route && in_effect(rdma, port, ARP_FILTER))
			add_to_set(&faults->filtered, rdma, port);
	}
}

static void report_deaf(struct report *report, const struct rdma_facts *rdma,
			const struct ip_set *ports, enum ip_setting cause)
{
	if (!ports->count)
		return;
	report_add(report, GRADE_WARNING, "arp",
		   "%s is 1, and the route back to the subnet leaves by another interface, so "
		   "ARP requests go unanswered on %s, and links there fail",
		   ip_setting_names[cause], names_of(rdma, ports).text);
	advise_setting(report, "", rdma, ports, cause);
}

static void report_own_ports(struct report *report, const struct rdma_facts *rdma,
			     const struct arp_faults *faults)
{
	const struct ip_set *ports = &faults->refuse_own;
	struct list_text list = {""};

	if (!ports->count)
		return;
	report_add(report, GRADE_NOTE, "arp",
		   "ARP requests from this host's other ports are dropped on %s, so no link can "
		   "join two of its ports. Only processes that can't use shm and have different "
		   "devices need one",
		   names_of(rdma, ports).text);
	for (enum ip_setting which = 0; which < IP_SETTING_COUNT; which++)
		add_assignments(&list, rdma, &faults->change[which], which);
	advise_sysctl(report, "", &list);
}

void judge_arp(struct report *report, const struct rdma_facts *rdma)
{
	struct arp_faults faults = {0};

	find_arp_faults(rdma, &faults);
	if (faults.answer.count) {
		report_add(report, GRADE_WARNING, "arp",
			   "%s may answer ARP requests for another port in the same subnet, so "
			   "peers send to the wrong port, and links fail",
			   names_of(rdma, &faults.answer).text);
		advise_setting(report, "", rdma, &faults.answer, ARP_IGNORE);
	}
	if (faults.announce.count) {
		report_add(report, GRADE_WARNING, "arp",
			   "%s may send ARP requests with another port's address, from which "
			   "peers learn the wrong port",
			   names_of(rdma, &faults.announce).text);
		advise_setting(report, "", rdma, &faults.announce, ARP_ANNOUNCE);
	}
	report_deaf(report, rdma, &faults.strict, RP_FILTER);
	report_deaf(report, rdma, &faults.filtered, ARP_FILTER);
	if (faults.answer_afar.count) {
		report_add(report, GRADE_NOTE, "arp",
			   "%s would answer ARP requests for a port in another subnet",
			   names_of(rdma, &faults.answer_afar).text);
		advise_setting(report, "if the subnets share a switch without VLANs, ", rdma,
			       &faults.answer_afar, ARP_IGNORE);
	}
	if (faults.pairs && !faults.answer.count && !faults.announce.count &&
	    !faults.strict.count && !faults.filtered.count && !faults.answer_afar.count)
		report_add(report, GRADE_OK, "arp", "each RoCE port alone answers for its address");
	report_own_ports(report, rdma, &faults);
}

/* ---- Routes --------------------------------------------------------------------------------- */

/* The subnet's address plus `offset`. */
static struct phrase address_in_subnet(const struct ip_facts *ip, uint32_t offset)
{
	uint32_t mask = (uint32_t)(UINT64_MAX << (32 - ip->prefix));
	struct in_addr address = {htonl((ntohl(ip->address.s_addr) & mask) + offset)};
	struct phrase phrase;

	inet_ntop(AF_INET, &address, phrase.text, sizeof(phrase.text));
	return phrase;
}

static struct phrase subnet_of(const struct ip_facts *ip)
{
	return phrase_of("%s/%u", address_in_subnet(ip, 0).text, ip->prefix);
}

/* A table for the port's address alone, so that no other traffic changes its way. */
static void advise_route(struct report *report, const char *condition,
			 const struct port_facts *port, const struct ip_facts *ip)
{
	unsigned table = 1000 + ip->index, host = ntohl(ip->address.s_addr) & 3;
	struct phrase gateway = {"GATEWAY"};

	/* A subnet for two leaves no doubt. */
	if (ip->prefix == 31)
		gateway = address_in_subnet(ip, (host & 1) ^ 1);
	else if (ip->prefix == 30)
		gateway = address_in_subnet(ip, host ^ 3);
	if (ip->vrf) {
		report_remedy(report, "%sadd a route through %s to the table of %s's VRF",
			      condition, gateway.text, ip->interface);
		return;
	}
	report_remedy(report,
		      "%s`ip route replace %s dev %s table %u`, "
		      "`ip route replace default via %s dev %s table %u` and "
		      "`ip rule add from %s table %u`",
		      condition, subnet_of(ip).text, ip->interface, table, gateway.text,
		      ip->interface, table, port->address, table);
}

void report_no_route(struct report *report, const struct rdma_facts *rdma,
		     const struct port_facts *port, struct in_addr peer)
{
	const struct ip_facts *ip = ip_of_port(rdma, port);
	char text[INET_ADDRSTRLEN];

	report_add(report, GRADE_WARNING, "route",
		   "%s, at %s on %s, has no route to any other host's port, such as %s",
		   port_name(port).text, port->address, ip->interface,
		   inet_ntop(AF_INET, &peer, text, sizeof(text)));
	advise_route(report, "leave it out of the device option; or, if the rails are routed, ",
		     port, ip);
}

/* A link's packets leave by its own port or not at all, so no other port's route helps. */
void judge_routes(struct report *report, const struct rdma_facts *rdma)
{
	const struct port_facts *end = rdma->ports + rdma->port_count;
	unsigned ports = 0, routed = 0;

	for (const struct port_facts *port = rdma->ports; port < end; port++) {
		const struct ip_facts *ip = is_in_use(port) ? ip_of_port(rdma, port) : NULL;

		ports += ip != NULL;
		routed += ip && ip->has_gateway;
	}
	if (ports > 1 && routed == ports)
		report_add(report, GRADE_OK, "route", "each RoCE port has a gateway of its own");
	for (const struct port_facts *port = rdma->ports; ports > 1 && port < end; port++) {
		const struct ip_facts *ip = is_in_use(port) ? ip_of_port(rdma, port) : NULL;

		/*
		 * Only -H knows where the peers are. These are signs that they are beyond a router.
		 */
		if (!ip || ip->has_gateway || (!routed && ip->prefix < 30))
			continue;
		report_add(report, routed > 1 ? GRADE_WARNING : GRADE_NOTE, "route",
			   "%s reaches only %s, since no route through a gateway leaves by %s",
			   port_name(port).text, subnet_of(ip).text, ip->interface);
		advise_route(report, "if other hosts' ports are in other subnets, ", port, ip);
	}
}
