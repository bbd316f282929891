/* What links exchange: the greeting that sets one up, and then frames. */
#pragma once

#include "wire/port.h"

enum { MIN_RING_BYTES = 4 * 1024, MAX_RING_BYTES = 4 * 1024 * 1024 };
enum { MIN_QUEUE_DEPTH = 16, MAX_QUEUE_DEPTH = 128 };

/* From a worker, once it has proved the token to a lane. */
struct link_hello {
	uint32_t worker, incarnation;
	uint32_t transport;
	uint32_t ring_bytes, queue_depth; /* the most that it can afford */
};
WIRE_SIZE(struct link_hello, 20);

struct link_welcome {
	int32_t status; /* 0, or `reason` says why the lane can't offer this transport */
	uint32_t ring_bytes, queue_depth;
	uint32_t inline_credit;
	uint32_t port_count;
	char reason[REASON_MAX];
	/* For a link that drives a device. Only `port_count` are sent, the lane's own first. */
	struct link_port ports[MAX_PORTS_OFFERED];
};
enum { WELCOME_HEAD_BYTES = offsetof(struct link_welcome, ports) };
_Static_assert(WELCOME_HEAD_BYTES == 660, "struct link_welcome changed on the wire");

/* On an shm link's socket. With a descriptor it shares a region, and without it withdraws one. */
struct region_notice {
	uint32_t id;
};

enum frame_type {
	FRAME_RECORD = 1, /* wire/record.h */
	FRAME_WRAP,       /* rings only: the next frame is at the start */
	FRAME_PROBE,      /* a lane echoes it, which shows that data gets through */
	FRAME_FETCH,      /* lane to worker: struct frame_fetch */
	FRAME_DATA,       /* worker to lane: struct frame_span, then bytes of the oldest fetch */
	FRAME_STORE,      /* lane to worker: struct frame_span, then bytes for a destination */
	FRAME_BOUNCE,     /* worker to lane, once: struct frame_bounce */
	FRAME_FILL,       /* lane to worker: struct frame_copy, from a source */
	FRAME_DRAIN,      /* lane to worker: struct frame_copy, to a destination */
	FRAME_COPIED,     /* worker to lane: struct frame_copied */
};

struct frame {
	uint32_t type;
	uint32_t bytes; /* that follow */
};
WIRE_SIZE(struct frame, 8);

/* A place in a buffer of one of the worker's requests. */
struct frame_span {
	uint64_t request, offset;
};

struct frame_fetch {
	struct frame_span span;
	uint64_t bytes;
};

/* A bounce buffer, named as a direct buffer is. Its size is a power of two. */
struct frame_bounce {
	uint64_t address;
	uint32_t rkey, bytes;
};
WIRE_SIZE(struct frame_bounce, 16);
enum { MIN_BOUNCE_BYTES = 128 * 1024 };

struct frame_copy {
	struct frame_span span;
	uint32_t offset; /* in the bounce buffer */
	uint32_t bytes;
};
WIRE_SIZE(struct frame_copy, 24);

/* How many more of each the worker has done. Drains count only where a device moves the data. */
struct frame_copied {
	uint32_t fills, drains;
};
WIRE_SIZE(struct frame_copied, 8);

/* What comes before the payload of FRAME_DATA and FRAME_STORE. */
struct bulk_header {
	struct frame frame;
	struct frame_span span;
};
WIRE_SIZE(struct bulk_header, 24);

/* How many fetches a lane may have unanswered on a link. */
enum { FETCH_WINDOW = 32 };
/* The most that one fetch or store covers. */
enum { MAX_STREAM_BYTES = 1024 * 1024 };
