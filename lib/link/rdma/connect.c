/*
 * Setting a queue pair up, as rdma_cm's events come. The worker has proved the token on the link's
 * TCP socket, and got a cookie that is good for one rdma_cm connection, so nobody else ever has a
 * queue pair made or sees an rkey.
 */
#include <sodium.h>

#include "link/rdma/internal.h"

enum {
	INLINE_SEND_BYTES = 256, /* that the device takes in the work request itself */
	RETRY_COUNT = 6,         /* to Soft-RoCE, 7 means for ever */
	MAX_READ_DEPTH = 32,
};

static int set_option(struct rdma_cm_id *id, int option, int value, const char *name)
{
	uint8_t byte = (uint8_t)value;

	if (value >= 0 && rdma_set_option(id, RDMA_OPTION_ID, option, &byte, sizeof(byte)) < 0)
		return kvi_fail_errno("rdma_cm refused %s=%d", name, value);
	return 0;
}

/* Before the route is resolved, or the request accepted. */
static int set_path_options(const struct rdma_link *link)
{
	const struct options *options = link->link.group->options;
	int status = set_option(link->id, RDMA_OPTION_ID_ACK_TIMEOUT, options->ack_timeout,
				"ack_timeout");

	if (status || link->link.at_lane) /* which takes its class from the request */
		return status;
	return set_option(link->id, RDMA_OPTION_ID_TOS, options->traffic_class, "traffic_class");
}

static int open_ring(struct rdma_link *link, struct ring *ring, struct region *memory, size_t extra,
		     unsigned access)
{
	int status = kvi_region_map(memory, ring->size + extra, false, "a link's ring");

	ring->base = memory->base;
	return status ? status : kvi_rdma_reg_mr(&link->nic->base, memory, access);
}

int kvi_rdma_open_rings(struct rdma_link *link, struct ibv_context *verbs)
{
	size_t word_bytes = link->link.at_lane ? 0 : link->depth * sizeof(uint64_t);
	int status = kvi_rdma_get_nic(link->rdma, verbs, &link->nic);

	if (status)
		return status;
	link->link.mr_index = (int)link->nic->base.index;
	status = open_ring(link, &link->in, &link->in_memory, 0,
			   REGION_LOCAL_WRITE | REGION_REMOTE_WRITE);
	if (!status)
		status = open_ring(link, &link->out, &link->out_memory, word_bytes,
				   word_bytes ? REGION_LOCAL_WRITE : 0);
	if (!status)
		link->words = (uint64_t *)(link->out.base + link->out.size);
	return status;
}

static int create_qp(struct rdma_link *link)
{
	struct rdma_nic *nic = link->nic;
	struct ibv_port_attr port;

	errno = ibv_query_port(nic->verbs, link->id->port_num, &port);
	if (errno)
		return kvi_rdma_refused(nic, "describe its port", 0);
	link->max_message = port.max_msg_sz;
	if (link->max_message < link->out.size)
		return kvi_fail(-ENOTSUP, "the device's messages end at %u bytes: lower ring_bytes",
				link->max_message);

	/* No query gives the inline limit: ask, and ask for less if refused. */
	for (link->max_inline = INLINE_SEND_BYTES;; link->max_inline /= 2) {
		struct ibv_qp_init_attr wanted = {
			.send_cq = nic->cq,
			.recv_cq = nic->cq,
			.qp_type = IBV_QPT_RC,
			.cap = {.max_send_wr = link->depth,
				.max_recv_wr = link->depth,
				.max_send_sge = 1,
				.max_recv_sge = 1,
				.max_inline_data = link->max_inline},
		};

		if (rdma_create_qp(link->id, nic->pd, &wanted) == 0) {
			link->max_inline = min_u64(wanted.cap.max_inline_data, INLINE_SEND_BYTES);
			kvi_poll_group_catch_up(link->link.group, &nic->base);
			return kvi_rdma_queue_start(link);
		}
		if (!link->max_inline)
			return kvi_rdma_refused(nic, "make a queue pair",
						(uint64_t)link->depth * 2 * CACHE_LINE);
	}
}

/* RNR retries stay at 0: credits rule that case out, so it would be a bug, and should show. */
static struct rdma_conn_param conn_param(const struct rdma_link *link)
{
	const struct ibv_device_attr *limits = &link->nic->limits;

	return (struct rdma_conn_param){
		.responder_resources = min_u64((uint64_t)limits->max_qp_rd_atom, MAX_READ_DEPTH),
		.initiator_depth = min_u64((uint64_t)limits->max_qp_init_rd_atom, MAX_READ_DEPTH),
		.retry_count = RETRY_COUNT,
	};
}

/* rdma_cm has turned the peer's two numbers round, so that they read as ours. */
static int settle_read_depth(struct rdma_link *link, struct rdma_conn_param *own,
			     const struct rdma_conn_param *peer)
{
	own->responder_resources = min_u64(own->responder_resources, peer->responder_resources);
	own->initiator_depth = min_u64(own->initiator_depth, peer->initiator_depth);
	link->reads.max_in_flight = own->initiator_depth;
	if (!own->initiator_depth || !own->responder_resources)
		return kvi_fail(-ENOTSUP, "the two devices can't do RDMA reads");
	return 0;
}

