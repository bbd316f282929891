#include "link/pairing.h"

#include "base/clock.h"

/* The time-outs of ARP, of a path query and of the probe differ in status, but all are slow. */
#define SLOW_FAILURE (1 * SECOND)
/* A long job's later links find a fabric that has been mended. */
#define MEMORY (600 * SECOND)
enum { TRIES = 2 }; /* of one pair */

/* What counts against a pair, from the least. */
enum {
	UNTRIED = 1 << 0,    /* it isn't known as the way round a failure */
	FAR = 1 << 1,        /* from our CPUs */
	OTHER_NAME = 1 << 2, /* hosts are cabled alike, which counts once something has timed out */
	UNAFFORDABLE = 1 << 3, /* one port too many */
	DETOUR = 1 << 4,       /* three bits of enum detour */
	SPARE = 1 << 7,        /* at either end */
	SUSPECT = 1 << 8,      /* two bits: one port, or both */
};

enum detour {
	SAME_PORT,     /* both ends are on this host, and two of its ports may have no route */
	DIRECT,        /* to the port that the peer prefers, on one subnet or rail */
	ROUTED,        /* to that port, from a host that can't do without routers anyway */
	DIVERTED,      /* to another port, on one subnet or rail */
	MAYBE_ROUTED,  /* to the preferred port, from a host that shows no sign of routers */
	DIVERTED_AFAR, /* to another port, on another subnet */
};

struct hosts {
	const struct link_devices *devices;
	const struct link_port *ports;
	unsigned port_count;
	bool meet_in_use; /* two ports that aren't spare share a subnet or a rail */
};

static const struct link_port *own_port(const struct hosts *hosts, unsigned own)
{
	return &hosts->devices->items[own].offered;
}

/* ---- How near two ports are ----------------------------------------------------------------- */

static unsigned common_bits(const struct ip *a, const struct ip *b)
{
	unsigned bits = 0;

	while (bits < 8 * GID_BYTES &&
	       !((a->bytes[bits / 8] ^ b->bytes[bits / 8]) & 0x80 >> bits % 8))
		bits++;
	return bits;
}

struct nearness {
	const struct port_address *own, *peer; /* NULL if they have no family in common */
	bool on_subnet;
	unsigned bits;
};

/* Of their addresses, the peer's first that is on a subnet of ours, and else its first at all. */
static struct nearness measure(const struct link_port *own, const struct link_port *peer)
{
	struct nearness best = {0};

	if (own->layer != peer->layer)
		return best;
	for (unsigned p = 0; p < peer->address_count && !best.on_subnet; p++) {
		for (unsigned o = 0; o < own->address_count && !best.on_subnet; o++) {
			const struct port_address *from = &own->addresses[o];
			const struct port_address *to = &peer->addresses[p];
			unsigned bits = common_bits(&from->ip, &to->ip);
			bool on_subnet = bits >= from->prefix_bits;

			if (ip_is_v4(&from->ip) == ip_is_v4(&to->ip) &&
			    (!best.own || on_subnet || (best.peer == to && bits > best.bits)))
				best = (struct nearness){from, to, on_subnet, bits};
		}
	}
	if (!best.own && own->layer == LINK_LAYER_INFINIBAND)
		best.on_subnet = own->manager_lid == peer->manager_lid &&
				 gids_share_subnet(own->gid, peer->gid);
	return best;
}

/*
 * Routed rails have no subnet in common, but are commonly numbered by rail. Addresses show that
 * only if each of the two is nearer to the other than to any other port of that host.
 */
static bool share_a_rail(const struct hosts *hosts, unsigned own, unsigned peer, unsigned bits)
{
	for (unsigned i = 0; i < hosts->devices->count; i++)
		if (i != own && measure(own_port(hosts, i), &hosts->ports[peer]).bits >= bits)
			return false;
	for (unsigned i = 0; i < hosts->port_count; i++)
		if (i != peer && measure(own_port(hosts, own), &hosts->ports[i]).bits >= bits)
			return false;
	return hosts->devices->count > 1;
}

static bool meet(const struct hosts *hosts, unsigned own, unsigned peer)
{
	struct nearness nearness = measure(own_port(hosts, own), &hosts->ports[peer]);

	return nearness.on_subnet || share_a_rail(hosts, own, peer, nearness.bits);
}

