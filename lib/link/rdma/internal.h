/*
 * The RDMA link's own parts:
 *
 *   library.c    loads rdma-core
 *   devices.c    finds ports and their addresses
 *   address.c    looks GIDs and partitions up in a port's tables
 *   nic.c        what a poll group's links on one port share: context, PD, CQ, registrations
 *   events.c     that context's asynchronous events
 *   driver.c     makes and destroys links
 *   connect.c    what the two ends say on their socket to connect
 *   path.c       asks rdma_cm for the path, where it can serve
 *   qp.c         a queue pair's rings and states
 *   info.c       a port's rate and counters
 *   queue.c      the data path: frames, credits and completions
 *   transfers.c  its READs and WRITEs, and a port's budget
 *   sends.c      the send queue under both
 */
#pragma once

#include "link/rdma/calls.h"
#include "link/rdma/rdma.h"
#include "link/ring.h"

#define RDMA_DEVICES "/sys/class/infiniband"

extern const struct link_ops kvi_rdma_ops;

/* A port of an open device, as it was when it was asked. */
struct port_handle {
	struct ibv_context *verbs;
	uint8_t number;
	struct ibv_port_attr attributes;
};

/* A poll group's share of the READ bytes that may be on their way into one port. */
struct read_budget {
	atomic_uint *lanes; /* that divide the server's share; NULL at a worker */
	size_t in_flight;
	struct list turns;  /* of the links that have more to read */
	uint64_t next_look; /* for silent ones */
};

struct rdma_nic {
	struct link_nic base;
	struct rdma *rdma;
	const struct link_device *device;
	struct ibv_context *verbs;
	struct ibv_device_attr limits;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct poller poller;
	struct fd_poller channel_poller, async_poller;
	bool armed;
	unsigned unacknowledged; /* CQ events */
	struct read_budget read_budget;

	bool gets_no_paths; /* from the subnet manager, so it asks for none */
	const char *alarm;  /* a cause for the next poll to break it */
	const char *broken_by;
};

/* A poll group's. */
struct rdma {
	struct link_context base;
	struct poll_group *group;
	struct rdma_event_channel *events; /* NULL until a path is asked for */
	struct fd_poller poller;
	bool lacks_cm;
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
	struct rdma_nic *nic; /* NULL until the ports are chosen */
	struct ibv_qp *qp;
	uint16_t slot, generation;
	bool may_send;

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
	uint64_t arrivals;        /* of transfers, to order them */
	struct list turn_node;    /* in its NIC's read budget */
	bool is_silent;           /* so its reads don't count there */
	uint64_t awaited_at_look; /* 1 more than `retired` was then */

	/* Setting up. */
	const struct link_devices *devices;
	unsigned preferred; /* a lane's, of those */
	struct rdma_cm_id *query;
	int (*path_found)(struct rdma_link *link, const struct ibv_sa_path_rec *record);
	int gid_index;
	uint16_t router_lid;
	bool awaits_half;
	size_t half_received;
	uint64_t connected_at; /* a worker's */
	struct link_half own, peer;
};

static inline struct rdma_link *rdma_of(struct link *link)
{
	return container_of(link, struct rdma_link, link);
}

static inline const char *nic_name(const struct rdma_nic *nic)
{
	return nic->device->name;
}

/* 0 on InfiniBand. */
static inline uint8_t roce_version_of(const struct ibv_gid_entry *entry)
{
	if (entry->gid_type == IBV_GID_TYPE_IB)
		return 0;
	return entry->gid_type == IBV_GID_TYPE_ROCE_V1 ? 1 : 2;
}

/* On RoCE, that of this address and version. On InfiniBand, where the version is 0, the port's. */
int kvi_rdma_find_gid(const struct port_handle *port, const struct ip *ip, unsigned roce_version,
		      uint8_t gid[GID_BYTES], int *index);
uint16_t kvi_rdma_first_partition(const struct port_handle *port);
int kvi_rdma_find_partition(const struct port_handle *port, uint16_t partition, int *index);