static int request_connection(struct rdma_link *link)
{
	struct link_private_data data = {.magic = WIRE_MAGIC, .version = WIRE_VERSION};
	int status = kvi_rdma_open_rings(link, link->id->verbs);

	if (!status)
		status = create_qp(link);
	if (status)
		return status;

	struct rdma_conn_param param = conn_param(link);

	memcpy(data.cookie, link->cookie, ID_BYTES);
	data.ring_address = (uintptr_t)link->in.base;
	data.ring_rkey = link->in_memory.mrs[link->link.mr_index].rkey;
	param.private_data = &data;
	param.private_data_len = sizeof(data);
	if (rdma_connect(link->id, &param) < 0)
		return kvi_fail_errno("can't connect to %s", link->peer_address.text);
	return 0;
}

static int accept_connection(struct rdma_link *link, const struct rdma_cm_event *event,
			     const struct link_private_data *data)
{
	struct rdma_conn_param param = conn_param(link);
	int status = settle_read_depth(link, &param, &event->param.conn);

	link->peer_ring = (struct remote_buffer){data->ring_address, data->ring_rkey};
	if (!status && link->id->verbs != link->nic->verbs)
		status = kvi_fail(-ENODEV, "it connected by way of another device");
	if (!status)
		status = set_path_options(link);
	if (!status)
		status = create_qp(link);
	if (!status && rdma_accept(link->id, &param) < 0)
		status = kvi_fail_errno("can't accept an RDMA connection");
	return status;
}

static void answer_request(struct rdma *rdma, const struct rdma_cm_event *event,
			   const struct link_private_data *data)
{
	bool is_ours = data->magic == WIRE_MAGIC && data->version == WIRE_VERSION;

	for (size_t slot = 0; is_ours && slot < rdma->link_capacity; slot++) {
		struct rdma_link *link = rdma->links[slot];

		if (!link || !link->awaits_cookie ||
		    sodium_memcmp(link->cookie, data->cookie, ID_BYTES) != 0)
			continue;
		link->awaits_cookie = false;
		link->id = event->id;
		link->id->context = link;

		int status = accept_connection(link, event, data);

		if (status) {
			kvi_log(rdma->group->logger, LOG_WARN, "%s", kvl_error());
			kvi_link_fail(&link->link, status, "%s", kvl_error());
			rdma_reject(link->id, NULL, 0);
		}
		return;
	}
	kvi_log(rdma->group->logger, LOG_INFO, "refused an RDMA connection that had no ticket");
	rdma_reject(event->id, NULL, 0);
	rdma_destroy_id(event->id);
}

static int advance(struct rdma_link *link, const struct rdma_cm_event *event)
{
	struct rdma_conn_param param;
	int status;

	switch (event->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		status = set_path_options(link);
		if (!status && rdma_resolve_route(link->id, RESOLVE_MILLISECONDS) < 0)
			status = kvi_fail_errno("no RDMA route to %s", link->peer_address.text);
		return status;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		return request_connection(link);
	case RDMA_CM_EVENT_ESTABLISHED:
		link->may_send = true;
		link_wake(&link->link);
		param = conn_param(link);
		return link->link.at_lane ? 0 : settle_read_depth(link, &param, &event->param.conn);
	case RDMA_CM_EVENT_TIMEWAIT_EXIT:
	case RDMA_CM_EVENT_ADDR_CHANGE:
		return 0;
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		kvi_rdma_fail(link, "%s is being removed",
			      ibv_get_device_name(link->id->verbs->device));
		return 0;
	case RDMA_CM_EVENT_DISCONNECTED:
		return kvi_fail(-ECONNRESET, "it closed the connection");
	default:
		return kvi_fail(-ECONNRESET, "rdma_cm reports %s (status %d) for %s",
				rdma_event_str(event->event), event->status,
				link->peer_address.text);
	}
}

void kvi_rdma_cm_ready(struct fd_poller *poller, uint32_t events)
{
	struct rdma *rdma = container_of(poller, struct rdma, poller);
	struct rdma_cm_event *pending;
	struct link_private_data data = {0};

	(void)events;
	if (rdma_get_cm_event(rdma->events, &pending) < 0)
		return;

	/* Acknowledging frees the event, and an id can't be destroyed before that. */
	const struct rdma_cm_event event = *pending;
	bool is_request = event.event == RDMA_CM_EVENT_CONNECT_REQUEST;

	if (is_request && event.param.conn.private_data_len >= sizeof(data))
		memcpy(&data, event.param.conn.private_data, sizeof(data));
	rdma_ack_cm_event(pending);

	struct rdma_link *link = event.id->context;

	if (is_request) {
		answer_request(rdma, &event, &data);
	} else if (link && !link->link.failure.status) {
		int status = advance(link, &event);

		if (status)
			kvi_link_fail(&link->link, status, "%s", kvl_error());
	}
}