static bool meet_in_use(const struct hosts *hosts)
{
	for (unsigned own = 0; own < hosts->devices->in_use; own++)
		for (unsigned peer = 0; peer < hosts->port_count; peer++)
			if (!hosts->ports[peer].spare && meet(hosts, own, peer))
				return true;
	return false;
}

/* A spare port is the plain way to a host whose best network it is, such as one for storage. */
static bool is_last_resort(const struct hosts *hosts, unsigned own, unsigned peer)
{
	unsigned spares = own_port(hosts, own)->spare + (hosts->ports[peer].spare != 0);

	return spares == 2 || (spares && (hosts->meet_in_use || !meet(hosts, own, peer)));
}

static bool needs_routers(const struct hosts *hosts)
{
	for (unsigned own = 0; own < hosts->devices->in_use; own++) {
		bool on_subnet = false;

		for (unsigned peer = 0; peer < hosts->port_count; peer++)
			on_subnet |= measure(own_port(hosts, own), &hosts->ports[peer]).on_subnet;
		if (!on_subnet)
			return true;
	}
	return false;
}

static enum detour detour_of(const struct hosts *hosts, unsigned own, unsigned peer)
{
	if (!peer && memcmp(own_port(hosts, own)->gid, hosts->ports[0].gid, GID_BYTES) == 0)
		return SAME_PORT;
	if (meet(hosts, own, peer))
		return peer ? DIVERTED : DIRECT;
	if (peer)
		return DIVERTED_AFAR;
	return needs_routers(hosts) ? ROUTED : MAYBE_ROUTED;
}

/* ---- What has failed ------------------------------------------------------------------------ */

static unsigned timeouts_kept(const struct pairing *pairing)
{
	return min_u64(pairing->timeout_count, TIMEOUTS_KEPT);
}

static bool is_of_peer(const struct pair_timeout *timeout, const uint8_t gid[GID_BYTES])
{
	return memcmp(timeout->peer, gid, GID_BYTES) == 0;
}

static bool is_used_up(const struct pairing *pairing, unsigned own, unsigned peer,
		       const struct link_port *port)
{
	unsigned timeouts = 0;

	for (unsigned i = 0; i < pairing->attempt_count; i++)
		if (pairing->attempts[i].own == own && pairing->attempts[i].peer == peer)
			return true;
	for (unsigned i = 0; i < timeouts_kept(pairing); i++)
		timeouts += pairing->timeouts[i].own == own &&
			    is_of_peer(&pairing->timeouts[i], port->gid);
	return timeouts >= TRIES;
}

/* Of the link that is being made. These count even if they failed at once, as a port that is down
 * does. */
static void suspect_by_attempts(const struct pairing *pairing, unsigned own, unsigned peer,
				bool *own_is_suspect, bool *peer_is_suspect)
{
	uint32_t partners_of_own = 0, partners_of_peer = 0;

	for (unsigned i = 0; i < pairing->attempt_count; i++) {
		const struct port_pair *failed = &pairing->attempts[i];

		partners_of_own |= (uint32_t)(failed->own == own) << failed->peer;
		partners_of_peer |= (uint32_t)(failed->peer == peer) << failed->own;
	}
	*own_is_suspect = __builtin_popcount(partners_of_own) > 1;
	*peer_is_suspect = __builtin_popcount(partners_of_peer) > 1;
}

/* One failure doesn't say which end is at fault. A port is suspect after two partners. */
static unsigned count_suspects(const struct pairing *pairing, unsigned own, unsigned peer,
			       const struct link_port *port)
{
	const struct pair_timeout *first_of_own = NULL, *first_of_peer = NULL;
	bool own_is_suspect, peer_is_suspect;

	suspect_by_attempts(pairing, own, peer, &own_is_suspect, &peer_is_suspect);
	for (unsigned i = 0; i < timeouts_kept(pairing); i++) {
		const struct pair_timeout *timeout = &pairing->timeouts[i];

		if (timeout->own == own && !(pairing->have_worked >> own & 1)) {
			first_of_own = first_of_own ? first_of_own : timeout;
			own_is_suspect |= !is_of_peer(timeout, first_of_own->peer);
		}
		if (is_of_peer(timeout, port->gid) && !timeout->peer_has_worked) {
			first_of_peer = first_of_peer ? first_of_peer : timeout;
			peer_is_suspect |= timeout->own != first_of_peer->own;
		}
	}
	return own_is_suspect + peer_is_suspect;
}

