/*
 * The RDMA link's own parts:
 *
 *   devices.c  finds ports and their addresses
 *   address.c  which of those the two ends use
 *   nic.c      what a poll group's links on one device share: PD, CQ, registrations
 *   events.c   a device's asynchronous events, which the whole process shares
 *   driver.c   makes and destroys links
 *   connect.c  rdma_cm's events, which lead to a queue pair
 *   info.c     a port's rate and counters
 *   queue.c    the data path: rings, credits, the send queue
 */
#pragma once

#include <rdma/rdma_cma.h>

#include "link/rdma/rdma.h"
#include "link/ring.h"

enum { RESOLVE_MILLISECONDS = 5000 };

extern const struct link_ops kvi_rdma_ops;

struct rdma_nic {
	struct link_nic base;
	struct rdma *rdma;
	struct ibv_context *verbs;
	struct ibv_device_attr limits;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct poller poller;
	struct fd_poller channel_poller, async_poller;
	bool armed;
	unsigned unacknowledged; /* CQ events */

	struct list process_node;
	const char *_Atomic alarm; /* a cause for the next poll to break it, set by any thread */
	const char *broken_by;
};

/* A poll group's. */
struct rdma {
	struct link_context base;
	struct poll_group *group;
	struct rdma_event_channel *events;
	struct fd_poller poller;
	struct rdma_cm_id *listener; /* at a lane */
	struct rdma_nic *nics[MAX_DEVICES];
	unsigned nic_count;
	struct rdma_link **links; /* by slot; NULL where free */
	size_t link_capacity;
	uint16_t last_generation;
	_Atomic uint64_t registered; /* bytes; a server registers values off its lanes' threads */
};

/*
 * A work request's id. It holds no pointer, since completions may outlive their link, and it holds
 * the kind, since a failed completion's opcode is undefined.
 */
union wr_id {
	uint64_t bits;
	struct {
		uint16_t slot, generation;
		uint16_t is_receive;
		uint16_t sequence; /* the low bits of a send's number */
	};
};

/* What must be known of a posted send when it completes. */
struct posted_send {
	struct transfer *transfer; /* NULL for a write to the ring */
	uint32_t bytes;            /* of the transfer */
	bool last;                 /* part of the transfer */
	uint64_t ring_end;         /* of a write to the ring */
};

/* Reads and writes wait apart, so that both directions of the wire stay busy. */
struct direct_queue {
	struct heap waiting;
	size_t bytes_in_flight;
	unsigned in_flight, max_in_flight;
};

struct rdma_link {
	struct link link;
	struct rdma *rdma;
	struct rdma_nic *nic;
	struct rdma_cm_id *id;
	uint16_t slot, generation;
	uint8_t cookie[ID_BYTES];
	bool awaits_cookie;
	bool may_send;
	struct phrase peer_address;

	/* Frames are built in `out`, and written to the same offset of the peer's ring. */
	struct region out_memory, in_memory;
	struct ring out, in;
	struct remote_buffer peer_ring;
	uint64_t *words; /* a worker's: targets of 8-byte reads, one per send slot */

	/* Positions in `out`. */
	uint64_t sent;      /* posted */
	uint64_t signalled; /* posted, with a completion to come */
	uint64_t completed; /* the device has finished with our copy */
	uint64_t credited;  /* the peer has finished with its copy */
	unsigned slots;     /* the peer's receives that we may still use */

	uint64_t returned; /* the position in `in` that the peer knows we have reached */
	unsigned slots_owed;
	unsigned receives_missing;

	/* The send queue, counted in software: devices differ in when they free a slot. */
	unsigned depth;
	uint32_t max_inline, max_message;
	uint64_t posted, retired, last_signal;
	struct posted_send *sends;
	struct direct_queue reads, writes;
	uint64_t arrivals; /* of transfers, to order them */
};

static inline struct rdma_link *rdma_of(struct link *link)
{
	return container_of(link, struct rdma_link, link);
}

static inline const char *nic_name(const struct rdma_nic *nic)
{
	return ibv_get_device_name(nic->verbs->device);
}

void kvi_rdma_device_cpus(const struct link_device *device, hwloc_topology_t topology,
			  hwloc_cpuset_t cpus);
void kvi_rdma_get_info(struct link *base, struct link_info *info);

/* Opens it if need be. */
int kvi_rdma_get_nic(struct rdma *rdma, struct ibv_context *verbs, struct rdma_nic **found);
void kvi_rdma_close_nics(struct rdma *rdma);
int kvi_rdma_reg_mr(struct link_nic *base, struct region *region, unsigned access);
void kvi_rdma_dereg_mr(struct link_nic *base, struct region *region);
/* For a verbs call that failed with errno: says so, and whether the memlock limit may be why. */
int kvi_rdma_refused(const struct rdma_nic *nic, const char *action, uint64_t bytes);
int kvi_set_nonblocking(int fd);

int kvi_rdma_watch_device(struct rdma_nic *nic);
void kvi_rdma_unwatch_device(struct rdma_nic *nic);
/* The NIC's link with this queue pair, or with none, all of them. */
void kvi_rdma_fail_links(struct rdma_nic *nic, const struct ibv_qp *qp, const char *cause);

int kvi_rdma_open_rings(struct rdma_link *link, struct ibv_context *verbs);
/* Takes one event from the poll group's rdma_cm channel. */
void kvi_rdma_cm_ready(struct fd_poller *poller, uint32_t events);

/* For a failure on this side, of which the peer may know nothing. */
void kvi_rdma_fail(struct rdma_link *link, const char *format, ...) PRINTF_LIKE(2, 3);
/* Starts the accounts of a new queue pair, and posts its receives. */
int kvi_rdma_queue_start(struct rdma_link *link);
void *kvi_rdma_reserve(struct link *base, size_t bytes);
void kvi_rdma_flush(struct link *base);
void kvi_rdma_start_direct(struct link *base, struct transfer *transfer);
void kvi_rdma_complete(struct rdma *rdma, const struct ibv_wc *wc);

/* `socket` is that of the lane's first RDMA link. */
int kvi_rdma_listen(struct rdma *rdma, const struct link_device *device, int socket);
/* Of the devices' addresses, the one on the lane's subnet, or nearest to it. */
struct address kvi_rdma_pick_source(const struct link_devices *devices,
				    const struct address *target);
