/* Between the code that all links share and the folders that move the bytes. */
#pragma once

#include <stdatomic.h>

#include "link/setup.h"

/* What both ends have agreed on, and what this end brings. */
struct link_terms {
	const struct link_ops *ops;
	struct poll_group *group;
	int socket;
	bool at_lane, between_workers;
	uint32_t ring_bytes, queue_depth;
	bool same_process;
	const struct link_devices *devices;
	int device;                   /* the one of those that a lane prefers */
	const struct port_pair *pair; /* a worker's choice */
};

/* What a poll group's links of one kind share. The first of them makes it. */
struct link_context {
	const struct link_ops *ops;
};

/* A port as one poll group has opened it. It lasts as long as their context. */
struct link_nic {
	const struct link_ops *ops;
	unsigned index; /* of its registration in a region */
	bool caught_up;
	cpu_set_t cpus; /* those near it; none if that is unknown */
};

/* A shorter one is copied for less than a system call costs. */
enum { LONG_PAYLOAD_BYTES = 16 * 1024 };

/* One kind of link. transports.c lists them. */
struct link_ops {
	enum transport transport;
	size_t inline_bytes;    /* the most that is worth carrying in a record */
	size_t peer_ring_bytes; /* between workers, whose bulk data goes through the rings */

	/*
	 * A lane fills in its part of the welcome, and a worker acts on that. They may finish
	 * later, in the poll group's loop. If *link is set, it is closed after an error.
	 */
	int (*accept)(const struct link_terms *terms, struct link_welcome *welcome,
		      int fds[MAX_PASSED_FDS], struct link **link);
	int (*connect)(const struct link_terms *terms, const struct link_welcome *welcome,
		       const int fds[MAX_PASSED_FDS], struct link **link);
	/* Room for a whole frame. After NULL, call link_wake when there may be room. */
	void *(*reserve)(struct link *link, size_t bytes);
	/* Sends the reserved frames and the stream's outgoing transfers, as far as it can. */
	void (*flush)(struct link *link);
	void (*socket_ready)(struct fd_poller *poller, uint32_t events);
	void (*destroy)(struct link *link);

	/* The rest is optional. */

	/* Its socket is a Unix one, and `fds` go with the welcome; each end keeps its own. */
	bool within_host;
	size_t probe_bytes; /* of the first frame, if the path might drop only large ones */
	/* `share` links divide the poll group's budget. */
	uint64_t (*limit_ring)(const struct poll_group *group, unsigned share);
	/* kvi_link_send, for a payload that is better not copied to reserved room. */
	bool (*send_long)(struct link *link, const void *head, size_t head_bytes,
			  const void *payload, size_t bytes);
	/* After a flush: whether some frames will leave only if the link is polled. */
	bool (*is_backlogged)(struct link *link);
	void (*close_context)(struct link_context *context);
	void (*check_path)(struct link *link);
	void (*get_info)(struct link *link, struct link_info *info);

	/* For a peer to reach buffers by itself: `expose`, with `map` or `start_direct`. */
	bool (*expose)(struct link *link, const struct region *region, const void *buffer,
		       bool write, struct remote_buffer *remote);
	void (*withdraw)(struct link *link, const struct region *region);
	/* It may note the region in the link's `recent`, until it is unmapped. */
	char *(*map)(struct link *link, struct remote_buffer remote, size_t bytes);
	struct held_region *(*find_mapped)(struct link *link, uint32_t rkey); /* goes with `map` */
	void (*start_direct)(struct link *link, struct transfer *transfer);
	/* When the link fails, and before `destroy`: stops the device's work on its transfers. */
	void (*halt)(struct link *link);

	/* For a link that drives a device: all three. The last two may run on any thread. */
	int (*find_devices)(const struct options *options, struct link_devices *devices);
	int (*register_region)(struct link_nic *nic, struct region *region, unsigned access);
	void (*deregister_region)(struct link_nic *nic, struct region *region);
};

/* setup.c: the two sides of the greeting, for one kind of link. */
int kvi_link_dial(const struct link_ops *ops, struct link_connector *connector,
		  const struct link_target *target, struct link **link);
