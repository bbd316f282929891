/*
 * A node's tie to the scheduler. The opening thread walks through the start (join.c). Then the
 * heartbeat thread keeps the connection alive and carries out the job's end (control_client.c). It
 * leaves all other work to the service thread (orders.c), so nothing that is slow makes a node
 * silent.
 */
#pragma once

#include <stdatomic.h>

#include "base/error.h"
#include "base/reactor.h"
#include "base/spin.h"
#include "base/stopwatch.h"
#include "base/thread.h"
#include "cluster/identity.h"
#include "cluster/workqueue.h"
#include "net/auth.h"
#include "net/channel.h"

/* How long a worker waits before it looks whether it is stuck. */
#define STUCK_PATIENCE (250 * MILLISECOND)

/* These run one at a time, in the order of the scheduler's messages, and may take long. */
struct control_handler {
	/* An order to the node's server. False if it makes no sense. */
	bool (*serve)(void *owner, const struct control_message *message);
	/* Likewise, to its worker: REVOKE, LEASE and CONTACT. */
	bool (*work)(void *owner, const struct control_message *message);
	/* RELAY and INCARNATION. */
	void (*relayed)(void *owner, const struct control_message *message);
	/* An inspector wants reports. */
	void (*queried)(void *owner, uint32_t query);
	/* The job is over for this node; the status is 0 if all went well. */
	void (*ended)(void *owner, const struct failure *failure);
	/* Unlike the others, on a thread in a barrier, after each STUCK_PATIENCE. */
	void (*waiting)(void *owner);
};

struct control_client {
	/* Fixed once the job has started. */
	const struct options *options;
	struct logger *logger;
	struct identity identity;
	struct address local; /* our end of the connection */
	struct secret lane_secret;
	struct control_assign assign;
	struct control_peer *servers; /* known to a worker */
	struct control_peer *workers; /* those of the start; known to a server */
	struct control_lane *lanes;   /* known to a worker */
	size_t lane_count, lane_capacity;
	enum crowding crowding;
	struct port_users port_users; /* when this node started */

	struct stopwatch *stopwatch; /* only during the start */
	uint64_t deadline;           /* of the start, by that */
	bool gave_up;                /* and the scheduler has been told */
	const struct control_handler *handler;
	void *owner;
	struct thread thread;
	struct workqueue orders;
	struct reactor reactor; /* the heartbeat thread's */
	int launcher;           /* see verdict.h */
	atomic_bool reported_refusal;

	pthread_mutex_t lock;
	pthread_cond_t changed;
	struct channel channel; /* only sending needs the lock */
	struct control_message *awaited[CONTROL_TYPE_COUNT];
	struct failure failure;
	bool finished; /* the job has ended for this node, and any failure has been carried out */
	atomic_bool failure_returned; /* by a call; needs no lock */
	_Atomic uint64_t standing;    /* likewise */
};

/* Close it whatever happens next. */
void kvi_control_init(struct control_client *control, const struct options *options,
		      struct logger *logger);
void kvi_control_close(struct control_client *control);

/* Returns when all have joined, with ranks and peers. A rendezvous file fills in `options`. */
int kvi_control_join(struct control_client *control, struct options *options, bool hosts_scheduler);
/* For a worker, once its own server, if any, has posted its lanes. */
int kvi_control_await_lanes(struct control_client *control);
/* A lane that is gone may only mean that the start has failed: then gives that error for ours. */
int kvi_control_explain_start(struct control_client *control, int status);
/* Says that our links are up, and waits until everyone's are. */
int kvi_control_await_start(struct control_client *control, const struct control_handler *handler,
			    void *owner);
int kvi_control_run(struct control_client *control);

/* From any thread; these never block. */
void kvi_control_post(struct control_client *control, const struct control_message *message);
void kvi_control_suspect(struct control_client *control, enum kvl_role role, unsigned rank,
			 const char *reason);
/*
 * Fails the job, or only this node if it is an observer that an elastic job can spare. `what`
 * completes this node's name: "aborted: out of data".
 */
void kvi_control_abort(struct control_client *control, int status, const char *what);

/* Tells the launcher, once, that a failure of this worker may be the fault of one that closed. */
void kvi_control_report_refused_sum(struct control_client *control, const char *reason);

/* Sends `message`, and overwrites it with the answer, whose error it returns. */
int kvi_control_call(struct control_client *control, struct control_message *message,
		     enum control_type answer, const char *purpose);
/* Returns the job's failure, if it has one. */
int kvi_control_await_end(struct control_client *control);
int kvi_control_failure(struct control_client *control);
/* The program is getting this error. If it is the job's failure, kvl_close won't repeat it. */
void kvi_control_note_returned(struct control_client *control, int status);

/* How a thread of this node polls before it sleeps. */
struct spin kvi_control_spin(const struct control_client *control);
/* Sets this thread's error for a connection to the scheduler that gave `status`. */
int kvi_control_lost_scheduler(const struct control_client *control, int status);

static inline void control_set_standing(struct control_client *control, struct standing standing)
{
	control->standing = (uint64_t)standing.members << 32 | (uint32_t)standing.place;
}

static inline struct standing control_standing(const struct control_client *control)
{
	uint64_t both = control->standing;

	return (struct standing){(uint32_t)(both >> 32), (int32_t)both};
}
