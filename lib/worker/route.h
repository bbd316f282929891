/*
 * The worker's side of the protocol with the lanes: credits, inline data, one-sided reads and
 * replies. It knows nothing of keys, ops or messages.
 *
 * A piece is one request to one lane. Its owner fills it in and starts it. When it has its answer
 * it is appended to a list of the owner's, as a work request is to a completion queue.
 */
#pragma once

#include "base/slab.h"
#include "cluster/control_client.h"
#include "link/link.h"
#include "request/outcome.h"
#include "wire/record.h"

/* A lane, as a worker sees it. */
struct route {
	struct routes *routes;
	struct link *link; /* NULL once the job has failed */
	unsigned server;
	enum transport transport;
	struct list backlog; /* pieces that await credit */
	struct list marks;   /* pieces whose marks do */
	uint32_t inline_used;
	struct link_counters counters;
};

/* For the only record that is no answer. It is called while the links are polled. */
struct route_handler {
	int (*segment)(void *owner, struct route *route, const struct record *record);
};

/* Objects have pieces of their own, whose ids have OBJECT_ID_BIT. These run during a poll too. */
struct object_handler {
	int (*reply)(void *owner, struct route *route, const struct record *record);
	void (*writable)(void *owner, struct route *route);
	char *(*locate)(void *owner, struct route *route, const struct frame_span *span,
			size_t bytes, bool store);
	void (*has_read)(void *owner, struct transfer *transfer);
};

struct routes {
	struct control_client *control;
	const struct route_handler *handler;
	void *owner;
	const struct object_handler *object_handler;
	void *object_owner;
	struct poll_group group;
	struct route *to; /* by lane */
	size_t count;
	struct slab pieces;
	struct failure failure; /* the job's; the links are closed when it is set */
	bool retired;           /* the worker leaves, and needs its links no more */
};

enum piece_state {
	PIECE_IDLE,
	PIECE_AWAITS_CREDIT,  /* in its route's backlog */
	PIECE_AWAITS_REPLY,   /* the lane may use its buffers */
	PIECE_AWAITS_VALUE,   /* which it reads one-sided */
	PIECE_AWAITS_VERSION, /* likewise, after the value */
	PIECE_ANSWERED,       /* on its owner's list, until that makes it idle or done */
	PIECE_DONE,
};

struct piece_buffer {
	char *start;                 /* NULL if there is none */
	const struct region *region; /* NULL for ordinary memory */
};

/* How the lane is to reach a buffer that isn't inline. */
static inline enum access route_offer(const struct route *route, struct piece_buffer buffer,
				      bool write, struct remote_buffer *remote)
{
	if (kvi_link_expose(route->link, buffer.region, buffer.start, write, remote))
		return ACCESS_DIRECT;
	if (!write || !route->link->maps) /* a mapped result bounces only behind a source */
		kvi_bounce_offer(route->link);
	return ACCESS_STREAMED;
}

/* Whether a one-sided read can land there. */
static inline bool route_can_read_into(const struct route *route, const struct region *region)
{
	return link_has_registered(route->link, region) && region->access & REGION_LOCAL_WRITE;
}

/* The text that follows a reply with a failure, of less than REASON_MAX bytes. */
void kvi_route_read_refusal(const struct route *route, const struct record *record,
			    char message[REASON_MAX]);

struct piece;

/* For a piece whose buffers are copied from or to a device while the lane has it. */
struct pacing {
	/* The owner's, or NULL: so much of the result has arrived. It runs during a poll. */
	void (*take_mark)(struct piece *piece, uint64_t bytes);
	uint64_t missing; /* of the source's end */
	bool is_mark_due;
};

struct piece {
	enum piece_state state;
	bool is_inline;
	struct route *route;
	struct list node; /* in the backlog, and then on `answered` */

	/* The owner sets these before it starts the piece. */
	struct list *answered;
	struct piece_buffer src, dst;
	struct request_sizes sizes;
	bool prefers_mapping;          /* to going inline, where the lane can map its buffers */
	struct request_record request; /* from `kind` to `after`, except the accesses and the id */

	/* These are for the owner's own use. */
	void *owner;
	struct piece *next;
	struct key_stripe *stripe;
	struct span range;
	struct piece_buffer parked_dst;

	/* The answer. The reply is valid unless there is a failure, which the owner must clear. */
	struct outcome outcome;
	struct reply_record reply;

	struct pacing pacing;
	struct list mark_node;
	struct transfer transfer;
};

/* Makes the routes, with no links. Close them whatever this returns. */
int kvi_routes_open(struct routes *routes, struct control_client *control,
		    const struct route_handler *handler, void *owner);
/* Closes every link. Pieces that are under way get no answer, and their owners must free them. */
void kvi_routes_disconnect(struct routes *routes);
/* After that, and after every region is deregistered. */
void kvi_routes_close(struct routes *routes);

static inline bool routes_are_open(const struct routes *routes)
{
	return !routes->failure.status && !routes->retired;
}

/* After a poll: goes on with the pieces whose one-sided reads have finished. */
void kvi_routes_finish_reads(struct routes *routes);
/* Before a region is unmapped. */
void kvi_routes_withdraw(struct routes *routes, const struct region *region);

/* An idle piece with no buffers. NULL when memory runs out. */
static inline struct piece *piece_new(struct route *route, void *owner, struct list *answered)
{
	struct piece *piece = slab_take(&route->routes->pieces);

	if (!piece)
		return NULL;
	piece->state = PIECE_IDLE;
	piece->route = route;
	piece->answered = answered;
	piece->src = piece->dst = (struct piece_buffer){0};
	piece->owner = owner;
	piece->next = NULL;
	piece->outcome.status = 0;
	piece->pacing = (struct pacing){0};
	return piece;
}

static inline void piece_drop_mark(struct piece *piece)
{
	if (piece->pacing.is_mark_due)
		list_remove(&piece->mark_node);
	piece->pacing.is_mark_due = false;
}

/* One that is under way may be freed only after the links are closed. */
static inline void piece_free(struct piece *piece)
{
	if (piece->state == PIECE_AWAITS_CREDIT || piece->state == PIECE_ANSWERED) {
		list_remove(&piece->node);
		outcome_clear(&piece->outcome);
	}
	piece_drop_mark(piece);
	slab_give(&piece->route->routes->pieces, piece);
}

static inline bool piece_is_under_way(const struct piece *piece)
{
	return piece->state != PIECE_IDLE && piece->state != PIECE_DONE;
}

/* The request leaves when the poll group is next flushed. */
void kvi_piece_send(struct piece *piece);
/* Before or after that: all of the source is there but so much, which only gets less. */
void kvi_piece_mark_source(struct piece *piece, uint64_t missing);
/*
 * Answers a pull by reading the stripe one-sided from `offset` on, if it still has the version of
 * the lane's `last` reply. If it hasn't, or the link can't do that, the request is sent.
 */
void kvi_piece_read(struct piece *piece, const struct reply_record *last, uint64_t offset);
