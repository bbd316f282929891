/*
 * The lock over a node's requests and all of its worker's modules, and the callers that sleep under
 * it. Unless a function says otherwise, its caller holds this lock. Nothing slow is done under it;
 * see worker/progress.h.
 */
#pragma once

#include <stdatomic.h>

#include "base/list.h"
#include "base/thread.h"

struct node_lock {
	pthread_mutex_t mutex;
	atomic_uint contenders;
	struct list sleepers;
	pthread_cond_t changed;
};

void kvi_lock_init(struct node_lock *lock);
void kvi_lock_destroy(struct node_lock *lock);

void kvi_lock(struct node_lock *lock);
/* False, and without the lock, if the time runs out. */
bool kvi_lock_within(struct node_lock *lock, uint64_t patience);

static inline void lock_release(struct node_lock *lock)
{
	pthread_mutex_unlock(&lock->mutex);
}

/* Lets in whoever wants the lock. A mutex isn't fair: unlocking and locking would keep it. */
void kvi_lock_yield(struct node_lock *lock);

/* Releases the lock until the next notification or the deadline. */
void kvi_lock_sleep(struct node_lock *lock, uint64_t deadline);
/* Sleeps until `done` is true, and returns false if the time runs out first. -1 is no limit. */
bool kvi_lock_await(struct node_lock *lock, bool (*done)(const void *), const void *subject,
		    int timeout_ms);
/* Something that a sleeper may be waiting for has happened. */
void kvi_lock_notify(struct node_lock *lock);
