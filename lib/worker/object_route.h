/*
 * The worker's side of the protocol in wire/object.h, one request at a time: windows, inline data,
 * replies, and the one-sided read of data that a lane has only located.
 *
 * As in route.h, a piece is one request to one lane, and goes on a list when it has its answer.
 */
#pragma once

#include "worker/buffer.h"

enum object_piece_state {
	OBJECT_PIECE_IDLE,
	OBJECT_PIECE_AWAITS_WINDOW,
	OBJECT_PIECE_AWAITS_CREDIT,
	OBJECT_PIECE_AWAITS_REPLY, /* the lane may use its buffer */
	OBJECT_PIECE_READS,
	OBJECT_PIECE_RELEASES, /* what it has read; it only awaits credit for that */
	OBJECT_PIECE_ANSWERED,
};

struct object_piece {
	enum object_piece_state state;
	struct list node; /* on what its state implies */
	struct object_route *to;
	void *owner;

	/* The owner sets these before it sends the piece. */
	struct object_request request; /* except for the type, the id and the buffer's fields */
	const char *name, *after;
	struct piece_buffer buffer;
	const int *give_up; /* optional: it is skipped if this is set before it has left */

	/* The answer. With a bare -ENOENT, -ERANGE or -ETIME, the outcome has no message. */
	struct outcome outcome;
	struct object_reply reply;
	char *payload; /* of a list or a count */
	size_t payload_bytes;

	uint64_t bytes, requested, landed; /* of the data that it gets */
	struct transfer transfer;
};

/* A lane, as a worker's objects see it. */
struct object_route {
	struct route *route;
	struct list continuing,
		fresh;       /* pieces that await the window; those of ops under way first */
	struct list backlog; /* and those that await credit */
	unsigned open;
};

/* Memory that no device can reach gets its data through these, which stay in the cache. */
enum { READ_SLOTS = 8, READ_SLOT_BYTES = 128 * 1024 };

struct object_routes {
	struct routes *routes;
	struct object_route *to; /* by lane */
	struct slab pieces;
	struct list answered;

	struct block staging; /* for the slots, or with no region */
	struct transfer slots[READ_SLOTS];
	struct list free_slots;
	struct list slotless; /* pieces, which take turns */
};

void kvi_object_routes_init(struct object_routes *routes);
/* Once the routes are open. Close them whatever this returns. */
int kvi_object_routes_open(struct object_routes *routes, struct routes *links);
void kvi_object_routes_close(struct object_routes *routes);
/* Once the links are closed, and the owners have freed the pieces that they keep. */
void kvi_object_routes_clear(struct object_routes *routes);

/* NULL when memory runs out. */
struct object_piece *kvi_object_piece_new(struct object_routes *routes, void *owner);
/* One that awaits its reply while the links are open only loses its owner, and still comes back. */
void kvi_object_piece_free(struct object_routes *routes, struct object_piece *piece);

/* The request leaves when the poll group is next flushed. */
void kvi_object_piece_send(struct object_routes *routes, struct object_piece *piece, unsigned lane);
/* Answers it with nothing. */
void kvi_object_piece_skip(struct object_routes *routes, struct object_piece *piece);
