/*
 * A device's asynchronous events. Each NIC opens a context of its own, so these are its own too,
 * and other users of the device in this process miss none of theirs.
 */
#include "link/rdma/internal.h"

void kvi_rdma_fail_links(struct rdma_nic *nic, const struct ibv_qp *qp, const char *cause)
{
	for (size_t slot = 0; slot < nic->rdma->link_capacity; slot++) {
		struct rdma_link *link = nic->rdma->links[slot];

		if (link && link->nic == nic && (!qp || link->qp == qp))
			kvi_rdma_fail(link, "%s reports: %s", nic_name(nic), cause);
	}
}

void kvi_rdma_break_nic(struct rdma_nic *nic, const char *cause)
{
	if (!nic->broken_by)
		nic->broken_by = cause;
	kvi_rdma_fail_links(nic, NULL, cause);
}

/* Returns how loudly to tell of it. */
static enum log_level act_on(struct rdma_nic *nic, const struct ibv_async_event *event,
			     const char *text)
{
	switch (event->event_type) {
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
		kvi_rdma_fail_links(nic, event->element.qp, text);
		return LOG_WARN;
	case IBV_EVENT_CQ_ERR:
	case IBV_EVENT_DEVICE_FATAL:
		kvi_rdma_break_nic(nic, text);
		return LOG_WARN;
	case IBV_EVENT_PORT_ERR: /* the port may be back before the retries run out */
	case IBV_EVENT_GID_CHANGE:
	case IBV_EVENT_LID_CHANGE:
		return event->element.port_num == nic->device->port ? LOG_WARN : LOG_DEBUG;
	default:
		return LOG_INFO;
	}
}

static void async_ready(struct fd_poller *poller, uint32_t events)
{
	struct rdma_nic *nic = container_of(poller, struct rdma_nic, async_poller);
	struct ibv_async_event event;

	(void)events;
	if (ibv_get_async_event(nic->verbs, &event) < 0) {
		if (errno == EAGAIN || errno == EINTR)
			return;
		kvi_rdma_unwatch_device(nic);
		kvi_rdma_break_nic(nic, "it has been removed");
		return;
	}

	const char *text = ibv_event_type_str(event.event_type);

	/* A queue pair can't be destroyed before this. Its pointer is only compared afterwards. */
	ibv_ack_async_event(&event);
	kvi_log(nic->rdma->group->logger, act_on(nic, &event, text), "%s reports: %s",
		nic_name(nic), text);
}

int kvi_rdma_watch_device(struct rdma_nic *nic)
{
	int fd = nic->verbs->async_fd;
	int status = kvi_set_nonblocking(fd);

	nic->async_poller.ready = async_ready;
	return status ? status
		      : kvi_reactor_watch(&nic->rdma->group->reactor, fd, EPOLLIN,
					  &nic->async_poller);
}

void kvi_rdma_unwatch_device(struct rdma_nic *nic)
{
	kvi_reactor_unwatch(&nic->rdma->group->reactor, nic->verbs->async_fd, &nic->async_poller);
}