/* In Mb/s; 0 if sysfs doesn't tell. */
uint32_t kvi_rdma_port_rate(const char *device, unsigned port);
void kvi_rdma_get_info(struct link *base, struct link_info *info);

/* Opens it if need be. */
int kvi_rdma_get_nic(struct rdma *rdma, const struct link_device *device, struct rdma_nic **found);
void kvi_rdma_close_nics(struct rdma *rdma);
int kvi_rdma_reg_mr(struct link_nic *base, struct region *region, unsigned access);
int kvi_rdma_reg_ring(struct rdma_nic *nic, struct region *region, unsigned access);
void kvi_rdma_dereg_mr(struct link_nic *base, struct region *region);
/* For a verbs call that failed with errno: says so, and whether the memlock limit may be why. */
int kvi_rdma_refused(const struct rdma_nic *nic, const char *action, uint64_t bytes);
void kvi_rdma_check_released(const struct rdma_nic *nic, const char *what, int result);
int kvi_set_nonblocking(int fd);

int kvi_rdma_watch_device(struct rdma_nic *nic);
void kvi_rdma_unwatch_device(struct rdma_nic *nic);
/* The NIC's link with this queue pair, or with none, all of them. */
void kvi_rdma_fail_links(struct rdma_nic *nic, const struct ibv_qp *qp, const char *cause);
/* Its links would wait for completions that never come, and so would any later one. */
void kvi_rdma_break_nic(struct rdma_nic *nic, const char *cause);

/* These begin a lane's side and a worker's. The rest follows in the poll group's loop. */
void kvi_rdma_offer(struct rdma_link *link, int preferred, struct link_welcome *welcome);
int kvi_rdma_connect(struct rdma_link *link, const struct port_pair *pair);
/* While the link awaits it. False if the socket has ended instead. */
bool kvi_rdma_receive_half(struct rdma_link *link);
/* After an error, fails the link with this thread's message, and tells a worker. */
void kvi_rdma_check_set_up(struct rdma_link *link, int status);
/* What to check when the peer acknowledges nothing. */
const char *kvi_rdma_loss_hint(const struct rdma_link *link);
/* Gives up on the probe sooner than the queue pair's retries would. */
void kvi_rdma_check_probe(struct link *base);

/* Calls `found` now or later, with NULL if rdma_cm can't serve. */
int kvi_rdma_find_path(struct rdma_link *link,
		       int (*found)(struct rdma_link *link, const struct ibv_sa_path_rec *record));
void kvi_rdma_forget_path(struct rdma_link *link);
void kvi_rdma_close_cm(struct rdma *rdma);

/* Completes `own`, whose path is set, and posts the receives. */
int kvi_rdma_qp_open(struct rdma_link *link, const struct port_handle *port);
/* To `peer`, whose packets go to that LID. */
int kvi_rdma_qp_connect(struct rdma_link *link, uint16_t lid);
/* In nanoseconds: how long its queue pairs wait before they send a packet again. */
uint64_t kvi_rdma_ack_time(const struct rdma_nic *nic);
/* Puts it in the error state, where it neither sends nor receives. */
void kvi_rdma_qp_stop(struct rdma_link *link);
void kvi_rdma_qp_close(struct rdma_link *link);
/* On RoCE. It blocks for a second if the peer's address doesn't answer. */
int kvi_rdma_check_neighbour(struct rdma_link *link);

/* For a failure on this side, of which the peer may know nothing. */
void kvi_rdma_fail(struct rdma_link *link, const char *format, ...) PRINTF_LIKE(2, 3);
/* Starts the accounts of a new queue pair, and posts its receives. */
int kvi_rdma_queue_start(struct rdma_link *link);
void *kvi_rdma_reserve(struct link *base, size_t bytes);
void kvi_rdma_flush(struct link *base);
void kvi_rdma_start_direct(struct link *base, struct transfer *transfer);
/* After a poll that found nothing. */
void kvi_rdma_find_silent_links(struct rdma_nic *nic);
void kvi_rdma_halt(struct link *base);
void kvi_rdma_complete(struct rdma *rdma, const struct ibv_wc *wc);