/* ---- The choice ----------------------------------------------------------------------------- */

enum { IMPOSSIBLE = UINT16_MAX, USED_UP = IMPOSSIBLE - 1 };

static bool is_way_round(const struct pairing *pairing, const struct hosts *hosts, unsigned own,
			 unsigned peer)
{
	for (unsigned i = 0; i < min_u64(pairing->way_count, WAYS_KEPT); i++) {
		const struct way_round *way = &pairing->ways[i];

		if (way->own == own &&
		    memcmp(way->preferred, hosts->ports[0].gid, GID_BYTES) == 0 &&
		    memcmp(way->peer, hosts->ports[peer].gid, GID_BYTES) == 0)
			return true;
	}
	return false;
}

static bool has_all_its_ports(const struct pairing *pairing)
{
	return (unsigned)__builtin_popcount(pairing->have_worked) >= pairing->limits.most_ports;
}

static unsigned cost_of(const struct pairing *pairing, const struct hosts *hosts, unsigned own,
			unsigned peer)
{
	const struct link_device *device = &hosts->devices->items[own];
	const struct link_port *port = &hosts->ports[peer];
	struct nearness nearness = measure(&device->offered, port);

	if (device->offered.layer != port->layer ||
	    (port->layer == LINK_LAYER_ETHERNET && !nearness.own))
		return IMPOSSIBLE;
	if (is_used_up(pairing, own, peer, port))
		return USED_UP;
	if (is_way_round(pairing, hosts, own, peer))
		return 0;

	bool is_last = pairing->attempt_count == MAX_ATTEMPTS - 1;
	bool has_other_name = pairing->timeout_count &&
			      hosts->port_count == hosts->devices->count &&
			      strcmp(device->offered.name, port->name) != 0;
	bool is_one_more = has_all_its_ports(pairing) && !(pairing->have_worked >> own & 1);

	return SUSPECT * count_suspects(pairing, own, peer, port) +
	       SPARE * (is_last_resort(hosts, own, peer) != is_last) +
	       DETOUR * detour_of(hosts, own, peer) + UNAFFORDABLE * is_one_more +
	       OTHER_NAME * has_other_name + FAR * device->far + UNTRIED;
}

/* Workers that can afford only some of the ports each take their own. */
static unsigned turn_of(const struct pairing *pairing, const struct hosts *hosts)
{
	const struct pairing_limits *limits = &pairing->limits;

	if (limits->most_ports >= hosts->devices->in_use || has_all_its_ports(pairing))
		return pairing->turn;
	return limits->place * limits->most_ports + __builtin_popcount(pairing->have_worked);
}

static const char *describe(const struct link_port *port)
{
	if (port->layer == LINK_LAYER_INFINIBAND)
		return "InfiniBand";
	return ip_is_v4(&port->addresses[0].ip) ? "RoCE with IPv4" : "RoCE with IPv6";
}

/* Returns the least cost, and among the pairs that have it gives the one whose turn it is. */
static unsigned find_best(const struct pairing *pairing, const struct hosts *hosts,
			  struct port_pair *pair, unsigned *choices)
{
	uint32_t megabits[MAX_DEVICES * MAX_DEVICES] = {0};
	unsigned costs[MAX_DEVICES * MAX_DEVICES] = {0}, least = IMPOSSIBLE;
	unsigned own_count = hosts->devices->count, count = own_count * hosts->port_count;

	for (unsigned i = 0; i < count; i++) {
		costs[i] = cost_of(pairing, hosts, i % own_count, i / own_count);
		least = min_u64(least, costs[i]);
		*choices += costs[i] < USED_UP;
	}
	if (least >= USED_UP)
		return least;
	for (unsigned i = 0; i < count; i++)
		if (costs[i] == least)
			megabits[i] = link_device_speed(&hosts->devices->items[i % own_count]);

	unsigned best = kvi_take_turn(megabits, count, turn_of(pairing, hosts));

	*pair = (struct port_pair){.own = best % own_count, .peer = best / own_count};

	struct nearness nearness = measure(own_port(hosts, pair->own), &hosts->ports[pair->peer]);

