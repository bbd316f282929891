/*
 * The model's own parts. They are divided as a real stack is: the card is a process of its own, so
 * it goes on while a host is stopped, and reaches hosts' memory by process_vm_readv and _writev.
 *
 * Every object lies in one mapping that all of a test's processes inherit. Its memory is never used
 * again, so any use after destruction shows. No lock spans processes: posts and completions pass
 * through rings with one writer each, and the rest is handed to the card, which has one thread.
 *
 *   profile.c      a test's fabric, its random choices and its faults
 *   layout.c       the machines and switches that a seed draws
 *   host.c         a process's tie to the card, and the objects that it owns
 *   card.c         the card's loop
 *   events.c       queues of rdma_cm and asynchronous events
 *   machine.c      a process's cards and ports, their tables and their interfaces
 *   devices.c      opening devices, and what they say of themselves
 *   path.c         which packets the fabric delivers
 *   memory.c       protection domains, regions and locked memory
 *   completions.c  completion queues and their channels
 *   queue_pair.c   making queue pairs, and posting to them
 *   transitions.c  a queue pair's way from RESET to RTS
 *   wire.c         the card carries out work requests
 *   gauges.c       measures the traffic, and withholds completions
 *   endpoint.c     rdma_cm's ids, addresses and paths
 */
#pragma once

#include <netinet/in.h>
#include <rdma/rdma_cma.h>

#include "base/clock.h"
#include "base/list.h"
#include "gauges.h"

/* ---- Objects -------------------------------------------------------------------------------- */

enum kind { CONTEXT = 1, PD, AH, MR, COMP_CHANNEL, CQ, QP, EVENT_CHANNEL, ID, EVENT, KINDS };

struct object {
	enum kind kind;
	struct host *host;
	_Atomic bool alive;
	_Atomic int users;          /* objects that must be destroyed before it */
	_Atomic int unacknowledged; /* events */
	uint64_t locked_bytes;
};

/* An eventfd that counts events, as the host knows it and as the card does. */
struct signal {
	int fd, card_fd;
};

struct event_queue {
	struct signal signal;
	struct list events;
};

enum { MAX_CQ_ENTRIES = 32767, MAX_QUEUE_ENTRIES = 1024, POISON = 0xdb };

struct event {
	struct object object;
	struct list node;
	struct event_queue *queue;
	struct object *subject; /* which can't be destroyed until the event is acknowledged */
	uint64_t due;
	struct ibv_async_event async;
	struct rdma_cm_event cm;
};

enum { GID_TABLE_LENGTH = 12, PKEY_TABLE_LENGTH = 8, MAX_LONE_MACHINES = 400 };

/* As one process sees it. Even on one machine the tables' order differs, as between containers. */
struct port {
	const struct port_plan *plan;
	struct device *device;
	uint8_t number;   /* on its device */
	unsigned machine; /* beyond the profile's, if the process has entered none */
	unsigned index;   /* in the machine's plan */
	uint16_t lid;
	union ibv_gid ip; /* its interface's address in the form of a GID, or zeros */
	struct ibv_gid_entry gids[GID_TABLE_LENGTH];
	uint16_t pkeys[PKEY_TABLE_LENGTH];
};

struct device {
	struct ibv_device verbs;
	struct host *host;
	struct port *ports;
	uint8_t port_count;
	uint32_t max_inline;
	uint8_t max_reads_started, max_reads_served;
	int completion_vectors;
	struct context *cm_context; /* librdmacm's, which the whole process shares */
	_Atomic int open_count;
	_Atomic bool dead;
	struct list contexts; /* the card's */
};

struct context {
	struct object object;
	struct ibv_context verbs;
	struct device *device;
	struct event_queue async;
	struct list node;
};

