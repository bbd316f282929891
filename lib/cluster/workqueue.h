/* A thread that runs work in the order it was posted, for a thread that must never wait. */
#pragma once

#include "base/thread.h"

typedef void work_function(void *owner, const char *data, size_t bytes);

/* Items one after another, each its length and then its data. */
struct work_batch {
	char *data;
	size_t bytes, capacity;
};

struct workqueue {
	work_function *run;
	void *owner;
	struct thread thread;

	pthread_mutex_t lock;
	pthread_cond_t changed;
	struct work_batch queued, running;
	size_t backlog; /* queued or running */
	bool finishing;
};

/* Close it whatever happens next. */
void kvi_workqueue_init(struct workqueue *queue, work_function *run, void *owner);
int kvi_workqueue_start(struct workqueue *queue, const char *thread_name);
/* Copies the data. False if memory has run out, which only a long backlog needs. */
bool kvi_workqueue_post(struct workqueue *queue, const void *data, size_t bytes);
size_t kvi_workqueue_backlog(struct workqueue *queue);
/* Runs what is queued, and ends the thread. Harmless twice. */
void kvi_workqueue_finish(struct workqueue *queue);
void kvi_workqueue_close(struct workqueue *queue);
