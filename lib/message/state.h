/*
 * The state behind messenger.h, under one lock.
 *
 *   messenger.c      peers, the inbox, and the end
 *   outgoing.c  sending and credit
 *   calls.c     how a send ends: waiting, on_done, and stalls
 *   contents.c  the memory of a message that has come
 *   incoming.c  the message thread
 *   relay.c     the scheduler as a transport
 *
 * Memory is bounded for each pair of nodes by a window, plus one message of any size. A request
 * holds its sender's window until the handler has returned, not until it is answered, so that a
 * server may keep requests for as long as it likes. While a window of replies is still untaken, no
 * more of that peer's requests are handled; so replying never has to block.
 */
#pragma once

#include "base/slab.h"
#include "base/stall.h"
#include "message/messenger.h"
#include "wire/message.h"

/* One of this node's roles, and a role and rank that it deals with. */
struct message_channel {
	enum kvl_role own_role, role;
	unsigned rank;
	uint32_t incarnation; /* of a worker */
	bool system;
	struct message_channel *next_retired;

	struct list unsent;                   /* outgoing requests, until the window has room */
	struct list unanswered;               /* those that it had room for */
	uint64_t requests_out, replies_out;   /* bytes that the peer hasn't credited */
	uint64_t requests_owed, replies_owed; /* and that we haven't */

	struct incoming *arriving; /* until its last segment has come */
	struct list requests;      /* incoming, until they are handled */
	struct list turn_node;     /* on the messenger's list of those that have some */

	/* By the scheduler: segments go in pieces, under a window of their own. */
	struct list relay_queue;
	size_t relay_sent; /* of the first in the queue */
	uint64_t relay_out, relay_owed;
	char *relay_segment; /* NULL while one is skipped */
	size_t relay_bytes, relay_received;
};

/* One kvl_send, or one kvl_reply_in_place. */
struct call {
	struct list node;             /* on the messenger's list of those that are finished */
	struct borrowed borrowed;     /* of a reply, which has no envelope */
	struct kvl_envelope envelope; /* its parts are our copy */
	size_t unfinished;            /* destinations */
	struct failure *failure;
	int status;
	bool is_system;
};

struct outgoing {
	struct list node;
	struct message_channel *to;
	struct call *call; /* NULL for a copied reply or a credit */
	bool answered;
	struct stall stall;
	char *head;
	char *copy; /* of the parts that are apart, unless the call keeps them */
	struct segment *segments;
	size_t segments_out;
};

/* A message's segments, which a program can keep for longer than the message or the node. */
struct kvl_kept {
	atomic_size_t holders;
	char *head;
	size_t head_bytes;
	uint32_t part_count;
	struct kvl_part parts[];
};

struct incoming {
	struct list node;
	struct message_channel *from;
	struct message_header header;
	uint64_t charge;
	bool handed_out;
	bool too_big;       /* a part was skipped */
	uint32_t next_part; /* that may still be to come */
	struct kvl_kept *contents;
	struct kvl_message message;
};

/* What a transport has brought. */
struct arrival {
	struct list node;
	enum kvl_role from;
	unsigned rank;
	uint32_t incarnation;
	char *data;   /* NULL if it was skipped */
	size_t bytes; /* of a segment; 0 for the control message */
	struct control_message control[];
};

struct messenger {
	struct control_client *control;
	const struct messenger_hooks *hooks;
	void *owner;
	uint64_t window;
	struct thread thread;

	pthread_mutex_t transmit_lock; /* keeps segments in order on their way out; taken first */
	pthread_mutex_t lock;
	pthread_cond_t work, changed;
	struct failure end; /* set once the job is over */
	bool stopping, sealed, paused;
	bool busy; /* the message thread is in the program's code */
	void (*handler)(void *context, struct kvl_message *request);
	void *handler_context;

	struct message_channel **channels;
	struct message_channel *retired; /* the program may still hold their requests */
	bool *left;                      /* by worker */
	uint32_t *incarnations;          /* likewise: the latest */
	struct slab calls, outgoings, incomings;
	struct list ready;     /* segments, for links */
	struct list inbox;     /* arrivals */
	struct list turns;     /* channels with requests that can be handled */
	struct list deferred;  /* system requests */
	struct list postponed; /* replies to the program, while it is paused */
	uint64_t retries;
	struct list finished; /* calls whose on_done or release is due */
	uint64_t next_look;   /* for stalls of the calls that nobody waits for; NEVER with none */
};

