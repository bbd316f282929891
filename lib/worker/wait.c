#include "worker/wait.h"

/* As kvi_progress_await. A message handler must not wait for ops that a pause holds back. */
static bool await(struct worker *worker, bool (*done)(const void *), const struct waitable *awaited,
		  int timeout_ms)
{
	struct dispatcher *dispatcher = &worker->dispatcher;

	if (!dispatcher_has_checkpoint(dispatcher) ||
	    !kvi_messenger_is_own_thread(worker->messenger))
		return kvi_progress_await(&worker->progress, done, awaited, timeout_ms);
	kvi_dispatcher_let_pass(dispatcher, awaited);
	kvi_objects_let_pass(&worker->objects, awaited);
	kvi_progress_hand_over(&worker->progress);
	dispatcher->handler_waits = true;

	bool is_done = kvi_progress_await(&worker->progress, done, awaited, timeout_ms);

	dispatcher->handler_waits = false;
	return is_done;
}

int kvi_wait_for_request(struct worker *worker, struct user_request *request, int timeout_ms)
{
	request->awaited = true;
	await(worker, request_is_done, &request->waitable, timeout_ms);
	return worker_returns(worker, request_end_wait(request));
}

static int check_may_wait(struct worker *worker, const struct waitable *awaited, int timeout_ms)
{
	return worker->strands->count && timeout_ms
		       ? kvi_strands_check_wait(worker->strands, awaited)
		       : 0;
}

int kvi_request_wait(struct worker *worker, kvl_request handle, int timeout_ms)
{
	struct user_request *request;

	worker_lock(worker);

	int status = request_find(worker->completions, handle, &request);

	if (!status)
		status = check_may_wait(worker, &request->waitable, timeout_ms);
	if (!status)
		status = kvi_wait_for_request(worker, request, timeout_ms);
	worker_leave(worker);
	return status;
}

int kvi_queue_open(struct worker *worker, kvl_queue **opened)
{
	worker_lock(worker);

	int status = kvi_queue_new(worker->completions, worker, opened);

	worker_unlock(worker);
	return status;
}

int kvi_queue_lock(const kvl_queue *queue)
{
	worker_lock(queue->worker);

	int status = queue_check_open(queue);

	if (status)
		worker_unlock(queue->worker);
	return status;
}

static bool has_news(const void *waitable)
{
	const kvl_queue *queue = container_of(waitable, kvl_queue, waitable);

	return !list_empty(&queue->events) ||
	       (queue->worker->routes.failure.status && !queue->waitable.pending);
}

int kvi_queue_poll(kvl_queue *queue, struct kvl_event *events, size_t max, int timeout_ms)
{
	struct worker *worker = queue->worker;
	uint64_t warning = worker->control->options->stall_warning;
	int status = kvi_queue_lock(queue);

	if (status)
		return status;
	if (list_empty(&queue->events) &&
	    (status = check_may_wait(worker, &queue->waitable, timeout_ms))) {
		worker_unlock(worker);
		return status;
	}
	/* Another thread may yet submit, so this is no error; but it must not be a silent hang. */
	if (timeout_ms < 0 && warning && !queue->waitable.pending &&
	    !kvi_progress_await(&worker->progress, has_news, &queue->waitable,
				(int)min_u64(warning / MILLISECOND, INT_MAX)) &&
	    !queue->waitable.pending)
		kvi_log(worker->control->logger, LOG_WARN,
			"has waited %g s on a queue with no ops pending", in_seconds(warning));
	await(worker, has_news, &queue->waitable, timeout_ms);
	status = kvi_queue_take_events(queue, events, max);
	for (int i = 0; i < status; i++)
		worker_returns(worker, events[i].status);
	if (!status && timeout_ms && !queue->waitable.pending)
		status = worker_check_job(worker);
	worker_leave(worker);
	return status;
}

const char *kvi_queue_error(const kvl_queue *queue, size_t index)
{
	if (kvi_queue_lock(queue))
		return "";

	const char *message = kvi_queue_event_message(queue, index);

	worker_unlock(queue->worker);
	return message;
}

int kvi_queue_fd(kvl_queue *queue)
{
	int status = kvi_queue_lock(queue);

	if (status)
		return status;
	status = kvi_queue_watch(queue);
	worker_unlock(queue->worker);
	return status;
}

int kvi_queue_close(kvl_queue *queue)
{
	struct worker *worker = queue->worker;
	int status = kvi_queue_lock(queue);

	if (status)
		return status;
	if (queue->waitable.pending)
		status = kvi_fail(-EBUSY, "the queue has %zu ops pending; poll for their events",
				  queue->waitable.pending);
	else
		kvi_queue_free(queue);
	worker_unlock(worker);
	return status;
}

kvl_node *kvi_queue_node(const kvl_queue *queue)
{
	return queue->worker->node;
}
