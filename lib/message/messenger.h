/*
 * A node's messages: requests and replies between any two roles, and the thread that handles them.
 *
 * Transports only move segments, in order: a link between a worker and a server, and the scheduler
 * between any other two. The library's own requests ("system") always go by the scheduler, which
 * keeps them in order with the creating and dropping of keys.
 */
#pragma once

#include "base/list.h"
#include "cluster/control_client.h"

struct messenger;

struct segment {
	struct list node; /* the transport's, until it says that the segment is sent */
	const char *data;
	size_t bytes;
	unsigned rank;        /* of the destination */
	uint32_t incarnation; /* if that is a worker; it is not for a later one of that rank */
	struct outgoing *message;
};

struct messenger_hooks {
	/*
	 * Takes a segment for the link to a worker or a server. It may say at once that it is sent.
	 */
	void (*transmit)(void *owner, enum kvl_role to, struct segment *segment);
	/* Handles a system request, and answers it, or returns false to see it again at a retry. */
	bool (*serve)(void *owner, struct kvl_message *request);
};

/* Once the node has its ranks. Close it if it is set, even on an error. */
int kvi_messenger_open(struct control_client *control, const struct messenger_hooks *hooks,
		       void *owner, struct messenger **opened);
int kvi_messenger_start(struct messenger *messenger);
/* Fails all that is pending. No transport may touch a segment again. */
void kvi_messenger_end(struct messenger *messenger, const struct failure *failure);
/* Waits for the handler that is running. Both are harmless on NULL. */
void kvi_messenger_stop(struct messenger *messenger);
void kvi_messenger_close(struct messenger *messenger);

/*
 * For transports, from any thread and under any lock. `data` is from malloc, and is taken over. It
 * is NULL for a segment that was skipped for lack of memory, which fails its send.
 */
void kvi_messenger_deliver(struct messenger *messenger, enum kvl_role from, unsigned rank,
			   uint32_t incarnation, char *data, size_t bytes);
void kvi_messenger_sent(struct messenger *messenger, struct segment *segment);
void kvi_messenger_relayed(struct messenger *messenger, const struct control_message *message);

/* The envelope is of our size. Without on_done it waits. */
int kvi_messenger_send(struct messenger *messenger, const struct kvl_envelope *envelope,
		       bool system);
/* Gives the error with which that would now refuse to begin. */
int kvi_messenger_check(struct messenger *messenger, const struct kvl_envelope *envelope);
int kvi_messenger_reply(struct messenger *messenger, struct kvl_message *request,
			const struct kvl_part *parts, size_t count);

/* Whom to tell when a reply has no more need of its parts. */
struct borrowed {
	void (*release)(void *context);
	void *context;
};

int kvi_messenger_reply_in_place(struct messenger *messenger, struct kvl_message *request,
				 const struct kvl_part *parts, size_t count,
				 const struct borrowed *borrowed);
/* Answers with this thread's error. */
void kvi_messenger_refuse(struct messenger *messenger, struct kvl_message *request, int status);

/* These need no lock, and no messenger. */
kvl_kept *kvi_contents_keep(const struct kvl_message *message);
void kvi_contents_release(kvl_kept *contents);

int kvi_messenger_set_handler(struct messenger *messenger,
			      void (*handler)(void *, struct kvl_message *), void *context);
/* No handler will come: requests that wait for one are refused, now and later. */
void kvi_messenger_seal(struct messenger *messenger);
void kvi_messenger_retry_system(struct messenger *messenger);

bool kvi_messenger_is_own_thread(const struct messenger *messenger);
/* Whether that thread is in the program's code. */
bool kvi_messenger_is_busy(struct messenger *messenger);
/* Keeps it for system messages. False if the program's code that it runs hasn't ended in time. */
bool kvi_messenger_pause(struct messenger *messenger, uint64_t patience);
/* Harmless if it isn't paused. */
void kvi_messenger_resume(struct messenger *messenger);

/* For a worker that leaves. Returns how many of its requests are pending; if none, waits for its
 * replies to go. */
unsigned kvi_messenger_drain(struct messenger *messenger);