/* messenger.c */
unsigned kvi_messenger_role_size(const struct messenger *messenger, enum kvl_role role);
/* NULL when memory runs out. */
struct message_channel *kvi_messenger_channel(struct messenger *messenger, enum kvl_role own_role,
					      enum kvl_role role, unsigned rank, bool system);
struct phrase kvi_messenger_name(const struct messenger *messenger,
				 const struct message_channel *peer);
/* Fails the job, with this thread's error. */
void kvi_messenger_break(struct messenger *messenger, int status);
void kvi_messenger_worker_left(struct messenger *messenger, unsigned rank);
/* Harmless if it is known already. */
void kvi_messenger_worker_came(struct messenger *messenger, unsigned rank, uint32_t incarnation);
/* Unlocks, and hands the ready segments to their links. */
void kvi_messenger_unlock(struct messenger *messenger);

/* The message thread unlocks for the program's code, and locks again. */
void kvi_messenger_call_out(struct messenger *messenger);
void kvi_messenger_come_back(struct messenger *messenger);

static inline bool peer_has_left(const struct messenger *messenger,
				 const struct message_channel *peer)
{
	return peer->role == KVL_ROLE_WORKER &&
	       (messenger->left[peer->rank] ||
		peer->incarnation != messenger->incarnations[peer->rank]);
}

/* What a message takes of a window. */
static inline uint64_t message_charge(const struct kvl_part *parts, size_t count)
{
	uint64_t charge = 512;

	for (size_t i = 0; i < count; i++)
		charge += parts[i].bytes + 2 * PART_ALIGNMENT;
	return charge;
}

/* outgoing.c */
void kvi_outgoing_release(struct messenger *messenger, struct message_channel *peer);
/* For a reply or a credit, which wait for nothing. Unless borrowed, the parts are copied. */
int kvi_outgoing_post(struct messenger *messenger, struct message_channel *peer,
		      const struct message_header *header, const struct kvl_part *parts,
		      const struct borrowed *borrowed);
void kvi_outgoing_segment_sent(struct messenger *messenger, struct segment *segment);
/* A status other than 0 comes with this thread's error. */
void kvi_outgoing_answered(struct messenger *messenger, struct outgoing *request, int status);
void kvi_outgoing_abandon_all(struct messenger *messenger);
int kvi_parts_check(const struct kvl_part *parts, size_t count);

/* calls.c */
/* It has one step unfinished, for its maker. NULL when memory runs out. */
struct call *kvi_call_new(struct messenger *messenger, const struct kvl_envelope *envelope);
/* The first failure counts. It comes with this thread's error. */
void kvi_call_fail(struct call *call, int status);
void kvi_call_step_done(struct messenger *messenger, struct call *call);
void kvi_call_free(struct messenger *messenger, struct call *call);
/* On the message thread: tells the program of the first finished call. */
void kvi_calls_announce(struct messenger *messenger);
/* Likewise: reports a stall that no waiter would. */
void kvi_calls_watch(struct messenger *messenger);
/* For a call with no on_done. Frees it, and returns its result. */
int kvi_call_await(struct messenger *messenger, struct call *call);

/* contents.c */
/* Takes over a checked first segment, unless memory runs out: NULL. */
struct kvl_kept *kvi_contents_new(char *head, size_t bytes, uint32_t part_count);

/* incoming.c */
void *kvi_incoming_main(void *argument);
void kvi_incoming_take_arrival(struct messenger *messenger);
void kvi_incoming_segment(struct messenger *messenger, struct message_channel *peer, char *data,
			  size_t bytes);
void kvi_incoming_offer_turn(struct messenger *messenger, struct message_channel *peer);
void kvi_incoming_free(struct messenger *messenger, struct incoming *message);

/* relay.c */
void kvi_relay_send(struct messenger *messenger, struct message_channel *peer);
void kvi_relay_receive(struct messenger *messenger, const struct control_relay *relay);
