/*
 * Asking rdma_cm for a path. It knows what the site has chosen: on InfiniBand the subnet manager's
 * service level, partition and MTU, and on RoCE the default traffic class and the VLAN's priority.
 * It connects nothing, so the peer needn't have it, and its devices' contexts are never touched.
 */
#include "link/rdma/internal.h"

enum { RESOLVE_MILLISECONDS = 4000 };

static bool is_roce(const struct rdma_link *link)
{
	return link->nic->device->offered.layer == LINK_LAYER_ETHERNET;
}

void kvi_rdma_forget_path(struct rdma_link *link)
{
	if (link->query)
		rdma_destroy_id(link->query);
	link->query = NULL;
}

/* On RoCE the neighbour is needed either way. InfiniBand does without, and then asks no more. */
static int get_no_answer(struct rdma_link *link, int status)
{
	struct rdma_nic *nic = link->nic;

	kvi_rdma_forget_path(link);
	if (is_roce(link))
		return status;
	kvi_log(link->link.group->logger, LOG_WARN,
		"%s. Links by %s go on without the subnet manager's paths", kvl_error(),
		nic->device->offered.name);
	nic->gets_no_paths = true;
	return link->path_found(link, NULL);
}

static int advance(struct rdma_link *link, enum rdma_cm_event_type event, int cause)
{
	struct rdma_cm_id *id = link->query;

	if (event == RDMA_CM_EVENT_ADDR_CHANGE)
		return 0;
	if (event == RDMA_CM_EVENT_ROUTE_RESOLVED && id->route.num_paths > 0) {
		const struct ibv_sa_path_rec record = *id->route.path_rec;

		kvi_rdma_forget_path(link);
		return link->path_found(link, &record);
	}
	if (event == RDMA_CM_EVENT_ADDR_RESOLVED) {
		if (rdma_resolve_route(id, RESOLVE_MILLISECONDS) == 0)
			return 0;
		cause = -errno;
	}
	errno = cause < 0 ? -cause : EHOSTUNREACH;
	kvi_error_set_errno("rdma_cm finds no %s %s from %s",
			    event == RDMA_CM_EVENT_ADDR_ERROR ? "neighbour or router for"
							      : "path to",
			    kvi_ip_text(&link->own.peer_ip).text, kvi_ip_text(&link->own.ip).text);
	return get_no_answer(link, -EHOSTUNREACH);
}

static void take_event(struct fd_poller *poller, uint32_t events)
{
	struct rdma *rdma = container_of(poller, struct rdma, poller);
	struct rdma_cm_event *pending;

	(void)events;
	if (rdma_get_cm_event(rdma->events, &pending) < 0)
		return;

	/* Acknowledging frees the event, and an id can't be destroyed before that. */
	const struct rdma_cm_event event = *pending;
	struct rdma_link *link = event.id->context;

	rdma_ack_cm_event(pending);
	if (!link->link.failure.status)
		kvi_rdma_check_set_up(link, advance(link, event.event, event.status));
}

void kvi_rdma_close_cm(struct rdma *rdma)
{
	if (!rdma->events)
		return;
	kvi_reactor_unwatch(&rdma->group->reactor, rdma->events->fd, &rdma->poller);
	rdma_destroy_event_channel(rdma->events);
	rdma->events = NULL;
}

static int watch_cm(struct rdma *rdma)
{
	int status = kvi_rdma_load_cm();

	if (status)
		return status;
	rdma->poller.ready = take_event;
	rdma->events = rdma_create_event_channel();
	status = rdma->events ? kvi_set_nonblocking(rdma->events->fd)
			      : kvi_fail_errno("can't open rdma_cm");
	if (status)
		return status;
	return kvi_reactor_watch(&rdma->group->reactor, rdma->events->fd, EPOLLIN, &rdma->poller);
}

/* A host or a container may lack its library, its module or its device file. */
static bool open_cm(struct rdma *rdma)
{
	if (rdma->events || rdma->lacks_cm || !rdma->group->options->rdma_cm)
		return rdma->events;

	int status = watch_cm(rdma);

	if (status) {
		kvi_log(rdma->group->logger, LOG_INFO, "makes its links without rdma_cm: %s",
			kvl_error());
		kvi_rdma_close_cm(rdma);
		rdma->lacks_cm = true;
	}
	return rdma->events;
}

static int start_query(struct rdma_link *link)
{
	int traffic_class = link->link.group->options->traffic_class;
	struct address source = kvi_ip_address(&link->own.ip);
	struct address target = kvi_ip_address(&link->own.peer_ip);
	uint8_t byte = (uint8_t)traffic_class;
	struct rdma_cm_id *id;

	if (rdma_create_id(link->rdma->events, &id, link, RDMA_PS_TCP) < 0)
		return kvi_fail_errno("can't make an rdma_cm id");
	link->query = id;
	/* The class decides the priority on a VLAN, and the service level on InfiniBand. */
	if (traffic_class >= 0 &&
	    rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &byte, sizeof(byte)) < 0)
		return kvi_fail_errno("rdma_cm refused traffic_class=%d", traffic_class);
	if (rdma_resolve_addr(id, &source.any, &target.any, RESOLVE_MILLISECONDS) < 0)
		return kvi_fail_errno("can't reach %s from %s by RDMA",
				      kvi_address_host(&target).text,
				      kvi_address_host(&source).text);
	return 0;
}

int kvi_rdma_find_path(struct rdma_link *link,
		       int (*found)(struct rdma_link *link, const struct ibv_sa_path_rec *record))
{
	if (ip_is_none(&link->own.ip) || link->nic->gets_no_paths || !open_cm(link->rdma))
		return found(link, NULL);
	link->path_found = found;

	int status = start_query(link);

	return status ? get_no_answer(link, status) : 0;
}
