/* What the two ends of an RDMA link tell each other on its socket, to connect their queue pairs. */
#pragma once

#include "wire/wire.h"

enum link_layer { LINK_LAYER_INFINIBAND = 1, LINK_LAYER_ETHERNET };
enum { GID_BYTES = 16, GUID_BYTES = 8, MAX_PORT_ADDRESSES = 8, MAX_PORTS_OFFERED = 16 };

/* IPv4 is ::ffff:a.b.c.d, as in a RoCE GID. All zeros stands for no address. */
struct ip {
	uint8_t bytes[GID_BYTES];
};

struct port_address {
	struct ip ip;
	uint8_t prefix_bits;  /* of the 128 */
	uint8_t roce_version; /* the highest that it has a GID for; 0 on InfiniBand */
	uint16_t partition;   /* of its IPoIB interface */
};

/* Enough of a port for a peer to choose among them. */
struct link_port {
	char name[40];          /* "mlx5_0:1" */
	uint8_t gid[GID_BYTES]; /* on RoCE, one of its addresses */
	uint16_t manager_lid;   /* tells InfiniBand subnets that kept the default prefix apart */
	uint8_t layer;          /* enum link_layer */
	uint8_t spare;          /* slow, or of the host's lesser link layer: a last resort */
	uint32_t address_count; /* 0 on InfiniBand without IPoIB */
	struct port_address addresses[MAX_PORT_ADDRESSES];
};
WIRE_SIZE(struct link_port, 224);

/* What both directions have in common. The worker proposes it, and the lane settles it. */
struct link_path {
	uint16_t partition;
	uint8_t mtu; /* enum ibv_mtu */
	uint8_t service_level, traffic_class;
	uint8_t roce_version;
	uint8_t global; /* packets have a global route header */
	uint8_t reserved;
};

/* One end's half of the connection. The worker sends its own, and the lane answers with its own. */
struct link_half {
	int32_t status; /* 0, or `reason` says why the lane can't */
	uint32_t port;  /* the lane's, by its place in the welcome */
	struct link_path path;
	struct ip ip, peer_ip;
	uint8_t gid[GID_BYTES];
	uint64_t ring_address;
	uint32_t ring_rkey, qp_number, psn;
	uint32_t ece_vendor, ece_options; /* the card's own additions to a connection, or zeros */
	uint16_t lid;
	uint8_t reads_sent, reads_served; /* the most at a time */
	char reason[REASON_MAX];
};
WIRE_SIZE(struct link_half, 736);

/* Makes a peer's description fit to use. False if it makes no sense. */
bool kvi_link_port_check(struct link_port *port);

static inline bool ip_equal(const struct ip *a, const struct ip *b)
{
	return memcmp(a, b, sizeof(*a)) == 0;
}

static inline bool ip_is_none(const struct ip *ip)
{
	return ip_equal(ip, &(struct ip){{0}});
}

static inline bool ip_is_v4(const struct ip *ip)
{
	return memcmp(ip, &(struct ip){{[10] = 0xff, 0xff}}, 12) == 0;
}

/* Bytes 4 and 5 are no part of the prefix: they may be a LID that crosses routers. */
static inline bool gids_share_subnet(const uint8_t a[GID_BYTES], const uint8_t b[GID_BYTES])
{
	return memcmp(a, b, 4) == 0 && memcmp(a + 6, b + 6, 2) == 0;
}

static inline uint16_t gid_floating_lid(const uint8_t gid[GID_BYTES])
{
	return (uint16_t)(gid[4] << 8 | gid[5]);
}