	if (nearness.own) {
		pair->own_ip = nearness.own->ip;
		pair->peer_ip = nearness.peer->ip;
		pair->partition = nearness.own->partition;
		pair->roce_version =
			min_u64(nearness.own->roce_version, nearness.peer->roce_version);
	}
	return least;
}

const struct port_pair *kvi_pairing_choose(struct pairing *pairing,
					   const struct link_devices *devices,
					   const struct link_port *ports, unsigned port_count)
{
	struct hosts hosts = {devices, ports, port_count, false};

	hosts.meet_in_use = meet_in_use(&hosts);

	struct port_pair *pair = &pairing->attempts[pairing->attempt_count];
	unsigned choices = 0, cost = find_best(pairing, &hosts, pair, &choices);

	/* A first failure may be a lost packet or a busy subnet manager. */
	if (pairing->attempt_count == 1 && pairing->attempts[0].peer < port_count) {
		*pair = pairing->attempts[0];
		pairing->has_another = choices > 0;
	} else if (cost == IMPOSSIBLE) {
		kvi_error_set("its port %s is %s, and ours, %s, is %s; name ports of one fabric in "
			      "`device` or `interface`",
			      ports[0].name, describe(&ports[0]), own_port(&hosts, 0)->name,
			      describe(own_port(&hosts, 0)));
		return NULL;
	} else if (cost == USED_UP) {
		kvi_error_set("every way to its port %s has timed out before", ports[0].name);
		return NULL;
	} else {
		pairing->has_another = !pairing->attempt_count || choices > 1;
	}
	pairing->attempt_count++;
	pairing->is_attempting = true;
	memcpy(pairing->preferred, ports[0].gid, GID_BYTES);
	memcpy(pairing->peer, ports[pair->peer].gid, GID_BYTES);
	return pair;
}

static bool has_forgotten(const struct pairing *pairing, uint64_t now)
{
	return pairing->timeout_count && now - pairing->last_timeout > MEMORY;
}

void kvi_pairing_begin(struct pairing *pairing, unsigned turn, uint64_t now)
{
	if (has_forgotten(pairing, now))
		*pairing = (struct pairing){.limits = pairing->limits};
	pairing->turn = turn;
	pairing->attempt_count = 0;
	pairing->is_attempting = pairing->has_timed_out = false;
}

void kvi_pairing_succeeded(struct pairing *pairing)
{
	if (!pairing->is_attempting)
		return;

	unsigned own = pairing->attempts[pairing->attempt_count - 1].own;

	pairing->have_worked |= 1U << own;
	if (pairing->attempt_count > TRIES) {
		struct way_round *way = &pairing->ways[pairing->way_count++ % WAYS_KEPT];

		way->own = (uint8_t)own;
		memcpy(way->preferred, pairing->preferred, GID_BYTES);
		memcpy(way->peer, pairing->peer, GID_BYTES);
	}
	for (unsigned i = 0; i < timeouts_kept(pairing); i++)
		pairing->timeouts[i].peer_has_worked |=
			is_of_peer(&pairing->timeouts[i], pairing->peer);
}

bool kvi_pairing_failed(struct pairing *pairing, uint64_t took, uint64_t now)
{
	bool chose = pairing->is_attempting;

	pairing->is_attempting = false;
	if (chose && took >= SLOW_FAILURE) {
		struct pair_timeout *timeout =
			&pairing->timeouts[pairing->timeout_count++ % TIMEOUTS_KEPT];

		*timeout = (struct pair_timeout){
			.own = (uint8_t)pairing->attempts[pairing->attempt_count - 1].own};
		memcpy(timeout->peer, pairing->peer, GID_BYTES);
		pairing->lost += took;
		pairing->last_timeout = now;
		pairing->has_timed_out = true;
	}
	if (chose && pairing->has_another && pairing->attempt_count < MAX_ATTEMPTS &&
	    pairing->lost < pairing->limits.patience)
		return true;
	pairing->links_given_up += pairing->has_timed_out;
	return false;
}

/* Where some links have worked, the others still get one attempt each for as long again. */
bool kvi_pairing_is_hopeless(const struct pairing *pairing, uint64_t now)
{
	if (!pairing->timeout_count || has_forgotten(pairing, now))
		return false;
	if (pairing->have_worked)
		return pairing->lost >= 2 * pairing->limits.patience;
	return pairing->links_given_up >= 2 || pairing->lost >= pairing->limits.patience;
}
