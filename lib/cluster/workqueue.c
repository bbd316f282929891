#include "cluster/workqueue.h"

#include "base/array.h"
#include "base/error.h"

/* Set aside at the start, so that a process which has used up its memory can still leave. */
#define FIRST_BATCH_BYTES (16 * KiB)

void kvi_workqueue_init(struct workqueue *queue, work_function *run, void *owner)
{
	*queue = (struct workqueue){.run = run, .owner = owner};
	pthread_mutex_init(&queue->lock, NULL);
	kvi_cond_init(&queue->changed);
}

static void run_batch(struct workqueue *queue, struct work_batch *batch)
{
	for (size_t at = 0, bytes; at < batch->bytes; at += sizeof(bytes) + bytes) {
		memcpy(&bytes, batch->data + at, sizeof(bytes));
		queue->run(queue->owner, batch->data + at + sizeof(bytes), bytes);
	}
	batch->bytes = 0;
}

static void *workqueue_main(void *argument)
{
	struct workqueue *queue = argument;

	pthread_mutex_lock(&queue->lock);
	while (queue->backlog || !queue->finishing) {
		size_t taken = queue->backlog;

		if (!taken) {
			pthread_cond_wait(&queue->changed, &queue->lock);
			continue;
		}

		const struct work_batch empty = queue->running;

		queue->running = queue->queued;
		queue->queued = empty;
		pthread_mutex_unlock(&queue->lock);
		run_batch(queue, &queue->running);
		pthread_mutex_lock(&queue->lock);
		queue->backlog -= taken;
	}
	pthread_mutex_unlock(&queue->lock);
	return NULL;
}

int kvi_workqueue_start(struct workqueue *queue, const char *thread_name)
{
	if (!array_reserve(queue->queued.data, queue->queued.capacity, FIRST_BATCH_BYTES) ||
	    !array_reserve(queue->running.data, queue->running.capacity, FIRST_BATCH_BYTES))
		return kvi_fail_memory(thread_name);
	return kvi_thread_start(&queue->thread, thread_name, workqueue_main, queue);
}

bool kvi_workqueue_post(struct workqueue *queue, const void *data, size_t bytes)
{
	struct work_batch *batch = &queue->queued;

	pthread_mutex_lock(&queue->lock);

	bool fits =
		array_reserve(batch->data, batch->capacity, batch->bytes + sizeof(bytes) + bytes);

	if (fits) {
		memcpy(batch->data + batch->bytes, &bytes, sizeof(bytes));
		memcpy(batch->data + batch->bytes + sizeof(bytes), data, bytes);
		batch->bytes += sizeof(bytes) + bytes;
		queue->backlog++;
	}
	pthread_mutex_unlock(&queue->lock);
	pthread_cond_signal(&queue->changed);
	return fits;
}

size_t kvi_workqueue_backlog(struct workqueue *queue)
{
	pthread_mutex_lock(&queue->lock);

	size_t backlog = queue->backlog;

	pthread_mutex_unlock(&queue->lock);
	return backlog;
}

void kvi_workqueue_finish(struct workqueue *queue)
{
	pthread_mutex_lock(&queue->lock);
	queue->finishing = true;
	pthread_cond_signal(&queue->changed);
	pthread_mutex_unlock(&queue->lock);
	kvi_thread_join(&queue->thread);
}

void kvi_workqueue_close(struct workqueue *queue)
{
	kvi_workqueue_finish(queue);
	free(queue->queued.data);
	free(queue->running.data);
	pthread_cond_destroy(&queue->changed);
	pthread_mutex_destroy(&queue->lock);
}