/* A process. */
struct host {
	struct list node;
	pid_t pid;
	bool dead;
	const struct machine_plan *plan;
	struct port ports[MAX_MODEL_PORTS];
	struct device devices[MAX_MODEL_PORTS];
	unsigned device_count;
	_Atomic int device_lists;
	pthread_mutex_t cm_lock;
	_Atomic int objects[KINDS];
	_Atomic uint64_t locked_bytes;
	_Atomic bool fork_safe, has_registered, fault_lasts;
};

struct pd {
	struct object object;
	struct ibv_pd verbs;
};

struct mr {
	struct object object;
	struct ibv_mr verbs;
	unsigned access;
};

struct comp_channel {
	struct object object;
	struct ibv_comp_channel verbs;
	struct signal signal;
	struct cq *cq;
};

struct completion {
	struct ibv_wc wc;
	struct qp *qp;
	bool is_receive;
	uint64_t number; /* of the request in its queue */
};

struct cq {
	struct object object;
	struct ibv_cq verbs;
	struct completion *ring;
	_Atomic uint64_t added, polled;
	_Atomic int promised; /* entries that its queue pairs would fill in a flush */
	_Atomic bool armed;
	_Atomic pid_t unpolled_armer; /* the thread that armed it, until the next poll */
	_Atomic uint64_t armed_at;
	_Atomic unsigned events_owed; /* an acknowledgement */
	bool broken;
};

struct send {
	uint64_t wr_id;
	enum ibv_wr_opcode opcode;
	unsigned flags;
	struct ibv_sge local;
	uint64_t remote_address;
	uint32_t rkey, immediate;
	uint64_t source_hash;
	char *inline_copy;
	uint64_t crossings; /* its machine's gauge when it was posted */

	/* The card's. */
	unsigned pieces, unmoved; /* a bit for each piece */
	bool is_relaxed, finished;
	uint64_t due;
};

struct qp {
	struct object object;
	struct ibv_qp verbs;
	struct ibv_qp_cap cap;
	bool signals_all;
	struct send *sends;
	char *inline_room;
	uint64_t *receive_ids;
	_Atomic enum ibv_qp_state state;
	_Atomic bool is_gone;

	/* From its transitions. */
	const struct port *port;
	struct qp *peer;
	struct ibv_qp_attr attributes;
	uint32_t ece_options;
	enum { ECE_UNSET, ECE_ASKED, ECE_IN_EFFECT } ece;

	/* Counts of requests. A slot is freed when its completion, or a later one, is polled. */
	_Atomic uint64_t sends_posted, sends_freed, receives_posted, receives_freed;
	uint64_t last_signalled, peer_receives_used;

	/* The card's. */
	struct list node;
	uint64_t sends_seen, sends_started, sends_completed, receives_taken;
	unsigned reads_open, writes_open, strict_writes_open;
	bool is_cut, is_acceptor, has_heard, is_recorded;
	enum ibv_wc_status first_error;
	uint64_t gives_up_at;
};

enum endpoint_state { IDLE, BOUND, RESOLVING, ADDRESS_RESOLVED, ROUTE_RESOLVED };

struct event_channel {
	struct object object;
	struct rdma_event_channel cm;
	struct event_queue queue;
};

struct endpoint {
	struct object object;
	struct rdma_cm_id cm;
	enum endpoint_state state;
	int traffic_class;
	uint64_t timeout; /* of the step that is under way */
	const struct port *port, *far_port;
	struct ibv_sa_path_rec path;
	struct list node; /* the card's */
};

enum { MAX_RECORDED_ENDS = 4096 };

struct fabric {
	struct profile profile;
	struct card_counters counters;
	struct gauges gauges;
	_Atomic uint64_t used_bytes, draws;
	_Atomic unsigned fault_chances, lone_machines;
	_Atomic unsigned hosts_seen[MAX_MODEL_MACHINES + MAX_LONE_MACHINES];
	uint64_t salt; /* of what is drawn for a process, which the order of their starts mustn't
			  change */
	struct connection_end ends[MAX_RECORDED_ENDS];
	_Atomic unsigned end_count;
	_Atomic bool violated;
	pid_t test_pid, card_pid;
	int doorbell, entrance; /* descriptors that every process inherits */
	struct list hosts, queue_pairs, endpoints, delayed_events;
};

