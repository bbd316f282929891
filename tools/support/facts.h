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

enum { MAX_NUMA_NODES = 64, MAX_INTERFACES = 16, MAX_PORTS = 64 };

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

struct port_facts {
	char device[IBV_SYSFS_NAME_MAX];
	unsigned number;
	enum fabric fabric;
	bool has_device_file; /* in /dev/infiniband */
	int open_error;       /* 0 if no provider claims the device */

	enum ibv_port_state state;
	unsigned physical_state;
	unsigned mtu, max_mtu; /* in bytes */
	unsigned gigabits;
	bool emulated; /* by Soft-RoCE */

	char interface[IF_NAMESIZE]; /* on InfiniBand, IPoIB's; empty if there is none */
	bool interface_up;
	unsigned interface_mtu;
	char address[INET6_ADDRSTRLEN];

	char gid[INET6_ADDRSTRLEN];
	unsigned gid_index;
	enum ibv_gid_type gid_type;

	bool reachable;      /* rdma_cm finds it by its address */
	bool allowed;        /* and neither `device` nor `interface` rules it out */
	uint64_t near_nodes; /* bit i: host_facts.nodes[i] */
};

struct rdma_facts {
	struct port_facts ports[MAX_PORTS];
	unsigned port_count;
	int cm_error;          /* why rdma_cm can't be opened */
	char fault[ERROR_MAX]; /* why a node could use no port */
};

/* Either may block in a driver or a file system, so they run as forked calls. */
void gather_host(struct host_facts *host);
void gather_rdma(const struct host_facts *host, struct rdma_facts *rdma);
