/*
 * Requests and completion queues: where results wait for the caller. This knows nothing of what
 * completes. Anything that takes time adds a completion to a request or a queue, and later
 * finishes it, exactly once.
 */
#pragma once

#include "base/error.h"
#include "base/slab.h"
#include "request/lock.h"
#include "request/outcome.h"

struct worker;

struct completions {
	struct node_lock *lock; /* whose sleepers hear of results */
	struct slab requests, queues, events;
};

/* What a request and a queue have in common. */
struct waitable {
	struct completions *owner;
	size_t pending; /* completions that were added and haven't finished */
	bool is_queue;
};

/* Done when nothing is pending. Its result is the first failure. */
struct user_request {
	struct waitable waitable;
	bool awaited;
	struct outcome outcome;
};

/* Has an event for each completion. That is allocated beforehand, so a queue can't overflow. */
struct kvl_queue {
	struct waitable waitable;
	struct worker *worker;
	bool open;
	struct list events;
	int fd;
	bool fd_wanted, fd_set;
	struct outcome *errors; /* of the last poll's events */
	size_t error_count, error_capacity;
};

struct completion {
	struct waitable *target;
	struct event *event; /* if that is a queue */
};

void kvi_completions_init(struct completions *completions, struct node_lock *lock);
/* With the results that nobody took. */
void kvi_completions_destroy(struct completions *completions);

/* `user` comes back in a queue's event. Fails only for lack of memory. */
int kvi_completion_add(struct completion *completion, struct waitable *target, uint64_t user);
/* Undoes that, for something that was refused before it began. */
void kvi_completion_cancel(struct completion *completion);
/* The message is copied, and is read only if the status isn't 0. */
void kvi_completion_finish(struct completion *completion, int status, const char *message,
			   uint32_t contributors);

/* NULL when memory runs out. */
struct user_request *kvi_request_new(struct completions *completions);
/* Frees a request that is done. Returns its status, and makes its message this thread's error. */
int kvi_request_take_result(struct user_request *request);

static inline kvl_request request_handle(const struct user_request *request)
{
	return slab_handle(request);
}

static inline bool request_is_done(const void *waitable)
{
	return !((const struct waitable *)waitable)->pending;
}

/* For a thread that is about to wait. Fails if the handle is stale, or another thread waits. */
static inline int request_find(const struct completions *completions, kvl_request handle,
			       struct user_request **found)
{
	*found = slab_find(&completions->requests, handle);
	if (!*found)
		return kvi_fail(-EINVAL,
				"request %#" PRIx64 " is not this node's, or its result was taken",
				handle);
	if ((*found)->awaited)
		return kvi_fail(-EBUSY, "another thread is waiting for request %#" PRIx64, handle);
	return 0;
}

/* After a wait: takes the result, or gives -EAGAIN. */
static inline int request_end_wait(struct user_request *request)
{
	request->awaited = false;
	return request->waitable.pending ? kvi_fail(-EAGAIN, "the request is still pending")
					 : kvi_request_take_result(request);
}

static inline int queue_check_open(const kvl_queue *queue)
{
	return queue->open ? 0 : kvi_fail(-EINVAL, "the queue was closed");
}

int kvi_queue_new(struct completions *completions, struct worker *worker, kvl_queue **opened);
/* The memory stays, so that a stale pointer is seen not to be `open` until it is used again. */
void kvi_queue_free(kvl_queue *queue);
/* Returns how many it took. */
int kvi_queue_take_events(kvl_queue *queue, struct kvl_event *events, size_t max);
/* Of one of the events that were last taken. */
const char *kvi_queue_event_message(const kvl_queue *queue, size_t index);
/* A descriptor that is readable while the queue has events. */
int kvi_queue_watch(kvl_queue *queue);
