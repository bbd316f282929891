/* The messages between the scheduler and the other nodes. */
#pragma once

#include "base/options.h"
#include "wire/report.h"
#include "wire/stripes.h"

enum control_type {
	/* Starting, in this order. */
	CONTROL_ASSIGN = 1, /* to all */
	CONTROL_PEER,       /* to workers of each server, and to servers of each worker */
	CONTROL_LANE,       /* from a server of each of its lanes, then to workers of every lane */
	CONTROL_READY,      /* from all: its links are up */
	CONTROL_GO,         /* to all */
	CONTROL_GIVE_UP,    /* at any step, from a node whose start_timeout has run out */

	CONTROL_HEARTBEAT, /* both ways */
	CONTROL_BARRIER,   /* from a worker, and back when all have come */

	CONTROL_DECLARE,   /* from a worker */
	CONTROL_CREATE,    /* to a server */
	CONTROL_CREATED,   /* from it */
	CONTROL_PLACED,    /* to the worker */
	CONTROL_UNDECLARE, /* from a worker */
	CONTROL_DROP,      /* to a server */
	CONTROL_DROP_KEY,  /* from a worker, and back when the key is gone */
	CONTROL_REVOKE,    /* to workers and servers, and back from each worker */
	CONTROL_LEASE,     /* between an observer that writes and the scheduler */

	/* The search for a deadlock. */
	CONTROL_STUCK,    /* from a worker */
	CONTROL_PROBE,    /* to the servers */
	CONTROL_FINDINGS, /* from each */
	CONTROL_ECHO,     /* to a worker, and back */

	CONTROL_STALL,   /* from a server, then to a worker that waits */
	CONTROL_SUSPECT, /* from a node whose link broke */
	CONTROL_FAIL,    /* from a node that aborts; to all when the job fails or one is refused */
	CONTROL_LEAVE,   /* from a worker, then to the servers and back to it */
	CONTROL_END,     /* to servers, after the last worker */
	CONTROL_RELAY,   /* from any node, then to another */
	CONTROL_INCARNATION, /* a worker has left or come; to servers, and to nodes that have
				relayed */
	CONTROL_CONTACT,     /* from a worker, then to another, with which it wants a link */
	CONTROL_RANK,        /* to the servers of an elastic job, and back from each lane */
	CONTROL_ORPHAN,      /* from a server, then to all: an object's stripes are to be dropped */

	/* Inspection. The scheduler passes workers' and lanes' reports to the inspector. */
	CONTROL_JOB,   /* to the inspector, */
	CONTROL_NODE,  /* with a server's lanes after it */
	CONTROL_QUERY, /* to all */
	CONTROL_REPORT_LINK,
	CONTROL_REPORT_WAIT,
	CONTROL_REPORT_END,

	CONTROL_STORE, /* from a server of a store */
	CONTROL_TYPE_COUNT,
};

enum { HOST_NAME_TEXT = 64, CPU_MASK_BYTES = 128 };

/* Who a process is. Nodes with one host_id can share memory. */
struct identity {
	uint8_t host_id[ID_BYTES];
	char host[HOST_NAME_TEXT];
	uint32_t pid, reserved;
};

/* A node's greeting, once it has proved the token. */
struct control_join {
	struct identity identity;
	uint32_t role;
	int32_t rank, rank_wish;   /* -1 for none */
	uint32_t workers, servers; /* both 0 from a store's node or client */
	uint8_t observer, hosts_scheduler, peer_timeout_given, also_server;
	uint64_t peer_timeout;
	uint8_t cpus[CPU_MASK_BYTES]; /* that it may run on */
	uint64_t nic_choice;          /* a digest of the options that choose its RDMA ports */
};
WIRE_SIZE(struct control_join, 256);

struct control_assign {
	int32_t worker, server;   /* its ranks; -1 for a role that it doesn't play */
	uint32_t servers;         /* as there really are */
	uint32_t servers_before;  /* on its host */
	uint32_t workers_before;  /* likewise */
	uint32_t servers_on_host; /* a server's, itself included */
	uint32_t servers_alike;   /* those of them with the same CPUs and RDMA ports */
	uint32_t alike_before;
	uint32_t max_workers;   /* the workers' ranks are below this */
	uint32_t incarnation;   /* a worker's: how many have had its rank, itself included */
	uint32_t elastic, late; /* the job is; this worker is */
	uint8_t job_id[ID_BYTES];
	uint64_t heartbeat, peer_timeout; /* nanoseconds; 0 for none */
	char scheduler[160];              /* how to name it in a message */
	char outward[ADDRESS_TEXT];       /* on the scheduler's host: how other hosts reached it */
};
WIRE_SIZE(struct control_assign, 304);

struct control_peer {
	struct identity identity;
	uint32_t role, rank, observer, reserved;
};
WIRE_SIZE(struct control_peer, 104);

