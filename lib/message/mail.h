/*
 * A node's messages: requests and replies between any two roles, and the thread that handles them.
 *
 * Carriers only move segments, in order: a link between a worker and a server, and the scheduler
 * between any other two. The library's own requests ("system") always go by the scheduler, which
 * keeps them in order with the creating and dropping of keys.
 */
#pragma once

#include "base/list.h"
#include "cluster/control_client.h"

struct mail;

struct segment {
	struct list node; /* the carrier's, until it says that the segment is sent */
	const char *data;
	size_t bytes;
	unsigned rank;        /* of the destination */
	uint32_t incarnation; /* if that is a worker; it is not for a later one of that rank */
	struct outgoing *message;
};

struct mail_hooks {
	/* Takes a segment for the link to a worker or a server. It may say at once that it is sent.
	 */
	void (*carry)(void *owner, enum kvl_role to, struct segment *segment);
	/* Handles a system request, and answers it, or returns false to see it again at a retry. */
	bool (*serve)(void *owner, struct kvl_message *request);
};

/* Once the node has its ranks. Close it if it is set, even on an error. */
int kvi_mail_open(struct control_client *control, const struct mail_hooks *hooks, void *owner,
		  struct mail **opened);
int kvi_mail_start(struct mail *mail);
/* Fails all that is pending. No carrier may touch a segment again. */
void kvi_mail_end(struct mail *mail, const struct failure *failure);
/* Waits for the handler that is running. Both are harmless on NULL. */
void kvi_mail_stop(struct mail *mail);
void kvi_mail_close(struct mail *mail);

/*
 * For carriers, from any thread and under any lock. `data` is from malloc, and is taken over. It is
 * NULL for a segment that was skipped for lack of memory, which fails its send.
 */
void kvi_mail_deliver(struct mail *mail, enum kvl_role from, unsigned rank, uint32_t incarnation,
		      char *data, size_t bytes);
void kvi_mail_sent(struct mail *mail, struct segment *segment);
void kvi_mail_relayed(struct mail *mail, const struct control_message *message);

/* Requests share their numbers' space with a worker's, and have this bit. */
#define MAIL_REQUEST (UINT64_C(1) << 31)

/* The envelope is of our size. With neither `request` nor on_done, it waits. */
int kvi_mail_send(struct mail *mail, const struct kvl_envelope *envelope, bool system,
		  kvl_request *request);
int kvi_mail_wait(struct mail *mail, kvl_request request, int timeout_ms);
int kvi_mail_reply(struct mail *mail, struct kvl_message *request, const struct kvl_part *parts,
		   size_t count);

/* Whom to tell when a reply has no more need of its parts. */
struct loan {
	void (*release)(void *context);
	void *context;
};

int kvi_mail_lend(struct mail *mail, struct kvl_message *request, const struct kvl_part *parts,
		  size_t count, const struct loan *loan);
/* Answers with this thread's error. */
void kvi_mail_refuse(struct mail *mail, struct kvl_message *request, int status);

/* These need no lock, and no mail. */
kvl_kept *kvi_contents_keep(const struct kvl_message *message);
void kvi_contents_release(kvl_kept *contents);

int kvi_mail_set_handler(struct mail *mail, void (*handler)(void *, struct kvl_message *),
			 void *context);
/* No handler will come: requests that wait for one are refused, now and later. */
void kvi_mail_seal(struct mail *mail);
void kvi_mail_retry_system(struct mail *mail);

bool kvi_mail_is_own_thread(const struct mail *mail);
/* Whether that thread is in the program's code. */
bool kvi_mail_is_busy(struct mail *mail);
/* Keeps it for system messages. False if the program's code that it runs hasn't ended in time. */
bool kvi_mail_pause(struct mail *mail, uint64_t patience);
/* Harmless if it isn't paused. */
void kvi_mail_resume(struct mail *mail);

/* For a worker that leaves. Returns how many of its requests are pending; if none, waits for its
 * replies to go. */
unsigned kvi_mail_drain(struct mail *mail);