extern struct fabric *fabric;

#define context_of(pointer) container_of(pointer, struct context, verbs)
#define cq_of(pointer) container_of(pointer, struct cq, verbs)
#define qp_of(pointer) container_of(pointer, struct qp, verbs)
#define pd_of(pointer) container_of(pointer, struct pd, verbs)
#define endpoint_of(pointer) container_of(pointer, struct endpoint, cm)

/* ---- profile.c ------------------------------------------------------------------------------ */

/* Zeros. */
void *fabric_alloc(size_t bytes);
uint64_t draw(uint64_t limit);
#define one_in(count) (draw(count) == 0)
/* How long the card takes over its next step. */
uint64_t draw_delay(void);
/* Whether the fault strikes now. If so, errno has a cause. */
bool strikes(enum fault fault);

__attribute__((noreturn, format(printf, 1, 2))) void violation(const char *format, ...);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : violation(__VA_ARGS__))
#define UNMODELLED(what) violation("the model doesn't have %s yet", what)

/* ---- layout.c ------------------------------------------------------------------------------- */

/* One working RoCE port on each machine. */
void lay_out_plainly(struct profile *profile);
/* Any on which every link can be made with the default options. */
void lay_out_at_random(struct profile *profile);

/* ---- host.c --------------------------------------------------------------------------------- */

typedef intptr_t card_function(void *subject);

struct card_call {
	card_function *function; /* the card is a fork of the same program */
	void *subject;
};

struct host *this_host(void);
intptr_t on_card(card_function *function, void *subject);
void ring_card(void);
void signal_open(struct signal *signal);
void signal_close(struct signal *signal);

void *object_new(struct host *host, enum kind kind, size_t bytes);
void object_check(const struct object *object, const char *call);
/* Holds it to the rules for destroying. */
void object_check_unused(struct object *object, const char *call);
void object_end(struct object *object);
/* The result of a call that destroys. The object is gone even if it fails. */
int release_status(void);

/* ---- card.c --------------------------------------------------------------------------------- */

__attribute__((noreturn)) void card_main(int entrance);
/* The descriptor that came with the current call. */
int card_take_fd(void);

/* ---- events.c: on the card ------------------------------------------------------------------ */

void raise_cm_event(struct endpoint *endpoint, enum rdma_cm_event_type type, int status,
		    uint64_t delay);
/* Of a queue pair or a completion queue. */
void raise_async_event(enum ibv_event_type type, struct object *subject);
/* Returns when the next one is due. */
uint64_t deliver_events(uint64_t now);
/* To each context that is open on the port's device. */
void raise_device_event(const struct port *port, enum ibv_event_type type);
void drop_events(struct event_queue *queue, const struct object *subject);

/* ---- machine.c ------------------------------------------------------------------------------ */

void machine_build(struct host *host, unsigned machine, uint64_t random);
/* Its place in the profile and the counters. */
unsigned planned_machine(const struct port *port);
unsigned port_mtu(const struct port *port);
unsigned pkey_count(const struct port *port);
/* As the kernel gives it: always that of a full member. */
uint16_t interface_pkey(const struct port *port);
/* The LIDs by which packets leave an InfiniBand subnet: its router's, or the far port's own. */
uint16_t router_lid(const struct port *port);
uint16_t floating_lid(const struct port *port);
/* NULL if the device has no such port. */
const struct port *port_of(const struct ibv_context *verbs, unsigned number);
/* NULL at a hole, or past the table's end. */
const struct ibv_gid_entry *gid_at(const struct port *port, unsigned index);
union ibv_gid gid_of_address(const struct sockaddr *address);
/* NULL if the address is no port's. */
const struct port *port_at(const struct host *host, const struct sockaddr *address);

