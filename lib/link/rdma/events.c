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

static pthread_mutex_t domains_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list all_domains = {&all_domains, &all_domains};

/* Of the domain with this completion queue, or with none, of all on the device. */
static void raise_alarm(const struct ibv_context *verbs, const struct ibv_cq *cq, const char *cause)
{
	pthread_mutex_lock(&domains_lock);
	list_for_each(struct domain, domain, &all_domains, process_node) {
		if (domain->verbs != verbs || (cq && domain->cq != cq))
			continue;
		domain->alarm = cause;
		poll_group_wake(domain->rdma->group);
	}
	pthread_mutex_unlock(&domains_lock);
}

void kvi_rdma_fail_links(struct domain *domain, const struct ibv_qp *qp, const char *cause)
{
	for (size_t slot = 0; slot < domain->rdma->link_capacity; slot++) {
		struct rdma_link *link = domain->rdma->links[slot];

		if (link && link->domain == domain && (!qp || (link->id && link->id->qp == qp)))
			kvi_rdma_fail(link, "%s reports: %s", device_name(domain), cause);
	}
}

static void notify_established(const struct domain *domain, const struct ibv_qp *qp)
{
	for (size_t slot = 0; slot < domain->rdma->link_capacity; slot++) {
		struct rdma_link *link = domain->rdma->links[slot];

		if (link && link->id && link->id->qp == qp)
			rdma_notify(link->id, IBV_EVENT_COMM_EST);
	}
}

static void async_ready(struct fd_poller *poller, uint32_t events)
{
	struct domain *domain = container_of(poller, struct domain, async_poller);
	struct ibv_async_event event;

	(void)events;
	if (ibv_get_async_event(domain->verbs, &event) < 0) {
		if (errno != EAGAIN && errno != EINTR)
			kvi_reactor_unwatch(&domain->rdma->group->reactor, domain->verbs->async_fd,
					    poller);
		return;
	}

	const char *text = ibv_event_type_str(event.event_type);
	enum log_level level = LOG_WARN;

	switch (event.event_type) {
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
		kvi_rdma_fail_links(domain, event.element.qp, text);
		break;
	case IBV_EVENT_CQ_ERR:
		raise_alarm(domain->verbs, event.element.cq, text);
		break;
	case IBV_EVENT_DEVICE_FATAL:
		raise_alarm(domain->verbs, NULL, text);
		break;
	case IBV_EVENT_COMM_EST:
		notify_established(domain, event.element.qp);
		level = LOG_DEBUG;
		break;
	case IBV_EVENT_PORT_ERR: /* the port may be back before the retries run out */
	case IBV_EVENT_GID_CHANGE:
		break;
	default:
		level = LOG_INFO;
	}
	kvi_log(domain->rdma->group->logger, level, "%s reports: %s", device_name(domain), text);
	ibv_ack_async_event(&event);
}

static void forget_parents_domains(void)
{
	pthread_mutex_init(&domains_lock, NULL);
	list_init(&all_domains);
}

static void prepare_for_fork(void)
{
	pthread_atfork(NULL, NULL, forget_parents_domains);
}

int kvi_rdma_watch_device(struct domain *domain)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int fd = domain->verbs->async_fd;
	int status = kvi_set_nonblocking(fd);

	pthread_once(&once, prepare_for_fork);
	pthread_mutex_lock(&domains_lock);
	list_append(&all_domains, &domain->process_node);
	pthread_mutex_unlock(&domains_lock);
	domain->async_poller.ready = async_ready;
	return status ? status
		      : kvi_reactor_watch(&domain->rdma->group->reactor, fd, EPOLLIN,
					  &domain->async_poller);
}

void kvi_rdma_unwatch_device(struct domain *domain)
{
	kvi_reactor_unwatch(&domain->rdma->group->reactor, domain->verbs->async_fd,
			    &domain->async_poller);
	pthread_mutex_lock(&domains_lock);
	list_remove(&domain->process_node);
	pthread_mutex_unlock(&domains_lock);
}
