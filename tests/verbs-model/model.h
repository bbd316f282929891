/*
 * A strict model of libibverbs and librdmacm, as a test sees it.
 * docs/internals/testing.md has the rules.
 *
 * Each test of a program that links the model gets a fabric of its own, whose profile follows from
 * $VERBS_MODEL_SEED and the test's name. A broken rule fails the test.
 */
#pragma once

#include <stdatomic.h>

#include "../conformance/support.h"

/* A call that is refused, or something that happens on the fabric. */
enum fault {
	FAULT_NONE,
	/* Calls */
	FAULT_OPEN_DEVICE,
	FAULT_QUERY_DEVICE,
	FAULT_QUERY_PORT,
	FAULT_QUERY_GID,
	FAULT_QUERY_PKEY,
	FAULT_ALLOC_PD,
	FAULT_REG_MR,
	FAULT_CREATE_COMP_CHANNEL,
	FAULT_CREATE_CQ,
	FAULT_CREATE_QP,
	FAULT_MODIFY_QP,
	FAULT_CREATE_AH,
	FAULT_RELEASE,
	FAULT_POST_SEND,
	FAULT_POST_RECV,
	FAULT_POLL_CQ,
	FAULT_REQ_NOTIFY_CQ,
	FAULT_GET_CQ_EVENT,
	FAULT_GET_ASYNC_EVENT,
	FAULT_CREATE_EVENT_CHANNEL,
	FAULT_GET_CM_EVENT,
	FAULT_CREATE_ID,
	FAULT_SET_OPTION,
	FAULT_BIND_ADDR,
	FAULT_RESOLVE_ADDR,
	FAULT_RESOLVE_ROUTE,
	/* Events of rdma_cm */
	FAULT_ADDR_ERROR,
	FAULT_ROUTE_ERROR,
	/* Under a work request */
	FAULT_CUT_CABLE,
	FAULT_BAD_COMPLETION,
	FAULT_QP_FATAL,
	FAULT_CQ_ERR,
	FAULT_DEVICE_FATAL,
	FAULT_DEVICE_REMOVAL,
	FAULT_KINDS
};

enum { MAX_MODEL_MACHINES = 64, MAX_MODEL_PORTS = 10, MAX_MODEL_PARTITIONS = 4 };
enum { ANY_TRAFFIC_CLASS = -1, ANY_INLINE_LIMIT = -1 };
enum { MELLANOX = 0x02c9, BROADCOM = 0x14e4, INTEL = 0x8086 };
enum { FULL_MEMBER = 0x8000, DEFAULT_PARTITION = 0x7fff };

enum port_health {
	WORKING,
	DOWN,       /* and says so */
	DEAD,       /* it is active, but nothing passes */
	DROPS_RDMA, /* ARP and path queries pass */
};

enum address_kind { IPV4, IPV6, NO_ADDRESS /* on InfiniBand, no IPoIB */ };

/* All zeros is a working RoCE port of 25 Gb/s, with both versions and an MTU of 1024. */
struct port_plan {
	bool is_infiniband;
	bool shares_card; /* with the port before it */
	enum port_health health;
	enum address_kind address;
	unsigned gigabits; /* 25, 50, 100, 200 or 400 */
	unsigned mtu;
	unsigned subnet; /* the switches that it is cabled to, and their IP subnet; below 16 */

	unsigned only_roce_version;
	bool has_foreign_gids; /* of another network namespace, which this one can't use */

	/* InfiniBand's subnet prefix, and its manager's LID. Separate fabrics may have the same. */
	unsigned prefix, manager;
	bool needs_grh;
	/* The first is at index 0, and the rest anywhere. With none, the default partition. */
	uint16_t pkeys[MAX_MODEL_PARTITIONS];
	uint16_t ipoib_partition; /* if not the first */
};

struct machine_plan {
	unsigned port_count;
	struct port_plan ports[MAX_MODEL_PORTS];
	bool lacks_rdma_cm;
	uint32_t vendor; /* Broadcom's cards corrupt inline sends */
	int inline_limit;
	uint8_t read_depth;   /* both ways; if 0, each card has its own */
	uint32_t ece_options; /* none: the cards have no ECE */
};

struct network_plan {
	bool has_routers;        /* between the subnets; RoCE v1 doesn't pass them */
	bool has_floating_lids;  /* by which InfiniBand crosses them without a path query */
	unsigned switch_mtu;     /* if it is below the ports' */
	uint16_t dropped_levels; /* a bit for each service level that InfiniBand doesn't carry */
	uint8_t path_level;      /* the one that the subnet manager chooses */
	bool manager_is_silent;  /* it answers no path query */
};

/* A test may change it before its first job. It starts with no fault. */
struct profile {
	uint64_t seed;
	uint32_t max_message;
	unsigned lateness_us; /* of a usual step of the card; some take eight times as long */
	unsigned retry_ms;   /* until a lost request fails: far less than on a card, to save time */
	bool purges;         /* destroying a queue pair removes its completions, as mlx5 does */
	bool old_kernel;     /* which needs ibv_fork_init */
	bool limits_memlock; /* to RLIMIT_MEMLOCK, whatever the process's capabilities */

	struct machine_plan machines[MAX_MODEL_MACHINES];
	struct network_plan network;
	int traffic_class; /* RoCE's only lossless one */

	enum fault fault;
	unsigned fault_turn;      /* it strikes at this chance, counted from 1 over all processes */
	int fault_cause;          /* the errno of a call that it strikes; EIO unless it is set */
	bool fault_hits_acceptor; /* and not either end, if it strikes under a work request */
	bool fault_lasts;         /* and from then on in that process, if it is a call */
};

/* What the card has done so far. */
struct card_counters {
	_Atomic uint64_t requests, read_bytes;
	_Atomic uint64_t reads_out_of_order, writes_before_reads, writes_out_of_order;
	_Atomic uint64_t faults, memlock_refusals;
	_Atomic uint64_t timeouts; /* of a request, or of the search for a neighbour */
	_Atomic uint64_t path_queries, early_packets; /* sent before the peer was ready for them */
	_Atomic uint64_t relaxed_regions, inline_sends;
	/*
	 * Moved through a port, either way. A process that entered no machine counts for the first.
	 */
	_Atomic uint64_t port_bytes[MAX_MODEL_MACHINES][MAX_MODEL_PORTS];
};

/* How one end of a connection was set up. */
struct connection_end {
	unsigned machine, port; /* as in port_bytes */
	unsigned roce_version;  /* 0 on InfiniBand */
	bool has_grh, is_link_local;
	unsigned mtu, service_level, traffic_class, partition;
	uint32_t inline_limit, ece_options;
};

struct profile *verbs_model_profile(void);
/*
 * Between a test's jobs, or before the first: starts afresh, on a fabric with one working RoCE port
 * on each machine, in place of those that the seed has drawn.
 */
struct profile *verbs_model_start_plain(void);
const struct card_counters *verbs_model_counters(void);
/*
 * Puts this process on one of the profile's machines, before it first uses verbs. Otherwise it has
 * a machine to itself, which is built like the first.
 */
void verbs_model_enter(unsigned machine);
/* Each queue pair that has had a request completed so far, by number. NULL past the last. */
const struct connection_end *verbs_model_connection_end(unsigned number);
const char *verbs_model_fault_name(enum fault fault);
/* Sets the fault, and draws when it strikes. */
void verbs_model_plan_fault(enum fault fault, uint64_t *random);
/* Reports that each port of this process has gone down and come back. No packet is lost. */
void verbs_model_flap_ports(void);
/* Returns once the card has carried out every request that it can, from any process. */
void verbs_model_drain(void);
