/*
 * Moves the segments of messages between this worker and the servers. Each is a piece, so it gets
 * the same credits, bulk paths and fencing as a push or a pull.
 */
#pragma once

#include "base/stall.h"
#include "message/messenger.h"
#include "worker/buffer.h"
#include "worker/trace.h"

/* What stands for a key's name in traces and reports. */
#define MESSAGES_NAME "(messages)"

enum segment_state {
	SEGMENT_AWAITS_STAGING, /* a thread that has time to add a region */
	SEGMENT_GROWS_STAGING,
	SEGMENT_AWAITS_WINDOW, /* behind earlier segments of its lane */
	SEGMENT_AWAITS_REPLY,
};

/* The sending of a segment, or the collecting of one that a lane has announced. */
struct segment_op {
	enum segment_state state;
	struct list node;     /* on its window, while it waits */
	struct list age_node; /* among the pending ones */
	struct stall stall;
	struct piece *piece;
	size_t bytes;

	struct segment *outgoing;
	struct buffer *buffer; /* that holds it, or NULL */

	struct block staging; /* for one that comes in */
	char first_byte;      /* instead, for one that there is no room for */
};

struct segments {
	/* Set before kvi_segments_open. */
	struct messenger *messenger;
	struct routes *routes;
	struct buffers *buffers;
	struct trace *trace; /* or NULL */

	struct slab ops;
	struct window *windows; /* by lane */
	struct list pending;    /* oldest first */
	struct list answered;   /* pieces */
	unsigned unstaged;      /* how many are SEGMENT_AWAITS_STAGING */
	bool listening;         /* a server may speak first */
};

/* Its owner is the segments. */
extern const struct route_handler kvi_segments_route_handler;

/* Close them whatever this returns. */
int kvi_segments_open(struct segments *segments);
void kvi_segments_close(struct segments *segments);

/* It leaves when the poll group is next flushed. */
void kvi_segments_send(struct segments *segments, struct segment *segment);
/* After a poll: tells the messenger of those that were sent or collected. */
void kvi_segments_advance(struct segments *segments);
/* If any is `unstaged`: adds staging for the oldest. Releases the lock. */
void kvi_segments_stage(struct segments *segments);
/* Once the links are closed. */
void kvi_segments_fail(struct segments *segments);
