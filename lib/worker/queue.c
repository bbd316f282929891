/* Completion queues. A finished op is its own event, so a queue can't overflow. */
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/array.h"
#include "worker/state.h"

/* The descriptor costs system calls, so it is kept up only once someone has asked for it. */
static void update_fd(struct kvl_queue *queue)
{
	bool readable = queue->fd_wanted && !list_empty(&queue->done);
	eventfd_t count;

	if (readable && !queue->fd_set)
		eventfd_write(queue->fd, 1);
	else if (!readable && queue->fd_set)
		eventfd_read(queue->fd, &count);
	queue->fd_set = readable;
}

void kvi_queue_add_event(struct kvl_queue *queue, struct op *op)
{
	queue->ops_left--;
	list_append(&queue->done, &op->node);
	update_fd(queue);
}

int kvi_queue_open(struct worker *worker, kvl_queue **opened)
{
	int fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);

	if (fd < 0)
		return kvi_fail_errno("can't make a queue's descriptor");
	kvi_worker_lock(worker);

	struct kvl_queue *queue = slab_take(&worker->queues);

	if (queue) {
		*queue = (struct kvl_queue){.worker = worker, .open = true, .fd = fd};
		list_init(&queue->done);
		*opened = queue;
	} else {
		close(fd);
	}
	worker_unlock(worker);
	return queue ? 0 : kvi_fail_memory("a queue");
}

/* Takes the lock unless it fails. */
static int lock_open_queue(const struct kvl_queue *queue)
{
	kvi_worker_lock(queue->worker);
	if (queue->open)
		return 0;
	worker_unlock(queue->worker);
	return kvi_fail(-EINVAL, "the queue was closed");
}

int kvi_queue_submit(kvl_queue *queue, const struct kvl_op *ops, size_t count)
{
	int status = lock_open_queue(queue);

	if (status)
		return status;
	status = kvi_ops_submit(queue->worker, ops, count, FORM_GENERAL, NULL, queue);
	kvi_progress_hand_over(queue->worker);
	worker_unlock(queue->worker);
	return status;
}

static void forget_errors(struct kvl_queue *queue)
{
	while (queue->error_count) {
		free(queue->errors[--queue->error_count].message);
		queue->errors[queue->error_count] = (struct outcome){0};
	}
}

static bool has_news(const void *subject)
{
	const struct kvl_queue *queue = subject;

	return !list_empty(&queue->done) || queue->worker->failure.status;
}

static int take_events(struct kvl_queue *queue, struct kvl_event *events, size_t max)
{
	size_t count = 0;

	forget_errors(queue);
	for (; count < min_u64(max, INT_MAX) && !list_empty(&queue->done); count++) {
		struct op *op = container_of(list_shift(&queue->done), struct op, node);

		events[count] = (struct kvl_event){op->args.user, op->outcome.status,
						   op->outcome.status ? 0 : op->contributors};
		if (worker_returns(queue->worker, op->outcome.status) &&
		    array_reserve(queue->errors, queue->error_capacity, count + 1)) {
			queue->errors[count] = op->outcome;
			queue->error_count = count + 1;
			op->outcome.message = NULL;
		}
		kvi_op_free(queue->worker, op);
	}
	update_fd(queue);
	return (int)count;
}

int kvi_queue_poll(kvl_queue *queue, struct kvl_event *events, size_t max, int timeout_ms)
{
	struct worker *worker = queue->worker;
	uint64_t warning = worker->group.options->stall_warning;
	int status = lock_open_queue(queue);

	if (status)
		return status;
	/* Another thread may yet submit, so this is no error; but it must not be a silent hang. */
	if (timeout_ms < 0 && warning && !queue->ops_left &&
	    !kvi_progress_await(worker, has_news, queue,
				(int)min_u64(warning / MILLISECOND, INT_MAX)) &&
	    !queue->ops_left)
		kvi_log(worker->logger, LOG_WARN, "has waited %g s on a queue with no ops pending",
			in_seconds(warning));
	kvi_ops_await(worker, has_news, queue, timeout_ms);
	status = take_events(queue, events, max);
	if (!status && timeout_ms)
		status = worker_returns(worker, kvi_failure_raise(&worker->failure));
	kvi_progress_hand_over(worker);
	worker_unlock(worker);
	return status;
}

const char *kvi_queue_error(const kvl_queue *queue, size_t index)
{
	const char *message = "";

	if (lock_open_queue(queue))
		return message;
	if (index < queue->error_count)
		message = kvi_outcome_message(&queue->errors[index]);
	worker_unlock(queue->worker);
	return message;
}

int kvi_queue_fd(kvl_queue *queue)
{
	int status = lock_open_queue(queue);

	if (status)
		return status;
	queue->fd_wanted = true;
	update_fd(queue);
	worker_unlock(queue->worker);
	return queue->fd;
}

static void free_queue(struct kvl_queue *queue)
{
	list_drain(struct op, op, &queue->done, node)
		kvi_op_free(queue->worker, op);
	forget_errors(queue);
	free(queue->errors);
	close(queue->fd);
	queue->open = false;
	slab_give(&queue->worker->queues, queue);
}

int kvi_queue_close(kvl_queue *queue)
{
	struct worker *worker = queue->worker;
	int status = lock_open_queue(queue);

	if (status)
		return status;
	if (queue->ops_left)
		status = kvi_fail(-EBUSY, "the queue has %zu ops pending; poll for their events",
				  queue->ops_left);
	else
		free_queue(queue);
	worker_unlock(worker);
	return status;
}

kvl_node *kvi_queue_node(const kvl_queue *queue)
{
	return queue->worker->node;
}

void kvi_queues_destroy(struct worker *worker)
{
	for (uint32_t index = 0; index < worker->queues.capacity; index++) {
		struct kvl_queue *queue = slab_at(&worker->queues, index);

		if (queue)
			free_queue(queue);
	}
}