struct control_lane {
	uint32_t server, index, count; /* count is that server's */
	uint32_t port;
	uint8_t socket_id[ID_BYTES]; /* names its Unix socket */
	char host[HOST_MAX];
	uint64_t nic;      /* names its RDMA port, whose lanes divide `megabits` */
	uint32_t megabits; /* per second; 0 if unknown, or if no data will pass a port */
	uint32_t weight;   /* from the scheduler; see cluster/shares.h */
};
WIRE_SIZE(struct control_lane, 304);

struct standing {
	uint32_t members;
	int32_t place; /* of the receiver among them, or -1 */
};

/* Whether a host has more threads that poll than CPUs. */
enum crowding { CROWDED_NEVER, CROWDED_WITH_LANES, CROWDED_BY_WORKERS };

/* Who uses the ports of a node's host, itself included. */
struct port_users {
	uint32_t roles;   /* 2 if the host has both workers and servers, or else 1 */
	uint32_t workers; /* that choose among the same ports as it does */
	uint32_t servers; /* the most that have lanes on one of the ports of its own lanes */
};

struct control_go {
	struct standing standing;
	uint32_t crowding;
	struct port_users port_users;
};

enum contact_step {
	/* Between a worker and the scheduler. */
	CONTACT_SUBSCRIBE, /* and back, after the ranks that aren't in their first incarnation */
	CONTACT_STANDING,  /* to a subscriber: who has the rank now, or 0 for nobody */

	/* Between two workers. The higher rank dials the lower. */
	CONTACT_ASK,     /* for an invitation */
	CONTACT_INVITE,  /* with the address */
	CONTACT_GIVE_UP, /* no link can be made, for the reason in the text; and back */
	CONTACT_DECLINE, /* the sender is leaving, and makes no new link */
	CONTACT_LEAVING, /* it waits until its link has been read to the end */
};

/*
 * The scheduler turns the receiver's rank and incarnation into the sender's, and adds its identity.
 */
struct control_contact {
	uint32_t step, rank, incarnation, reserved;
	struct identity identity;
	struct control_lane address;
};
WIRE_SIZE(struct control_contact, 408);

enum rank_step {
	RANK_OPEN,  /* a latecomer will connect */
	RANK_WAIT,  /* it waits for the members, who therefore mustn't wait for it */
	RANK_ADMIT, /* it is a member from now on */
	RANK_CLEAR, /* the worker has left, or is lost */
};

/* A lane answers with the rank once it has carried the step out. */
struct control_rank {
	uint32_t rank, incarnation, step;
	uint32_t observer; /* to clear a rank: one that can have left no write unfinished */
};

/* The rank of the one worker of a store that is no client. */
enum { STORE_FOUNDER = 0 };

/* The id of a STORE's item. Any server may stop the store; the rest is for the scheduler's own. */
enum store_order { STORE_ORDER_OPEN, STORE_ORDER_STOP, STORE_ORDER_RESUME };

/* What a barrier is for. Callers must agree on that, and on its terms. */
enum barrier_purpose { BARRIER_PLAIN, BARRIER_SAVE, BARRIER_RESTORE, BARRIER_ADMIT };

static inline bool barrier_is_checkpoint(uint32_t purpose)
{
	return purpose == BARRIER_SAVE || purpose == BARRIER_RESTORE;
}

/* The release has those that any caller brought. */
enum {
	BARRIER_LAST = 1,  /* of a checkpoint's */
	BARRIER_AGAIN = 2, /* from the scheduler: one of purpose BARRIER_ADMIT must follow */
	BARRIER_BUSY = 4,  /* a round is open, so nobody is admitted; or a checkpoint must wait */
};

/* The release has the status and text of the lowest rank that brought either. */
struct control_barrier {
	uint32_t roles; /* KVL_WORKERS and the like */
	uint32_t purpose;
	uint64_t terms;
	int32_t leader; /* in the release: the lowest worker in it */
	uint32_t flags;
	struct standing standing; /* in the release */
};

enum { RELAY_BYTES = 4000 };

/* A piece of a message's segment, or with no piece, word of bytes received. */
struct control_relay {
	uint8_t from_role, to_role;
	uint8_t system; /* the library's own, and not the program's */
	uint8_t reserved;
	uint32_t from_rank, to_rank;
	uint32_t bytes; /* of `data`, which is all of it that travels */
	uint64_t segment_bytes;
	uint64_t received;
	uint32_t to_incarnation, reserved2; /* of a worker */
	char data[RELAY_BYTES];
};

struct control_create {
	uint32_t key, lane;
	struct span stripe; /* of a table: its index, and how many there are */
	struct spec spec;
	struct span hashes; /* of a table: those of the stripe's rows */
};
WIRE_SIZE(struct control_create, 40 + sizeof(struct spec));

