/* Between the code that all links share and the three that move the bytes. */
#pragma once

#include <stdatomic.h>

#include "link/link.h"

struct link_ops {
	/* Room for a whole frame. After NULL, call link_wake when there may be room. */
	void *(*reserve)(struct link *link, size_t bytes);
	/* Sends the reserved frames and the stream's outgoing transfers, as far as it can. */
	void (*flush)(struct link *link);
	void (*socket_ready)(struct fd_poller *poller, uint32_t events);
	void (*destroy)(struct link *link);

	/* Optional. */
	bool (*expose)(struct link *link, const struct region *region, const void *buffer,
		       bool write, struct handle *handle);
	void (*withdraw)(struct link *link, const struct region *region);
	char *(*map)(struct link *link, struct handle handle, size_t bytes);
	void (*start_direct)(struct link *link, struct transfer *transfer);
};

/* What both ends have agreed on. */
struct link_terms {
	struct poll_group *group;
	int socket;
	bool at_lane;
	uint32_t ring_bytes, queue_depth;
};

/* From here on kvi_link_close undoes everything, and closes the socket. */
void kvi_link_init(struct link *link, const struct link_ops *ops, const struct link_terms *terms,
		   enum transport transport, size_t inline_wish);

/* Has the link flushed when the poll group next is. */
static inline void link_wake(struct link *link)
{
	if (list_empty(&link->dirty_node))
		list_append(&link->group->dirty, &link->dirty_node);
}

void kvi_link_flush(struct link *link);
/* Writes a frame's header and gives the room after it, or NULL. */
char *kvi_link_frame(struct link *link, enum frame_type type, size_t bytes);
void kvi_link_receive(struct link *link, const struct frame *frame, const char *body);

static inline bool frame_is_bulk(const struct frame *frame)
{
	return frame->type == FRAME_DATA || frame->type == FRAME_STORE;
}

void kvi_stream_start(struct link *link, struct transfer *transfer);
void kvi_stream_ask(struct link *link);
void kvi_stream_answer(struct link *link, const struct frame_fetch *fetch);
/* Where a bulk frame's payload goes. NULL fails the link. Then say when all of it is there. */
char *kvi_stream_target(struct link *link, const struct bulk_header *header);
void kvi_stream_landed(struct link *link, const struct bulk_header *header);
/* An outgoing transfer's memory is no longer needed. */
void kvi_stream_sent(struct link *link, struct transfer *transfer);
/* For links that can't send from the transfer's own memory: copies it into frames. */
void kvi_stream_copy_out(struct link *link);

static inline size_t bulk_payload(const struct bulk_header *header)
{
	return header->frame.bytes - sizeof(header->span);
}

/* The deepest queues that the poll group can afford for each link; at most 32767 completions in
 * all. */
static inline uint32_t link_queue_depth(const struct poll_group *group)
{
	return clamp_u64(16000 / (group->link_count + 1), MIN_QUEUE_DEPTH, MAX_QUEUE_DEPTH);
}
