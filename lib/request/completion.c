#include "request/completion.h"

#include <limits.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/array.h"

struct event {
	struct list node;
	uint64_t user;
	uint32_t contributors;
	struct outcome outcome;
};

void kvi_completions_init(struct completions *completions, struct node_lock *lock)
{
	completions->lock = lock;
	kvi_slab_init(&completions->requests, sizeof(struct user_request));
	kvi_slab_init(&completions->queues, sizeof(struct kvl_queue));
	kvi_slab_init(&completions->events, sizeof(struct event));
}

void kvi_completions_destroy(struct completions *completions)
{
	slab_for_each(struct kvl_queue, queue, &completions->queues)
		kvi_queue_free(queue);
	slab_for_each(struct user_request, request, &completions->requests)
		outcome_clear(&request->outcome);
	kvi_slab_destroy(&completions->requests);
	kvi_slab_destroy(&completions->queues);
	kvi_slab_destroy(&completions->events);
}

int kvi_completion_add(struct completion *completion, struct waitable *target, uint64_t user)
{
	struct event *event = NULL;

	if (target->is_queue) {
		event = slab_take(&target->owner->events);
		if (!event)
			return kvi_fail_memory("an event");
		*event = (struct event){.user = user};
	}
	*completion = (struct completion){target, event};
	target->pending++;
	return 0;
}

void kvi_completion_cancel(struct completion *completion)
{
	completion->target->pending--;
	if (completion->event)
		slab_give(&completion->target->owner->events, completion->event);
}

/* The descriptor costs system calls, so it is kept up only once someone has asked for it. */
static void update_fd(kvl_queue *queue)
{
	bool readable = queue->fd_wanted && !list_empty(&queue->events);
	eventfd_t count;

	if (readable && !queue->fd_set)
		eventfd_write(queue->fd, 1);
	else if (!readable && queue->fd_set)
		eventfd_read(queue->fd, &count);
	queue->fd_set = readable;
}

void kvi_completion_finish(struct completion *completion, int status, const char *message,
			   uint32_t contributors)
{
	struct waitable *target = completion->target;
	struct event *event = completion->event;

	target->pending--;
	if (event) {
		kvl_queue *queue = container_of(target, kvl_queue, waitable);

		event->contributors = status ? 0 : contributors;
		outcome_record(&event->outcome, status, message);
		list_append(&queue->events, &event->node);
		update_fd(queue);
	} else {
		struct user_request *request = container_of(target, struct user_request, waitable);

		outcome_record(&request->outcome, status, message);
		if (target->pending || !request->awaited)
			return;
	}
	kvi_lock_notify(target->owner->lock);
}

struct user_request *kvi_request_new(struct completions *completions)
{
	struct user_request *request = slab_take(&completions->requests);

	if (request)
		*request = (struct user_request){.waitable.owner = completions};
	return request;
}

int kvi_request_take_result(struct user_request *request)
{
	int status = request->outcome.status;

	if (status)
		kvi_error_set("%s", outcome_message(&request->outcome));
	outcome_clear(&request->outcome);
	slab_give(&request->waitable.owner->requests, request);
	return status;
}

int kvi_queue_new(struct completions *completions, struct worker *worker, kvl_queue **opened)
{
	int fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);

	if (fd < 0)
		return kvi_fail_errno("can't make a queue's descriptor");

	kvl_queue *queue = slab_take(&completions->queues);

	if (!queue) {
		close(fd);
		return kvi_fail_memory("a queue");
	}
	*queue = (kvl_queue){.waitable = {.owner = completions, .is_queue = true},
			     .worker = worker,
			     .open = true,
			     .fd = fd};
	list_init(&queue->events);
	*opened = queue;
	return 0;
}

static void forget_errors(kvl_queue *queue)
{
	while (queue->error_count)
		outcome_clear(&queue->errors[--queue->error_count]);
}

static void free_event(kvl_queue *queue, struct event *event)
{
	outcome_clear(&event->outcome);
	slab_give(&queue->waitable.owner->events, event);
}

void kvi_queue_free(kvl_queue *queue)
{
	list_drain(struct event, event, &queue->events, node)
		free_event(queue, event);
	forget_errors(queue);
	free(queue->errors);
	close(queue->fd);
	queue->open = false;
	slab_give(&queue->waitable.owner->queues, queue);
}

int kvi_queue_take_events(kvl_queue *queue, struct kvl_event *events, size_t max)
{
	size_t count = 0;

	forget_errors(queue);
	for (; count < min_u64(max, INT_MAX) && !list_empty(&queue->events); count++) {
		struct event *event = container_of(list_shift(&queue->events), struct event, node);

		events[count] =
			(struct kvl_event){event->user, event->outcome.status, event->contributors};
		if (event->outcome.status &&
		    array_reserve(queue->errors, queue->error_capacity, count + 1)) {
			queue->errors[count] = event->outcome;
			queue->error_count = count + 1;
			event->outcome.message = NULL;
		}
		free_event(queue, event);
	}
	update_fd(queue);
	return (int)count;
}

const char *kvi_queue_event_message(const kvl_queue *queue, size_t index)
{
	return index < queue->error_count ? outcome_message(&queue->errors[index]) : "";
}

int kvi_queue_watch(kvl_queue *queue)
{
	queue->fd_wanted = true;
	update_fd(queue);
	return queue->fd;
}
