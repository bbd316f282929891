/*
 * What a host has, as plain data. Gathering fills it in and decides nothing; judging reads nothing
 * else. So the judgment of any machine can be tested without that machine.
 */
#pragma once

#include <infiniband/verbs.h>
#include <net/if.h>
#include <netinet/in.h>

#include "base.h"

#define UNLIMITED UINT64_MAX

enum { MAX_NUMA_NODES = 64, MAX_INTERFACES = 16, MAX_PORTS = 64, MAX_IPS = 2 * MAX_PORTS };

struct limit {
	uint64_t soft, hard;
};

struct numa_node {
	unsigned index;
	unsigned cpus, allowed_cpus;
	uint64_t bytes;
};

struct interface_facts {
	char name[IF_NAMESIZE];
	int mtu;
};

enum token_source { TOKEN_NONE, TOKEN_AUTH_OFF, TOKEN_VARIABLE, TOKEN_FILE };

struct token_facts {
	enum token_source source;
	char path[PATH_BYTES];
	unsigned mode;
	char fault[ERROR_MAX];
	uint8_t key[32]; /* derived from the token; never printed */
};

struct host_facts {
	struct phrase system, cpu_model;
	char settings_fault[ERROR_MAX]; /* a value that no node would accept */
	char job_fault[ERROR_MAX];      /* variables that describe a job only in part */
	enum transport transport;

	enum isa best_isa, isa;
	bool has_simd_variants; /* this architecture */
	char isa_fault[ERROR_MAX];

	struct numa_node nodes[MAX_NUMA_NODES];
	unsigned node_count;
	char topology_fault[ERROR_MAX];

	struct phrase addresses; /* those beyond loopback */
	struct interface_facts interfaces[MAX_INTERFACES];
	unsigned interface_count;
	char interface_fault[ERROR_MAX];

	struct limit memlock, descriptors;
	struct token_facts token;
};

enum fabric {
	FABRIC_UNKNOWN, /* the kernel has the device, and verbs can't open it */
	FABRIC_INFINIBAND,
	FABRIC_ROCE,
	FABRIC_OTHER,
};

/* A value of ibv_port_attr.phys_state, for which verbs has no name. */
enum { PHYSICAL_DISABLED = 3 };

/* Zero where the kernel doesn't say, as for a virtual function. */
struct pcie_link {
	unsigned width, megatransfers;
};

enum { PCI_ADDRESS_TEXT = 20 };

struct pcie_facts {
	char card[PCI_ADDRESS_TEXT]; /* "0000:3b:00": its functions share the link. Or empty. */
	struct pcie_link current, best;
	char bridge[PCI_ADDRESS_TEXT]; /* between the card and the CPU, the one that is slowest */
	struct pcie_link at_bridge;
};

struct bond_facts {
	char name[IF_NAMESIZE]; /* empty unless the port's interface is a bond, or a VLAN of one */
	char mode[24];
	unsigned members, active;
	char down[IF_NAMESIZE]; /* a member without a link, if there is one */
	bool spans_cards;
};

/* RoCE's versions as a set. */
enum { ROCE_V1 = 1, ROCE_V2 = 2 };

struct port_facts {
	char device[IBV_SYSFS_NAME_MAX];
	unsigned number;
	enum fabric fabric;
	bool has_device_file; /* in /dev/infiniband */
	int open_error;       /* 0 if no provider claims the device */

	enum ibv_port_state state;
	unsigned physical_state;
	unsigned mtu, max_mtu; /* in bytes */
	unsigned megabits;     /* per second */
	bool emulated;         /* by Soft-RoCE */
	char firmware[64], driver[64];
	struct pcie_facts pcie;
	struct bond_facts bond;

	char interface[IF_NAMESIZE]; /* on InfiniBand, IPoIB's; empty if there is none */
	bool interface_up;
	unsigned interface_mtu;
	char address[INET6_ADDRSTRLEN];

	char gid[INET6_ADDRSTRLEN];
	unsigned gid_index;
	unsigned roce_versions; /* for which the address has a GID */

	/* What the administrator has set. All are 0 if nothing is. */
	unsigned cm_roce_version, cm_traffic_class; /* rdma_cm's defaults */
	unsigned forced_traffic_class;              /* for every QP, by NVIDIA's own driver */

	bool reachable;      /* the library could use it */
	bool allowed;        /* and no option rules it out */
	bool spare;          /* but the library prefers others */
	uint64_t near_nodes; /* bit i: host_facts.nodes[i] */
};

/* Of net.ipv4.conf. */
enum ip_setting { ARP_IGNORE, ARP_ANNOUNCE, ARP_FILTER, RP_FILTER, ACCEPT_LOCAL, IP_SETTING_COUNT };
extern const char *const ip_setting_names[IP_SETTING_COUNT];

/* An IPv4 address of a RoCE port, or of another interface that answers ARP in a port's subnet. */
struct ip_facts {
	char interface[IF_NAMESIZE];
	unsigned index, vrf; /* of the interface, and of its VRF or 0 */
	struct in_addr address;
	unsigned prefix;
	int settings[IP_SETTING_COUNT]; /* the interface's own */
	bool has_own_route; /* packets from this address to its subnet leave by this interface */
	bool has_gateway;   /* some route through a gateway does, in any table */
};

struct rdma_facts {
	struct port_facts ports[MAX_PORTS];
	unsigned port_count;
	struct ip_facts ips[MAX_IPS];
	unsigned ip_count;
	int all_settings[IP_SETTING_COUNT]; /* net.ipv4.conf.all */
	int traffic_class;                  /* the option; -1 if it isn't set */
	unsigned roce_version;              /* the option; 0 if it isn't set */
	bool uses_cm;                       /* links ask rdma_cm for their paths */
	int cm_error;                       /* why rdma_cm can't be opened */
	char fault[ERROR_MAX];              /* why a node could use no port */

	/* Why each can't be loaded, and what to install. Empty if it can. */
	char no_verbs_library[ERROR_MAX], no_cm_library[ERROR_MAX];
};

/* Either may block in a driver or a file system, so they run as forked calls. */
void gather_host(struct host_facts *host);
void gather_rdma(const struct host_facts *host, struct rdma_facts *rdma);

/* Parts of gather_rdma. `root` is "", or a folder that holds a made-up sys/ and proc/. */

/* Given the device, the port's number and its interface. */
void gather_port_files(const char *root, struct port_facts *port);
/* Given the ports and their addresses. */
void gather_ips(const char *root, struct rdma_facts *rdma);

/* Asks the kernel whether a RoCE packet from that address and interface has a route there. */
bool has_route(const struct ip_facts *from, struct in_addr to);

/* 0 for a link that is unknown. */
unsigned pcie_megabits(struct pcie_link link);
/* That of the address which a RoCE port uses; NULL unless it is IPv4. */
const struct ip_facts *ip_of_port(const struct rdma_facts *rdma, const struct port_facts *port);
bool is_in_subnet(const struct ip_facts *ip, struct in_addr address);
