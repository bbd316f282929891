/* What each worker has open about objects at a lane: its calls, their replies, and its leases. */
#pragma once

#include "server/object_call.h"

struct object_lease {
	struct list node; /* among its worker's */
	unsigned rank;
	struct blob *blob;
	bool pins; /* the worker has the blob's address */
};

struct object_peer {
	struct list replies; /* calls that await credit */
	struct list waits, leases;
	unsigned in_window, wait_count, lease_count;
};

struct object_peers {
	struct object_store *store;
	struct object_peer *items; /* by rank */
	struct slab calls, leases;
};

/* Close them whatever this returns. */
int kvi_object_peers_open(struct object_peers *peers, struct object_store *store, unsigned count);
/* Frees every call, and ends every lease. */
void kvi_object_peers_close(struct object_peers *peers);

/* -EPROTO if the record makes no sense, or its worker has too many open. Or -ENOMEM. */
int kvi_object_call_open(struct object_peers *peers, struct peer *peer, const struct record *record,
			 struct object_call **opened);
/* Before it outlasts its record. False when memory runs out. */
bool kvi_object_call_keep_source(struct object_call *call);
void kvi_object_call_hold(struct object_call *call, struct blob *blob);
/* Sends the reply, now or when there is credit. Nothing goes to a worker that is lost. */
void kvi_object_call_reply(struct object_peers *peers, struct object_call *call);
/* With this thread's error. -EPROTO also fails the link. */
void kvi_object_call_refuse(struct object_peers *peers, struct object_call *call, int status);
/* Ends it with no reply. */
void kvi_object_call_drop(struct object_peers *peers, struct object_call *call);
/* The engine has no more use for it. */
void kvi_object_call_leave_engine(struct object_peers *peers, struct object_call *call);

/* There may be credit again. */
void kvi_object_peer_send_replies(struct object_peers *peers, unsigned rank);
/* Drops its replies, and ends its leases. */
void kvi_object_peer_forget(struct object_peers *peers, unsigned rank);

/* Holds the blob for the call's worker, and says so in its reply. */
int kvi_object_lease_grant(struct object_peers *peers, struct object_call *call, struct blob *blob,
			   bool pins);
/* The one that the call's request names. NULL, with a message, if its worker has no such lease. */
struct object_lease *kvi_object_lease_find(const struct object_peers *peers,
					   const struct object_call *call);
/* Gives its blob, which the caller then holds. */
struct blob *kvi_object_lease_end(struct object_peers *peers, struct object_lease *lease);
