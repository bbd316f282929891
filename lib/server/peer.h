/* The workers as one lane sees them: their links, requests, replies and credits. */
#pragma once

#include "base/buffer_cache.h"
#include "base/slab.h"
#include "cluster/control_client.h"
#include "link/setup.h"
#include "message/messenger.h"
#include "server/request.h"

enum peer_state {
	PEER_VACANT,
	PEER_EXPECTED, /* it may still connect, or try another transport */
	PEER_PRESENT,
	PEER_LEFT,
	PEER_LOST, /* by an elastic job; its requests are dropped as they end */
};

/* Of the first segment for a worker, if that is too long to be inline. */
enum offer { OFFER_NONE, OFFER_ANNOUNCED, OFFER_TAKEN };

struct peer {
	struct endpoint endpoint; /* its link is NULL before it connects and after it leaves */
	struct peers *peers;
	enum peer_state state;
	unsigned rank;
	uint32_t incarnation;
	bool observer;
	bool maps; /* its link shows its direct buffers as plain memory */
	enum transport transport;

	unsigned requests, bulk_requests; /* not yet replied to; those of them that aren't inline */
	uint32_t inline_used;
	struct list staged;  /* its buffered requests, until they and all before them are whole */
	struct list replies; /* requests that await credit */
	struct list marked;  /* requests whose sources aren't all there */

	struct list segments; /* of messages for it */
	enum offer offer;

	struct link_counters counters;
	uint64_t waited_until; /* so that keys which wait for it together count once */
};

struct peers {
	struct control_client *control;
	struct messenger *messenger;
	struct peer *items; /* by rank */
	unsigned count;
	uint32_t inline_credit;
	bool started;
	struct slab requests;
	struct buffer_cache payloads;
};

/* Close them whatever this returns. */
int kvi_peers_open(struct peers *peers, struct control_client *control,
		   struct messenger *messenger);
/* Closes every link. */
void kvi_peers_disconnect(struct peers *peers);
void kvi_peers_close(struct peers *peers);
/* From here on, a link that fails is the scheduler's business. */
void kvi_peers_start(struct peers *peers);

/* Gives a rank to a new worker. With incarnation 0, it is vacant. */
void kvi_peer_expect(struct peers *peers, unsigned rank, uint32_t incarnation, bool observer);
/* Makes a link of a socket that has proved the token, or refuses it. */
void kvi_peers_accept(struct peers *peers, struct poll_group *group, struct link_offer offer,
		      int socket, const struct address *from, const struct link_hello *hello);
/* False if it still has requests here. */
bool kvi_peer_leave(struct peer *peer);
/* Call kvi_engine_cut first. The scheduler is told once the last of its requests has ended. */
void kvi_peer_lose(struct peer *peer);
void kvi_peer_confirm_rank(const struct peer *peer);
/* One of those that `requests` counts has been answered or dropped. */
void kvi_peer_end_request(struct peer *peer);

/* Of a struct link_handler. */
void kvi_peer_link_failed(struct link *link);
void kvi_peer_link_writable(struct link *link);

/* Charges a checked request to its worker, and gives it memory. False if memory ran out. */
bool kvi_peer_take(struct request *request);
/* False if it makes no sense. */
bool kvi_peer_take_mark(struct peer *peer, const struct mark_record *mark);
/* Says that so much of the result has been sent, if the link has room for that. */
void kvi_peer_mark_result(const struct request *request, uint64_t bytes);
/* Sends the reply, now or when there is credit, and then frees the request. */
void kvi_peer_reply(struct request *request);

void kvi_peer_post_segment(struct peer *peer, struct segment *segment);
/*
 * Passes a whole OP_SEND_SEGMENT to the messenger, or makes the segment on offer the result of an
 * OP_RECV_SEGMENT. -EPROTO if there is no such segment.
 */
int kvi_peer_apply_segment(struct request *request);

/* An inline buffer has no operand: it is in the record. */
static inline enum reach peer_reach(const struct peer *peer, enum access access)
{
	if (access == ACCESS_DIRECT)
		return peer->maps ? REACH_MAPPED : REACH_DIRECT;
	return access == ACCESS_STREAMED ? REACH_STREAMED : REACH_NONE;
}

static inline void peer_count_lateness(struct peer *peer, uint64_t since, uint64_t now)
{
	peer->counters.rounds_last++;
	peer->counters.waited += now - max_u64(since, peer->waited_until);
	peer->waited_until = now;
}
