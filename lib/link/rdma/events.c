/*
 * A device's asynchronous events. The whole process shares their descriptor, and each goes to one
 * reader, so its object may be another poll group's or another library's, and is only compared.
 *
 * A failed queue pair also flushes its receives, so its owner finds out without the event. A failed
 * completion queue or device says nothing more, so whichever poll group gets the event passes it
 * on. The list of whom to tell is the library's only global state: librdmacm's contexts are global
 * too.
 */
#include <pthread.h>

#include "link/rdma/internal.h"

static pthread_mutex_t nics_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list all_nics = {&all_nics, &all_nics};

/* Of the NIC with this completion queue, or with none, of all on the device. */
static void raise_alarm(const struct ibv_context *verbs, const struct ibv_cq *cq, const char *cause)
{
	pthread_mutex_lock(&nics_lock);
	list_for_each(struct rdma_nic, nic, &all_nics, process_node) {
		if (nic->verbs != verbs || (cq && nic->cq != cq))
			continue;
		nic->alarm = cause;
		poll_group_wake(nic->rdma->group);
	}
	pthread_mutex_unlock(&nics_lock);
}

void kvi_rdma_fail_links(struct rdma_nic *nic, const struct ibv_qp *qp, const char *cause)
{
	for (size_t slot = 0; slot < nic->rdma->link_capacity; slot++) {
		struct rdma_link *link = nic->rdma->links[slot];

		if (link && link->nic == nic && (!qp || (link->id && link->id->qp == qp)))
			kvi_rdma_fail(link, "%s reports: %s", nic_name(nic), cause);
	}
}

static void notify_established(const struct rdma_nic *nic, const struct ibv_qp *qp)
{
	for (size_t slot = 0; slot < nic->rdma->link_capacity; slot++) {
		struct rdma_link *link = nic->rdma->links[slot];

		if (link && link->id && link->id->qp == qp)
			rdma_notify(link->id, IBV_EVENT_COMM_EST);
	}
}

static void async_ready(struct fd_poller *poller, uint32_t events)
{
	struct rdma_nic *nic = container_of(poller, struct rdma_nic, async_poller);
	struct ibv_async_event event;

	(void)events;
	if (ibv_get_async_event(nic->verbs, &event) < 0) {
		if (errno != EAGAIN && errno != EINTR)
			kvi_reactor_unwatch(&nic->rdma->group->reactor, nic->verbs->async_fd,
					    poller);
		return;
	}

	const char *text = ibv_event_type_str(event.event_type);
	enum log_level level = LOG_WARN;

	switch (event.event_type) {
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
		kvi_rdma_fail_links(nic, event.element.qp, text);
		break;
	case IBV_EVENT_CQ_ERR:
		raise_alarm(nic->verbs, event.element.cq, text);
		break;
	case IBV_EVENT_DEVICE_FATAL:
		raise_alarm(nic->verbs, NULL, text);
		break;
	case IBV_EVENT_COMM_EST:
		notify_established(nic, event.element.qp);
		level = LOG_DEBUG;
		break;
	case IBV_EVENT_PORT_ERR: /* the port may be back before the retries run out */
	case IBV_EVENT_GID_CHANGE:
		break;
	default:
		level = LOG_INFO;
	}
	kvi_log(nic->rdma->group->logger, level, "%s reports: %s", nic_name(nic), text);
	ibv_ack_async_event(&event);
}

static void forget_parents_nics(void)
{
	pthread_mutex_init(&nics_lock, NULL);
	list_init(&all_nics);
}

static void prepare_for_fork(void)
{
	pthread_atfork(NULL, NULL, forget_parents_nics);
}

int kvi_rdma_watch_device(struct rdma_nic *nic)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int fd = nic->verbs->async_fd;
	int status = kvi_set_nonblocking(fd);

	pthread_once(&once, prepare_for_fork);
	pthread_mutex_lock(&nics_lock);
	list_append(&all_nics, &nic->process_node);
	pthread_mutex_unlock(&nics_lock);
	nic->async_poller.ready = async_ready;
	return status ? status
		      : kvi_reactor_watch(&nic->rdma->group->reactor, fd, EPOLLIN,
					  &nic->async_poller);
}

void kvi_rdma_unwatch_device(struct rdma_nic *nic)
{
	kvi_reactor_unwatch(&nic->rdma->group->reactor, nic->verbs->async_fd, &nic->async_poller);
	pthread_mutex_lock(&nics_lock);
	list_remove(&nic->process_node);
	pthread_mutex_unlock(&nics_lock);
}
