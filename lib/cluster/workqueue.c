#include "cluster/workqueue.h"

struct work_item {
	struct list node;
	size_t bytes;
	char data[];
};

void kvi_workqueue_init(struct workqueue *queue, work_function *run, void *owner)
{
	*queue = (struct workqueue){.run = run, .owner = owner};
	pthread_mutex_init(&queue->lock, NULL);
	kvi_cond_init(&queue->changed);
	list_init(&queue->items);
}

static void *workqueue_main(void *argument)
{
	struct workqueue *queue = argument;
	struct list batch;

	pthread_mutex_lock(&queue->lock);
	while (queue->backlog || !queue->finishing) {
		size_t taken = queue->backlog;

		if (!taken) {
			pthread_cond_wait(&queue->changed, &queue->lock);
			continue;
		}
		list_move_all(&batch, &queue->items);
		pthread_mutex_unlock(&queue->lock);
		list_drain(struct work_item, item, &batch, node) {
			queue->run(queue->owner, item->data, item->bytes);
			free(item);
		}
		pthread_mutex_lock(&queue->lock);
		queue->backlog -= taken;
	}
	pthread_mutex_unlock(&queue->lock);
	return NULL;
}

int kvi_workqueue_start(struct workqueue *queue, const char *thread_name)
{
	return kvi_thread_start(&queue->thread, thread_name, workqueue_main, queue);
}

bool kvi_workqueue_post(struct workqueue *queue, const void *data, size_t bytes)
{
	struct work_item *item = malloc(sizeof(*item) + bytes);

	if (!item)
		return false;
	item->bytes = bytes;
	memcpy(item->data, data, bytes);
	pthread_mutex_lock(&queue->lock);
	list_append(&queue->items, &item->node);
	queue->backlog++;
	pthread_mutex_unlock(&queue->lock);
	pthread_cond_signal(&queue->changed);
	return true;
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
	pthread_cond_destroy(&queue->changed);
	pthread_mutex_destroy(&queue->lock);
}