/* CREATED, UNDECLARE, DROP, LEAVE, INCARNATION, QUERY, ECHO and LEASE. */
struct control_item {
	uint32_t id;    /* a key's, a query's or a probe's; a rank; 1 to ask for or grant a lease */
	uint32_t round; /* UNDECLARE: the key's next. INCARNATION: the incarnation, or 0 if it has
			   left */
};

struct control_created {
	uint32_t key;
	uint32_t host_mib; /* the memory of the server's host, which other servers may share */
};

/* Stripe i is on lanes[i], which counts through all servers' lanes. See kvi_stripes_cut. */
struct control_placed {
	uint32_t key, round;
	uint32_t stripe_count, reserved;
	uint32_t lanes[MAX_STRIPES], weights[MAX_STRIPES];
};
WIRE_SIZE(struct control_placed, 2064);

struct control_revoke {
	uint32_t key, dropper;
};

/* An observer's right to write. */
enum lease { LEASE_NONE, LEASE_WANTED, LEASE_HELD, LEASE_RECALLED };

/* Outside a barrier, its text says where the worker waits. */
struct control_stuck {
	uint32_t is_stuck, in_barrier;
	uint64_t requests;  /* that the lanes have yet to answer */
	uint64_t in_groups; /* it may be waiting for an op on a group */
	uint64_t balance;   /* records sent to other workers, less those received; it wraps */
};

struct rank_set {
	uint8_t bits[MAX_WORKERS / 8];
};

static inline void rank_set_add(struct rank_set *set, unsigned rank)
{
	set->bits[rank / 8] |= 1U << rank % 8;
}

static inline void rank_set_remove(struct rank_set *set, unsigned rank)
{
	set->bits[rank / 8] &= ~(1U << rank % 8);
}

static inline bool rank_set_has(const struct rank_set *set, unsigned rank)
{
	return set->bits[rank / 8] >> rank % 8 & 1;
}

struct control_probe {
	uint32_t number;
	uint32_t is_everyone; /* the two sets are all the workers that there will ever be */
	struct rank_set stuck, paused;
};

/* Its text describes one wait. */
struct control_findings {
	uint32_t number;
	int32_t paused;  /* a paused worker for which a request waits, or -1 */
	uint64_t parked; /* requests of stuck workers that wait for stuck or paused ones */
};

struct control_stall {
	uint32_t waiting; /* a worker that does */
	int32_t missing;  /* one that it waits for, or -1 */
};

struct control_suspect {
	uint32_t role, rank;
	uint32_t incarnation; /* if the link is between two workers; else 0 */
};

struct control_job {
	uint32_t workers, servers;
	uint32_t port, running;
	uint32_t max_clients, reserved; /* 0 unless it is a store, whose workers are its clients */
	uint64_t age;
	char host[HOST_MAX];
};
WIRE_SIZE(struct control_job, 288);

struct control_node {
	struct identity identity;
	uint32_t role;
	int32_t worker, server; /* -1 for none, or none yet */
	uint8_t observer, hosts_scheduler, left, in_barrier;
};
WIRE_SIZE(struct control_node, 104);

struct control_header {
	uint32_t type;
	uint32_t bytes; /* of the body and the text together */
	int32_t status; /* FAIL, CREATED, PLACED: if not 0, the text says why */
};
WIRE_SIZE(struct control_header, 12);

struct control_message {
	uint32_t type;
	int32_t status;
	union {
		struct control_assign assign;
		struct control_peer peer;
		struct control_lane lane;
		struct control_go go;
		struct spec declare;
		struct control_create create;
		struct control_created created;
		struct control_item item;
		struct control_placed placed;
		char name[KEY_NAME_MAX + 1];
		struct control_revoke revoke;
		struct control_stuck stuck;
		struct control_probe probe;
		struct control_findings findings;
		struct control_stall stall;
		struct control_suspect suspect;
		struct control_barrier barrier;
		struct control_relay relay;
		struct control_contact contact;
		struct control_rank rank;
		uint64_t stripes_id;
		struct control_job job;
		struct control_node node;
		struct report report;
	};
	char text[REASON_MAX];
};

enum { CONTROL_MAX_BYTES = sizeof(struct control_header) + sizeof(struct control_message) };

/* Returns how many bytes it wrote, at most CONTROL_MAX_BYTES. */
size_t kvi_control_encode(const struct control_message *message, char *out);
/* Returns how many bytes the first message took, 0 if it isn't all there yet, or -EPROTO. */
int kvi_control_decode(const char *data, size_t bytes, struct control_message *message);
int kvi_control_check_join(struct control_join *join);

#define ALL_ROLES (KVL_WORKERS | KVL_SERVERS | KVL_SCHEDULER)

static inline uint32_t role_bit(enum kvl_role role)
{
	return KVL_WORKERS << (role - KVL_ROLE_WORKER);
}

static inline bool roles_valid(uint32_t roles)
{
	return roles && !(roles & ~ALL_ROLES);
}
