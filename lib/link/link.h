/*
 * A link joins a worker to a lane, or to another worker, which then takes the lane's end and
 * exchanges only records. It moves bytes and knows nothing of keys:
 *
 *   records    ordered, under credits. Nothing leaves before the poll group is flushed.
 *   transfers  reads and writes of a peer's buffer. A device moves them where both sides are
 *              registered, and they are streamed otherwise. They have no order among themselves,
 *              and records pass them. A record sent after a finished write arrives after its data.
 *   mapping    on shm, a peer's buffer as plain memory.
 *
 * A device's write finishes as soon as it is posted, so that a record can follow straight behind
 * it. It is then `unacknowledged`: the device may read its source again. It comes back a second
 * time when that is over, at the latest when the link fails or is closed.
 *
 * A link that fails stays failed, and its unfinished transfers never finish.
 */
#pragma once

#include "base/error.h"
#include "base/heap.h"
#include "link/bounce.h"
#include "link/poll_group.h"
#include "mem/region.h"
#include "wire/frame.h"
#include "wire/link_info.h"

struct link;

/* These may send records and start transfers, but must not flush the poll group or close a link. */
struct link_handler {
	/* The data is gone after the call, and the peer may be able to change it meanwhile. */
	void (*record)(struct link *link, const void *data, size_t bytes);
	/* There may be room again, after kvi_link_reserve found none. */
	void (*writable)(struct link *link);
	void (*failed)(struct link *link);
	/* Workers only: the memory that a lane fetches or stores. NULL if it has no right to it. */
	char *(*locate)(struct link *link, const struct frame_span *span, size_t bytes, bool store);
};

/* How a peer reaches a buffer without its owner's CPU. */
struct remote_buffer {
	uint64_t address;
	uint32_t rkey; /* its MR's, or the id of its shared region */
};

struct transfer {
	/* The caller's. */
	void *owner;
	bool write;
	bool direct; /* `remote` is valid */
	int32_t priority;
	char *local; /* NULL, on a worker's direct read of 8 bytes, puts them in `word` */
	const struct region *region; /* that holds `local` */
	size_t bytes;
	struct remote_buffer remote; /* of the start of the peer's buffer */
	struct frame_span span;      /* its request, and the offset in it */
	/* Empty, or on a link that maps, room in its bounce buffer that stands for `local`. */
	struct bounce_room room;

	/* The link's. `node` puts it on the poll group's list when it has finished. */
	struct link *link;
	struct list node;
	bool unacknowledged;
	struct heap_entry order;
	size_t progress;
	struct bulk_header header;
	uint64_t word;
};

/* Transfers in frames; see stream.c. */
struct stream {
	struct list unasked, asked; /* a lane's reads */
	unsigned asked_count;
	struct list outgoing;     /* a lane's writes, or a worker's answers */
	struct transfer *answers; /* FETCH_WINDOW of them, used in turn */
	uint64_t answers_queued, answers_sent;
};

/* A peer's region that a lane has lately reached. One of size 0 stands for none. */
struct mapping {
	uintptr_t base;
	size_t size;
	uint32_t rkey;
};
enum { RECENT_MAPPINGS = 8 };

struct link {
	/* For the owner. */
	void *owner;
	const struct link_handler *handler; /* at first the poll group's */
	enum transport transport;
	bool maps; /* a lane reaches exposed buffers by kvi_link_map, and not by transfers */
	size_t inline_max;      /* the most that should ride in a record */
	uint32_t inline_credit; /* the lane's grant */
	struct failure failure;

	const struct link_ops *ops;
	struct poll_group *group;
	int socket;
	struct fd_poller socket_poller;
	struct list dirty_node;
	size_t max_frame;
	int mr_index; /* the index of its device's registration in a region, or -1 */
	bool at_lane;
	bool proven;    /* the probe came back */
	bool starved;   /* a record found no room */
	bool probe_due; /* to be sent or echoed */
	bool backlogged;
	struct stream stream;
	struct bounce bounce;
	struct mapping recent[RECENT_MAPPINGS]; /* by rkey, modulo their number */
};

/* Room for a record, to be filled before any other call. NULL when out of credit. */
void *kvi_link_reserve(struct link *link, size_t bytes);

/*
 * A record of a head and a payload, either of which may be gone after the call. False when out of
 * credit. It has at most link_max_record() bytes.
 */
bool kvi_link_send(struct link *link, const void *head, size_t head_bytes, const void *payload,
		   size_t bytes);

static inline size_t link_max_record(const struct link *link)
{
	return link->max_frame - sizeof(struct frame);
}

/* Says how the peer can reach a buffer. False if it must be streamed. */
bool kvi_link_expose(struct link *link, const struct region *region, const void *buffer, bool write,
		     struct remote_buffer *remote);
/* Before an exposed region is unmapped. */
void kvi_link_withdraw(struct link *link, const struct region *region);

/* kvi_link_map, when the region isn't among the recent ones. */
char *kvi_link_map_afresh(struct link *link, struct remote_buffer remote, uint64_t offset,
			  size_t bytes);

/* Valid until the poll group is polled. A bad address or rkey fails the link and gives NULL. */
static inline char *kvi_link_map(struct link *link, struct remote_buffer remote, uint64_t offset,
				 size_t bytes)
{
	const struct mapping *recent = &link->recent[remote.rkey % RECENT_MAPPINGS];
	uint64_t start;

	if (recent->rkey == remote.rkey &&
	    !__builtin_add_overflow(remote.address, offset, &start) && start < recent->size &&
	    bytes <= recent->size - start)
		return (char *)(recent->base + start);
	return kvi_link_map_afresh(link, remote, offset, bytes);
}

/* A peer's region, which stays mapped until the last of its holders lets go. */
struct held_region {
	struct region region;
	unsigned holders;
};

/*
 * After kvi_link_map has succeeded: keeps that address valid until kvi_link_release, even if the
 * link is closed. NULL within one process, where nothing has to be kept.
 */
struct held_region *kvi_link_hold(struct link *link, uint32_t rkey);
/* Harmless on NULL. */
void kvi_link_release(struct held_region *held);

static inline struct remote_buffer link_bounce_buffer(const struct link *link)
{
	return (struct remote_buffer){link->bounce.offer.address, link->bounce.offer.rkey};
}

/* Whether direct transfers can use this local memory. */
static inline bool link_has_registered(const struct link *link, const struct region *region)
{
	return link->mr_index >= 0 && region && region->mrs[link->mr_index].mr;
}

/* A streamed transfer, which only a lane can start, has at most MAX_STREAM_BYTES. */
void kvi_link_start(struct link *link, struct transfer *transfer);
/* Whether a worker's link is still sending from a request's buffer. */
bool kvi_link_is_sending(const struct link *link, uint64_t request);

/* Fails a link whose data has long gone unacknowledged. The poll group needs a peer_timeout. */
void kvi_link_check_path(struct link *link);

/* Asks the kernel about the network under a link, which is slow. `host` is this end's name. */
void kvi_link_get_info(struct link *link, const char *host, struct link_info *info);

/* Tells the handler, unless the link has failed already. */
void kvi_link_fail(struct link *link, int status, const char *format, ...) PRINTF_LIKE(3, 4) COLD;

/*
 * When this returns, the peer can reach none of our memory, except regions that an shm link has
 * exposed: see kvi_region_unshare. Harmless on NULL.
 */
void kvi_link_close(struct link *link);
