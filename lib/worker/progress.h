/*
 * Who drives the links. A waiting caller does, so that a reply reaches it with no hand-off; other
 * callers then wait for it. With ops pending and no caller waiting, the background thread does.
 *
 * The background thread sleeps without consuming events, so a caller takes over by just starting
 * to drive. A program of blocking calls never wakes it; handoff.h says when others do.
 *
 * A turn of the loop may leave slow work behind: an op to compress, or staging to add or to give
 * back. The thread that takes it first leaves the links to the others, and releases the lock.
 */
#pragma once

#include "base/spin.h"
#include "worker/handoff.h"
#include "worker/watch.h"

enum background_state {
	BACKGROUND_BUSY,
	BACKGROUND_IDLE,
	BACKGROUND_DOZING,
	BACKGROUND_ASLEEP_ON_LINKS
};

struct progress {
	/* Set before kvi_progress_init. */
	struct node_lock *lock;
	struct routes *routes;
	struct buffers *buffers;
	struct dispatcher *dispatcher;
	struct segments *segments;
	struct objects *objects;
	struct collectives *collectives;

	struct watch watch;
	struct spin spin;
	bool driven; /* by a waiting caller */
	struct handoff handoff;
	struct thread background;
	enum background_state background_state;
	pthread_cond_t background_needed;
};

void kvi_progress_init(struct progress *progress);
int kvi_progress_start(struct progress *progress);
/* Without the lock. Retires the routes, and ends the background thread if there is one. */
void kvi_progress_destroy(struct progress *progress);

/*
 * Returns whether `done` came true before the time-out. It must come true if the job fails,
 * and whatever makes it true must notify the lock. Hand over afterwards.
 */
bool kvi_progress_await(struct progress *progress, bool (*done)(const void *), const void *subject,
			int timeout_ms);
/* For a caller that has added so many ops: sends them, and compresses as many. */
void kvi_progress_send(struct progress *progress, size_t count);
/* Takes what other workers have sent, which nothing here may be waiting for. */
void kvi_progress_read_peers(struct progress *progress);
/* The caller leaves. Sends what it has started, and sees that somebody drives the links. */
void kvi_progress_hand_over(struct progress *progress);
/* Something has changed that those who sleep on the links, or idle, should look at. */
void kvi_progress_wake(struct progress *progress);