static inline bool same_gid(const union ibv_gid *a, const union ibv_gid *b)
{
	return memcmp(a, b, sizeof(*a)) == 0;
}

static inline unsigned mtu_bytes(enum ibv_mtu mtu)
{
	return 128U << mtu;
}

static inline enum ibv_mtu mtu_code(unsigned bytes)
{
	return (enum ibv_mtu)__builtin_ctz(bytes / 128);
}

/* ---- path.c: on the card -------------------------------------------------------------------- */

/* The port with this IP address, if it would answer ARP from here. */
const struct port *find_neighbour(const struct port *port, const union ibv_gid *address);
/* How long the kernel waits for a neighbour that doesn't answer, if it may take `limit`. */
uint64_t neighbour_timeout(uint64_t limit);
/* 0, or the errno with which the kernel refuses this address vector. */
int resolve_vector(const struct port *port, const struct ibv_ah_attr *vector);
/* Whether a request of this size reaches the peer, and its answer comes back. */
bool path_carries(const struct qp *qp, uint64_t bytes);
void record_connection_end(struct qp *qp);

/* ---- devices.c ------------------------------------------------------------------------------ */

/* Opens librdmacm's contexts, if they aren't open. */
void open_cm_contexts(void);
/* Whether a call that makes an object fails, by this fault or as the device is dead. */
bool device_refuses(struct ibv_context *verbs, enum fault fault);

/* ---- memory.c ------------------------------------------------------------------------------- */

/* False, with errno, if the limit doesn't allow it. object_end gives it back. */
bool lock_memory(struct object *object, uint64_t bytes);
/* Holds an access to its MR's PD, range and access flags. */
void check_mr(const struct qp *qp, uint32_t key, bool remote, uint64_t address, uint64_t bytes,
	      unsigned access);
bool key_is_alive(uint32_t key);
bool key_is_relaxed(uint32_t key);

/* ---- completions.c -------------------------------------------------------------------------- */

int poll_cq(struct ibv_cq *verbs, int count, struct ibv_wc *entries);
int req_notify_cq(struct ibv_cq *verbs, int solicited_only);
/* On the card. */
void add_completion(struct cq *cq, const struct completion *completion);
void purge_completions(struct cq *cq, const struct qp *qp);
void check_for_lost_wakeup(const struct cq *cq, uint64_t now);

/* ---- queue_pair.c --------------------------------------------------------------------------- */

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **refused);
int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);
/* The host has polled this completion. */
void free_slots(const struct completion *completion);

static inline bool can_receive(const struct qp *qp)
{
	return qp->state == IBV_QPS_RTR || qp->state == IBV_QPS_RTS;
}

static inline struct device *device_of(const struct qp *qp)
{
	return context_of(qp->verbs.context)->device;
}

static inline struct send *send_at(const struct qp *qp, uint64_t number)
{
	return &qp->sends[number % qp->cap.max_send_wr];
}

/* ---- wire.c: on the card -------------------------------------------------------------------- */

/* Takes the steps that are due at `now`, and returns when the next one is. */
uint64_t advance_queue_pair(struct qp *qp, uint64_t now);
/* Puts it in the error state, and flushes it. The oldest send gets the status. */
void break_queue_pair(struct qp *qp, enum ibv_wc_status status);

/* ---- gauges.c ------------------------------------------------------------------------------- */

void gauge_posted(const struct qp *qp, struct send *send);
/* Without a send, it was a receive. */
void gauge_polled(const struct qp *qp, const struct send *send);
/* Of a finished request. */
uint64_t completion_due(const struct qp *qp, const struct send *send);

/* ---- endpoint.c: on the card ---------------------------------------------------------------- */

/* The host is about to see the event. */
void cm_event_taken(const struct rdma_cm_event *event);