int kvi_link_answer(const struct link_ops *ops, struct poll_group *group, int socket,
		    const struct link_hello *hello, const struct link_offer *offer,
		    struct link **link);

/* Gives it an index. */
void kvi_poll_group_add_nic(struct poll_group *group, struct link_nic *nic);
/*
 * Registers every region with the NIC, now and from now on. That waits for a link's probe: the link
 * then has the locked memory that it needs, and a port that reaches nobody costs none.
 */
void kvi_poll_group_catch_up(struct poll_group *group, struct link_nic *nic);
/* The poll group's share of the locked memory, for its links' rings. */
uint64_t kvi_poll_group_memlock(const struct poll_group *group);

/* From here on kvi_link_close undoes everything, and closes the socket. */
void kvi_link_init(struct link *link, const struct link_terms *terms);
void kvi_link_info_add(struct link_info *info, const char *counter, uint64_t value, bool is_retry);

/* Has the link flushed when the poll group next is. */
static inline void link_wake(struct link *link)
{
	if (list_empty(&link->dirty_node))
		list_append(&link->group->dirty, &link->dirty_node);
}

void kvi_link_flush(struct link *link);
/* Writes a frame's header and gives the room after it, or NULL. */
char *kvi_link_frame(struct link *link, enum frame_type type, size_t bytes);
void kvi_link_receive(struct link *link, struct frame frame, const char *body);

static inline bool frame_is_bulk(const struct frame *frame)
{
	return frame->type == FRAME_DATA || frame->type == FRAME_STORE;
}

void kvi_stream_start(struct link *link, struct transfer *transfer);
/* A worker's memory that a lane names. NULL fails the link. */
char *kvi_stream_locate(struct link *link, const struct frame_span *span, uint64_t bytes,
			bool store);
void kvi_stream_ask(struct link *link);
void kvi_stream_answer(struct link *link, const struct frame_fetch *fetch);
/* Where a bulk frame's payload goes. NULL fails the link. Then say when all of it is there. */
char *kvi_stream_target(struct link *link, const struct bulk_header *header);
void kvi_stream_landed(struct link *link, const struct bulk_header *header);
/* An outgoing transfer's memory is no longer needed. */
void kvi_stream_sent(struct link *link, struct transfer *transfer);
/* For links that can't send from the transfer's own memory: copies it into frames. */
void kvi_stream_copy_out(struct link *link);

void kvi_bounce_init(struct bounce *bounce);
/* With a copy of the link's, once that is destroyed and its peer can reach nothing. */
void kvi_bounce_close(struct bounce *bounce);
/* False if the transfer must go in frames. */
bool kvi_bounce_start(struct link *link, struct transfer *transfer);
void kvi_bounce_flush(struct link *link);
void kvi_bounce_accept(struct link *link, const struct frame_bounce *offer);
void kvi_bounce_copy(struct link *link, const struct frame_copy *order, bool drain);
void kvi_bounce_confirmed(struct link *link, struct frame_copied copied);
void kvi_bounce_moved(struct link *link, struct transfer *transfer);

/* For a transfer that `start_direct` was given. */
static inline void link_finish_direct(struct link *link, struct transfer *transfer)
{
	if (transfer->room.bytes)
		kvi_bounce_moved(link, transfer);
	else
		list_append(&link->group->finished, &transfer->node);
}

/* For a write that finished as `unacknowledged`. If it is still on a list, once is enough. */
static inline void link_acknowledge(struct link *link, struct transfer *transfer)
{
	transfer->unacknowledged = false;
	if (list_empty(&transfer->node))
		list_append(&link->group->finished, &transfer->node);
}

static inline size_t bulk_payload(const struct bulk_header *header)
{
	return header->frame.bytes - sizeof(header->span);
}

static inline unsigned poll_group_most_links(const struct poll_group *group)
{
	return group->link_count + group->peer_count;
}

/* The deepest queues that each link can have, with at most 32767 completions in all. */
static inline uint32_t link_queue_depth(const struct poll_group *group)
{
	return clamp_u64(16000 / (poll_group_most_links(group) + 1), MIN_QUEUE_DEPTH,
			 MAX_QUEUE_DEPTH);
}
